"""One call of a module on arrays that may be tracers. Nothing of the module changes."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import fx

from torch_bridge.capture import repeated
from torch_bridge.capture.inputs import Form, FrozenOperand, frozen
from torch_bridge.capture.repeated import Slots
from torch_bridge.capture.trace import OwnBackward, Request, Trace
from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import jax_tracers
from torch_bridge.drivers.functional import state
from torch_bridge.drivers.functional.differentiable import Differentiable
from torch_bridge.drivers.functional.graphs import carriers
from torch_bridge.drivers.functional.pytrees import register_classes
from torch_bridge.errors import BridgeError, BridgeWarning, Untraceable
from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.ir.expressions import atoms
from torch_bridge.ir.graph import is_random, outputs_of
from torch_bridge.ir.sizes import SIZE
from torch_bridge.signature import objects
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.effects import ATTRIBUTE, Effect
from torch_bridge.signature.template import NUMBER, TENSOR, leaves
from torch_bridge.stages import Call, Core, Method, Variant, trace, trimming
from torch_bridge.stages.delivery import deliver_arrays


def make_pure_call(
    core: Core, method: Method, given: list[Any], args: Any, kwargs: Any, rng: Any = None
) -> tuple[Any, dict[int, jax.Array]]:
    """Call with arrays in the place of some of the module's tensors, `given` as pairs of the two.

    Returns the output, and the new values of the tensors that the call changes, by their ids.
    """
    arguments = Arguments(tuple(args), kwargs)
    arrays = {n: state.to_array(x, "an argument") for n, x in enumerate(arguments.tensors)}
    with core.lock, torch.no_grad():
        call = _PureCall(core, method, arguments)
        sources = call.sources()
        for tensor, array in given:
            arrays[sources[id(tensor)]] = state.to_array(array, "an entry of the state")
        dtypes = tuple((number, torch_dtype(array.dtype)) for number, array in arrays.items())
        call.key, call.loose = call.key._replace(dtypes=dtypes), range(call.given)
        call.tracers = {number for number, array in arrays.items() if _may_have_gradient(array)}
        # Padding serves a plain call or gradient. Else the caller's program has the shapes.
        is_plain = all(jax_tracers.is_in_plain_gradient(arrays[n]) for n in call.tracers)
        call.finds_symbols = is_plain and not arguments.traced
        variant = _PureVariant.serve(call, lambda variant: variant)
        variant.method = method
        for number in variant.function.sources:
            if number not in arrays:
                arrays[number] = state.current(core.store, call.tensor(number))
    return variant.run(call, arrays, rng)


def as_key(rng: Any) -> jax.Array | None:
    """One typed key from `jax.random.key` or `jax.random.PRNGKey`; None for anything else."""
    if not isinstance(rng, jax.Array):
        return None
    if rng.dtype == jnp.uint32 and rng.shape == (2,):
        return jax.random.wrap_key_data(rng, impl="threefry2x32")
    return rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) and not rng.shape else None


def _require_known_sizes(found: Trace) -> None:
    """JAX has to know the shapes of the results, and cannot trace again when a guard fails."""
    if found.sizes is None or not found.sizes.found:
        return
    used = {atom for shape in found.sizes.outputs.values() for n in shape for atom in atoms(n)}
    numbers = any(type(leaf) is tuple and leaf[0] == NUMBER for _, leaf in leaves(found.template))
    if found.guesses or numbers or not used.isdisjoint(found.sizes.found):
        raise Untraceable(
            f"the code at {found.sizes.found_at} makes a size from values, which are not known "
            "while JAX traces. A pure function cannot return such a size or branch on it. Use a "
            "form that does not read it, like torch.where or torch.cond"
        )


def _may_have_gradient(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.inexact)


class _PureCall(Call):
    tracers: set[int]  # The inputs that JAX may go on to differentiate.
    backward: OwnBackward | None = None

    def capture(self, request: Request) -> Trace:
        request = dataclasses.replace(request, backward=self.backward)
        with contextlib.suppress(FrozenOperand):
            return super().capture(request)
        thawed = frozen(request.forms, self.given, self.scan.surroundings)
        try:
            for tensor in thawed:
                tensor.requires_grad_(True)
            return super().capture(request)
        finally:
            for tensor in thawed:
                tensor.requires_grad_(False)

    def inputs_of_leaves(self) -> dict[int, int]:
        """Tied tensors are several leaves, and one input."""
        sources = self.sources()
        return {n: sources[id(tensor)] for n, tensor in enumerate(self.scan.tensors, self.given)}


class _PureVariant(Variant):
    """What the calls with one key share."""

    limited = False  # JAX has traced the caller's function as often.

    def __init__(self, call: _PureCall) -> None:
        self._core, self.method, self._dtypes = call.core, call.method, dict(call.key.dtypes)
        self._state = call.scan.state
        blanks = [jax.ShapeDtypeStruct(x.shape, bool) for x in call.arguments.tensors]
        args, kwargs, _ = call.arguments.rebuild(blanks)
        self._arguments = Arguments(tuple(args), kwargs)
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        # Guards on sizes are checked before JAX differentiates, so one trace has to serve both.
        self._wanted = call.tracers if call.varying.point else None
        with torch.set_grad_enabled(bool(self._wanted)):
            super().__init__(trace := self._capture(call, self._wanted or ()))
        self.overlap = None  # Arrays are values, which a write to another does not reach.
        self._dtypes |= trace.retyped
        self._random = is_random(trace.graph)
        self.function = Differentiable(trace, call.core.compiler, self)
        replaced = [number for number in self._dtypes if number >= call.given]
        state.refuse_stale_views(call, self.function.sources, replaced)
        self._written = {w.source: w.position for w in trace.writes if w.source >= call.given}
        self._changes = dict(self._written)
        count = len(call.arguments.objects)
        for effect in trace.effects:
            if effect.number >= count:
                self._keep(call, effect, call.scan.surroundings.objects[effect.number - count])
        self._delivered = dataclasses.replace(
            trace, effects=[effect for effect in trace.effects if effect.number < count]
        )
        given = [*call.arguments.positional, *dict(call.arguments.keywords).values()]
        for template in (trace.template, *given, *(e.value for e in self._delivered.effects)):
            register_classes(template)

    def fits(self, call: Any) -> bool:
        return super().fits(call) and (self._wanted is None or call.tracers <= self._wanted)

    def _capture(self, call: Call, wanted: Collection[int]) -> Trace:
        sources, device = call.sources(), call.scan.device
        forms = {
            number: Form(tuple(shape), self._dtypes[number], number in wanted, device=device)
            for number, (shape, _, _) in enumerate(call.arguments.specs)
        }
        for number, tensor in enumerate(call.scan.tensors, call.given):
            source = sources[id(tensor)]
            if source in self._dtypes:
                # Floats are as the caller has cast them. Integers are narrow only for JAX's sake.
                inexact = tensor.is_floating_point() or tensor.is_complex()
                is_leaf = source == number or isinstance(tensor, torch.nn.Parameter)
                forms[number] = Form.of(tensor)._replace(
                    dtype=self._dtypes[source] if inexact else tensor.dtype,
                    requires_grad=is_leaf and source in wanted,
                )
        try:
            found = trace(call, forms, has_values=False)
        except Untraceable:
            if call.varying.point or call.core.options.buckets is False:
                raise
            call.misses = (
                1  # A size that depends on values may do with room for the most it can be.
            )
            found = trace(call, forms, has_values=False)
        _require_known_sizes(found)
        return found

    @contextlib.contextmanager
    def _again(self) -> Iterator["_PureCall"]:
        enabled, dtype = self._autocast
        with self._core.lock, torch.enable_grad(), torch.autocast("cpu", dtype, enabled):
            call = _PureCall(self._core, self.method, self._arguments)
            call.loose = ()
            if call.scan.state.tokens != self._state.tokens:
                raise BridgeError(
                    "the model has changed, in its mode or an attribute, since JAX traced the call "
                    "that it now differentiates. Leave the model as it is until JAX has finished, "
                    "and make a new jax.jit function after a change"
                )
            yield call

    def with_gradients(self, wanted: Collection[int]) -> tuple[Trace, dict[int, int]]:
        with self._again() as call:
            found = self._capture(call, wanted) if self._wanted is None else self.trace
            return found, call.inputs_of_leaves()

    def repeated(self, slots: Slots) -> tuple[fx.Graph, list[Any]]:
        found = []

        def record(tracer: Tracer, trace: Trace, outputs: Mapping[int, torch.Tensor]) -> None:
            numbered = {n: outputs[at] for n, at in enumerate(carriers(trace)) if at in outputs}
            try:
                found.append(repeated.record(tracer, numbered, slots, call.inputs_of_leaves()))
            except Exception as error:
                raise BridgeError(
                    f"PyTorch cannot take a derivative of order {len(slots) - 1} of the model: "
                    f"{error}"
                ) from error

        with self._again() as call:
            call.backward = record
            self._capture(call, {key for keys in slots[1:] for key in keys if type(key) is int})
        return found[-1]

    def _keep(self, call: Call, effect: Effect, target: Any) -> None:
        """`self.mean = new` changes the state as `self.mean.copy_(new)` does."""
        members: Any = (objects.attributes if effect.kind == ATTRIBUTE else objects.items)(target)
        old = members.get(effect.key) if isinstance(members, dict) else None
        if type(effect.value) is tuple and effect.value[0] == TENSOR:
            result = self.trace.results[effect.value[1]]
            source = call.sources().get(id(old), -1)
            if source not in self.function.sources and source not in self._dtypes:
                return  # Nothing reads it, as with a weight that a hook computes for each call.
            if outputs_of(self.trace.graph)[result.position].meta["spec"].shape == old.shape:  # type: ignore[union-attr]
                self._changes[source] = result.position
                return
        elif type(effect.value) is not tuple and getattr(effect.value, "value", ...) is old:
            return
        what = "the contents of a container" if effect.key is None else repr(effect.key)
        warnings.warn(
            f"the model changes {what} when it is called, which a pure function cannot do: every "
            "call sees the old value. Keep changing state in a buffer of fixed shape",
            BridgeWarning,
            stacklevel=2,
        )

    def run(self, call: Call, arrays: dict[int, Any], rng: Any) -> tuple[Any, dict[int, Any]]:
        key = as_key(rng)
        if rng is not None and key is None:
            raise BridgeError(f"rng= takes one key, as jax.random.key(0) gives it, not {rng!r}")
        if self._random and key is None:
            where = next(n.meta["where"] for n in self.trace.graph.nodes if "stream" in n.meta)
            raise BridgeError(
                f"the model draws random numbers at {where} and has no key. Pass "
                "rng=jax.random.key(...) to functional_call or to the function from to_jax, or "
                "turn dropout off with model.eval()"
            )
        # State that is written in place, such as running statistics, carries no gradient.
        still = jax.lax.stop_gradient
        read = {
            n: still(arrays[n]) if n in self._written else arrays[n] for n in self.function.sources
        }
        for number, shape in call.sizes.inputs.items() if call.sizes else ():
            read.update({number: trimming.padded(read[number], shape)} if number in read else {})
        sizes = {(SIZE, name): value for name, value in call.point.items()}
        outputs = self.function(read, key if self._random else None, sizes)
        written = {write.source for write in self.trace.writes}
        for result in self.trace.results:  # An input that is returned as it is has no history.
            if result.same_as in read and result.same_as not in written:
                outputs[result.position] = read[result.same_as].astype(
                    outputs[result.position].dtype
                )
        changed = {
            source: still(outputs[position]) if source in self._written else outputs[position]
            for source, position in self._changes.items()
        }
        sources = call.sources() if changed else {}
        sources |= {id(call.tensor(source)): source for source in changed}
        new = {tensor: changed[source] for tensor, source in sources.items() if source in changed}
        return deliver_arrays(call, self._delivered, outputs), new  # type: ignore[arg-type]
