"""Gives a program its arguments: the state from the slots, and the rest from the call."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.capture.values import Evaluator
from torch_bridge.errors import Untraceable
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import outputs_of
from torch_bridge.ir.sizes import Point, is_size
from torch_bridge.passes.hoist import Derived
from torch_bridge.stages import trimming
from torch_bridge.stages.call import Call
from torch_bridge.stages.program import Program
from torch_bridge.stages.scan import Scan
from torch_bridge.state.convert import CPU, host_copy, host_view
from torch_bridge.state.slot import Folded, Slot
from torch_bridge.state.store import Store
from torch_bridge.state.watch import Contents
from torch_bridge.xla.runner import private_copies

MOST_COPIED = 2**27


def bind(
    call: Call, program: Program, extra: Mapping[Any, Any], given_up: Container[int], ahead: bool
) -> tuple[list[Any], bool]:
    """A program's arguments, and whether they stay valid after the call, as `ahead` asks.

    `extra` has the sources that are not inputs of the call. A tree in it is in its place already.
    `given_up` has the numbers of the arguments that need no copy.
    """
    store, placement = call.core.store, call.core.placement
    binding = store.bound.get(program)
    if binding is None or not binding.fits(call) or (ahead and not binding.ahead):
        binding = Binding(call, program, ahead)
        if not any(map(call.is_state, program.donated)):  # Donated state serves one run only.
            store.bound[program] = binding
    arrays, ahead = binding.arrays.copy(), ahead and not binding.borrows
    given = private_copies(call.arguments.tensors) if ahead else call.arguments.tensors
    for position, source, sharding in binding.open:
        if call.sizes is None:
            value = given[source] if type(source) is int else extra[source]
        else:
            value = sized(call.point, source, program.inputs[source], given, extra)
        if source in call.retyped:
            value = value.astype(exact_dtype(call.retyped[source]))
        if sharding is None:
            arrays[position] = value
        elif source not in program.donated or source in given_up:
            arrays[position] = placement.lend(value, sharding)
        elif isinstance(value, torch.Tensor) and source in program.replaced:
            arrays[position] = placement.lend(store.slot(value).owned(), sharding)
        elif isinstance(value, jax.Array):
            arrays[position] = placement.copy(value, sharding)
        else:
            arrays[position] = placement.own(value, sharding)
    if program.random:
        if call.seed is None:
            call.seed = placement.agreed(draw_seed())
        arrays.append(call.seed)
    return arrays, ahead


def sized(point: Point, source: Any, struct: Any, given: Sequence[Any], extra: Any) -> Any:
    """An input of a padded program that is not state."""
    if is_size(source):
        return np.array(point[source[1]], struct.dtype)
    value = given[source] if type(source) is int else extra[source]
    return trimming.padded(value, struct.shape) if hasattr(struct, "shape") else value


class Binding:
    """The state among a program's arguments. The store drops it when an array is replaced."""

    def __init__(self, call: Call, program: Program, ahead: bool) -> None:
        self._scan, self._strays, self.ahead = call.scan, call.strays, ahead
        self.arrays: list[Any] = []
        self.open: list[tuple[int, Any, Any]] = []  # The position, source and layout of the rest.
        store, watched, shared = call.core.store, [], {}
        for position, source in enumerate(program.sources):
            if call.is_state(source):
                slot = store.slot(call.tensor(source))
                if source in program.donated:  # This binding is not kept, so it need not watch.
                    self.arrays.append(slot.owned())
                    continue
                self.arrays.append(slot.readable())
                if slot.is_shared(self.arrays[-1]):
                    shared[position] = slot
                else:
                    watched.append(slot.tensor)
            elif isinstance(source, Derived):
                self.arrays.append(_derive(store, program, source, call.tensor))
                watched += map(call.tensor, source.sources)
            else:
                self.arrays.append(None)
                layout = getattr(program.inputs[source], "sharding", None)
                self.open.append((position, source, layout))
        if ahead and _are_worth_copying(shared.values()):
            while shared:
                position, slot = shared.popitem()
                self.arrays[position] = slot.owned()
                watched.append(slot.tensor)
        self.borrows = bool(shared)  # Whether the program reads weights in torch's own memory.
        self._contents = Contents([x for x in watched if not store.slot(x).is_away])

    def fits(self, call: Call) -> bool:
        """Whether the arrays are those that this call has to read."""
        same_strays = call.strays is self._strays or not (call.strays or self._strays)
        return same_strays and self.holds(call.scan)

    def holds(self, scan: Scan) -> bool:
        """The same, for a call without strays."""
        return scan is self._scan and self._contents.unchanged()


def _are_worth_copying(slots: Collection[Slot]) -> bool:
    """On the CPU, running ahead takes a second copy of the weights, and gains little."""
    small = sum(slot.tensor.nbytes for slot in slots) <= MOST_COPIED
    return small and all(slot.is_private for slot in slots)


def _compute(store: Store, derived: Derived, slots: Sequence[Slot]) -> jax.Array:
    """PyTorch does the work, since it needs no compiling."""
    (output,) = outputs_of(derived.graph)
    device = next((slot.tensor.device for slot in slots if not slot.tensor.is_meta), CPU)
    try:
        value = Evaluator(lambda position: slots[position].value(), draw_seed, device)(output, "")
    except (RuntimeError, IndexError) as error:  # The eager call raises it with its source line.
        raise Untraceable(f"{error}, at {output.meta.get('where')}") from error
    sharding = store.placement.argument_sharding(value.shape)
    if not value.is_cpu:
        return store.placement.own(value, sharding)
    fresh = output.target is torch.ops.aten.cat.default  # Then JAX can have its memory as it is.
    return jax.device_put(host_view(value) if fresh else host_copy(value), sharding)


def _derive(
    store: Store, program: Program, derived: Derived, tensor: Callable[[int], torch.Tensor]
) -> Any:
    """The result of work on weights alone: made once, shared, and made again after a change."""
    slots = [store.slot(tensor(source)) for source in derived.sources]
    for slot in slots:
        slot.refresh()
    key = derived.digest, tuple(slot.serial for slot in slots)
    last = program.constants.get(derived)
    folded = slots[0].derived.get(key) if slots else last
    if last is not None and last is not folded:  # One of its tensors has been replaced.
        last.array = None
    if folded is None or folded.array is None:
        folded = Folded(_compute(store, derived, slots))
        for slot in slots:
            slot.remember(key, folded)
    program.constants[derived] = folded
    return folded.array
