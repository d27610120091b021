"""Gives a program its arguments: the state from the slots, and the rest from the call."""

from collections.abc import Container, Mapping
from typing import Any

import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.passes.hoist import Derived
from torch_bridge.stages.call import Call
from torch_bridge.stages.derived import derive
from torch_bridge.stages.program import Program
from torch_bridge.stages.scan import Scan
from torch_bridge.state.watch import Contents


def bind(
    call: Call, program: Program, extra: Mapping[Any, Any], given_up: Container[int] = ()
) -> list[Any]:
    """A program's arguments. `given_up` has the numbers of the arguments that need no copy.

    `extra` has the sources that are not inputs of the call. A tree in it is in its place already.
    """
    store, placement = call.core.store, call.core.placement
    binding = store.bound.get(program)
    if binding is None or not binding.fits(call):
        binding = store.bound[program] = Binding(call, program)
    arrays = binding.arrays.copy()
    for position, source, sharding in binding.open:
        value = call.arguments.tensors[source] if type(source) is int else extra[source]
        if source in call.retyped:
            value = value.astype(exact_dtype(call.retyped[source]))
        if sharding is None:
            arrays[position] = value
        elif position >= len(program.donated) or source in given_up:
            arrays[position] = placement.lend(value, sharding)
        elif isinstance(value, torch.Tensor) and source in program.replaced:
            arrays[position] = placement.lend(store.slot(value).owned(), sharding)
        else:
            arrays[position] = placement.own(value, sharding)
    if program.random:
        if call.seed is None:
            call.seed = draw_seed()
        arrays.append(call.seed)
    return arrays


class Binding:
    """The state among a program's arguments. The store drops it when an array is replaced."""

    def __init__(self, call: Call, program: Program) -> None:
        self._scan, self._strays = call.scan, call.strays
        self.arrays: list[Any] = []
        self.open: list[tuple[int, Any, Any]] = []  # The position, source and layout of the rest.
        watched: list[torch.Tensor] = []
        for position, source in enumerate(program.sources):
            if isinstance(source, Derived):
                self.arrays.append(derive(call.core.store, program, source, call.tensor))
                watched += map(call.tensor, source.sources)
            elif call.is_state(source):
                slot = call.slot(source)
                self.arrays.append(slot.owned() if source in program.donated else slot.readable())
                if not slot.is_shared(self.arrays[-1]):
                    watched.append(slot.tensor)
            else:
                self.arrays.append(None)
                layout = getattr(program.inputs[source], "sharding", None)
                self.open.append((position, source, layout))
        self._contents = Contents(watched)

    def fits(self, call: Call) -> bool:
        """Whether the arrays are those that this call has to read."""
        same_strays = call.strays is self._strays or not (call.strays or self._strays)
        return same_strays and self.holds(call.scan)

    def holds(self, scan: Scan) -> bool:
        """The same, for a call without strays."""
        return scan is self._scan and self._contents.unchanged()
