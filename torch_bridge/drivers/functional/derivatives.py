"""All derivatives of a model, from the gradients that PyTorch's autograd takes of it.

A derivative of order k has k + 1 slots. Slot 0 has a vector for some of the model's outputs. Each
later slot has one for some inputs of the gradient before it: the model's, and earlier slots.
With a vector in every slot the derivative is one number. Each operation here is the gradient of
that number by one slot, which it leaves open:

    order 1, slot 1: vjp        order 2, slot 2: vjp of vjp
    order 1, slot 0: jvp        order 2, slot 1: jvp of vjp        order 2, slot 0: jvp of jvp

PyTorch gives those whose last slot is open, and the others are their transposes. So `detach`,
`no_grad` and the backward of an `autograd.Function` hold in each.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
from jax.interpreters import ad

from torch_bridge.capture.repeated import Slots, Vector
from torch_bridge.drivers.functional.primitive import (
    Operation,
    Values,
    frozen,
    transpose_by_gradient,
)

Named = dict[Any, Any]  # Arrays or their types, by the source of an input or by a `Vector`.


class Passes(Protocol):
    """What computes the derivatives, for one choice of differentiated inputs."""

    outputs: list[int]  # Those of the model that have a gradient.

    def forward(self, inputs: Named) -> tuple[list[Any], Named]:
        """The model's outputs, and further inputs that the first gradient reads."""

    def gradient(self, inputs: Named, slots: Slots) -> Named:
        """The results with the last slot open, less those that are zero."""

    def transposed(self, inputs: Named, slots: Slots, slot: int, types: Named) -> Named:
        """The results with another slot open."""


def _present(keys: Any, values: Values) -> Named:
    return {key: value for key, value in zip(keys, values, strict=True) if value is not None}


def _in_slot(slot: int, values: Named) -> Named:
    return {Vector(slot, key): value for key, value in values.items()}


def _without(slot: int, inputs: Named) -> Named:
    return {key: x for key, x in inputs.items() if type(key) is not Vector or key.slot != slot}


def _with_keys(slots: Slots, slot: int, keys: Collection[Any]) -> Slots:
    return (*slots[:slot], tuple(keys), *slots[slot + 1 :])


def _types(values: Named) -> Named:
    return {key: jax.typeof(value) for key, value in values.items()}


@dataclasses.dataclass(eq=False, repr=False)
class _Named(Operation):
    keys: list[Any]  # Of the inputs.
    results: Named  # Their types.

    @property
    def types(self) -> list[Any]:
        return list(self.results.values())

    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        return transpose_by_gradient(self, inputs, types, cotangents)


@dataclasses.dataclass(eq=False, repr=False)
class _Model(_Named):
    run: Callable[[Named], Values]
    passes_for: Callable[[Collection[int]], Passes]

    def compute(self, inputs: Values) -> Values:
        return self.run(dict(zip(self.keys, inputs)))

    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        """The forward pass is traced again, to keep what the backward pass reads."""
        named, moved = dict(zip(self.keys, inputs)), _present(self.keys, tangents)
        if not moved:
            return self(inputs, known), [None] * len(self.results)
        passes = self.passes_for(moved)
        results, kept = passes.forward(frozen(named))
        slots = tuple(passes.outputs), tuple(moved)
        types = {number: jax.typeof(results[number]) for number in passes.outputs}
        found = _derivative(passes, slots, 0, types, named | kept | _in_slot(1, moved))
        return self(inputs, results), [found.get(number) for number in self.results]


@dataclasses.dataclass(eq=False, repr=False)
class _Derivative(_Named):
    passes: Passes
    slots: Slots
    open_slot: int

    def compute(self, inputs: Values) -> Values:
        named = dict(zip(self.keys, inputs))
        if self.open_slot == len(self.slots) - 1:
            found = self.passes.gradient(named, self.slots)
        else:
            found = self.passes.transposed(named, self.slots, self.open_slot, self.results)
        return [found[n] if n in found else ad.zeros_like_aval(t) for n, t in self.results.items()]

    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        named, moved = dict(zip(self.keys, inputs)), _present(self.keys, tangents)
        last, terms = len(self.slots) - 1, []
        others = _without(last, moved)
        if own := {key.key: x for key, x in moved.items() if key not in others}:
            given = _without(last, named) | _in_slot(last, own)
            terms.append((_with_keys(self.slots, last, own), given))
        if others:
            terms.append(((*self.slots, tuple(others)), named | _in_slot(last + 1, others)))
        found: Named = {}
        for slots, given in terms:
            for key, x in _derivative(
                self.passes, slots, self.open_slot, self.results, given
            ).items():
                found[key] = found[key] + x if key in found else x
        return self(inputs, known), [found.get(key) for key in self.results]

    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        """Another slot is opened, unless a later one has vectors for it."""
        linear = {key: kind for key, x, kind in zip(self.keys, inputs, types) if x is None}
        slot, *others = {key.slot if type(key) is Vector else None for key in linear}
        later = (key for keys in self.slots for key in keys if type(key) is Vector)
        if slot is None or others or any(key.slot in (slot, self.open_slot) for key in later):
            return super().transpose(inputs, types, cotangents)
        given = _present(self.results, cotangents)
        results = {key.key: kind for key, kind in linear.items()}
        slots = _with_keys(_with_keys(self.slots, self.open_slot, given), slot, results)
        named = _without(slot, dict(zip(self.keys, inputs))) | _in_slot(self.open_slot, given)
        found = _in_slot(slot, _derivative(self.passes, slots, slot, results, named))
        return [found.get(key) for key in self.keys]


def _derivative(passes: Passes, slots: Slots, slot: int, types: Named, inputs: Named) -> Named:
    """The results with a slot open. A gradient is computed now, and a transpose only if needed."""
    if not all(slots):
        return {}
    known: Named = {}
    if slot == len(slots) - 1:
        if not (known := passes.gradient(frozen(inputs), slots)):
            return {}
        slots, types = _with_keys(slots, slot, known), _types(known)
    operation = _Derivative(list(inputs), types, passes, slots, slot)
    return dict(zip(types, operation(list(inputs.values()), list(known.values()))))


def differentiable(
    run: Callable[[Named], Values], passes_for: Callable[[Collection[int]], Passes], inputs: Named
) -> Values:
    """`run(inputs)`, with the derivatives that `passes_for(the differentiated inputs)` gives."""
    known = run(frozen(inputs))
    model = _Model(list(inputs), _types(dict(enumerate(known))), run, passes_for)
    return model(list(inputs.values()), known)
