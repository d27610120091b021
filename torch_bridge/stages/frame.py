"""The tensors of one call, and how they become a program's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.passes.hoist import Derived
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.derived import derive
from torch_bridge.stages.program import Program
from torch_bridge.stages.scan import Scan
from torch_bridge.state.store import Store
from torch_bridge.state.watch import Contents


class Frame:
    """Numbers the tensors as capture does: arguments, surroundings, strays."""

    __slots__ = ("arguments", "caller", "given", "scan", "seed", "store", "strays")

    def __init__(self, store: Store, arguments: Arguments, scan: Scan, caller: Any = None) -> None:
        self.store, self.arguments, self.scan = store, arguments, scan
        self.caller = caller  # The engine and the method, to make the call again.
        self.given = len(arguments.tensors)
        self.strays: Sequence[torch.Tensor] = ()
        self.seed: np.ndarray | None = None

    def tensor(self, number: int) -> Any:
        """An input by its number."""
        if number < self.given:
            return self.arguments.tensors[number]
        number -= self.given
        tensors = self.scan.tensors
        return tensors[number] if number < len(tensors) else self.strays[number - len(tensors)]

    def is_state(self, source: Any) -> bool:
        """Whether a placeholder's source outlives the call."""
        return isinstance(source, Derived) or (type(source) is int and source >= self.given)

    def sharding_of(self, source: Any, shape: tuple[int, ...]) -> Any:
        """Where a program takes the input for a source."""
        if type(source) is int and source >= self.given:
            return self.store.slot(self.tensor(source)).sharding
        return self.store.placement.argument_sharding(shape)

    def arrays(self, program: Program, extra: Mapping[Any, Any], given_up: Any = ()) -> list[Any]:
        """A program's arguments. `extra` has the values of sources that are not inputs of the call.

        `given_up` holds the arguments that the user gives up.
        """
        store = self.store
        binding = store.bound.get(program)
        if binding is None or not binding.fits(self):
            binding = _Binding(self, program)
            store.bound[program] = binding
        arrays = binding.arrays.copy()
        placement = store.placement
        for position, source, donated in binding.open:
            value = self.arguments.tensors[source] if type(source) is int else extra[source]
            sharding = program.shardings[position]
            if not donated or source in given_up:
                arrays[position] = placement.lend(value, sharding)
            elif isinstance(value, torch.Tensor) and program.replaces(source):
                arrays[position] = placement.lend(store.slot(value).owned(), sharding)
            else:
                arrays[position] = placement.own(value, sharding)
        if program.random:
            if self.seed is None:
                self.seed = draw_seed()
            arrays.append(self.seed)
        return arrays


class _Binding:
    """The state among a program's arguments. The store drops it when an array is replaced."""

    def __init__(self, frame: Frame, program: Program) -> None:
        self._scan, self._strays = frame.scan, frame.strays
        self.arrays: list[Any] = []
        self.open: list[tuple[int, Any, bool]] = []
        watched: list[torch.Tensor] = []
        for position, source in enumerate(program.sources):
            donated = position < len(program.donations)
            if isinstance(source, Derived):
                self.arrays.append(derive(frame.store, program, source, frame.tensor))
                watched += map(frame.tensor, source.sources)
            elif frame.is_state(source):
                slot = frame.store.slot(frame.tensor(source))
                self.arrays.append(slot.owned() if donated else slot.readable())
                if not slot.is_shared(self.arrays[-1]):
                    watched.append(slot.tensor)
            else:
                self.arrays.append(None)
                self.open.append((position, source, donated))
        self._contents = Contents(watched)

    def fits(self, frame: Frame) -> bool:
        same_strays = frame.strays is self._strays or not (frame.strays or self._strays)
        return same_strays and self.holds(frame.scan)

    def holds(self, scan: Scan) -> bool:
        return scan is self._scan and self._contents.unchanged()
