"""The steps that wait, and the tensors that they read and write."""

import collections
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge.capture.origin import INTERNAL
from torch_bridge.drivers.calling.breaks.pending import Pending, Views, promise_of, root_of
from torch_bridge.drivers.calling.outline import Outline
from torch_bridge.drivers.calling.segments import Entry, Plan
from torch_bridge.drivers.calling.steps import Operands, Step
from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.signature.surroundings import storage_of


def _users_line() -> tuple[str, int]:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(INTERNAL):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno or 1


class Queue:
    """It holds no result alive, so only those that the model still has become outputs."""

    def __init__(self, name_of: Callable[[torch.Tensor], str | None]) -> None:
        self.entries: list[Entry] = []
        self.lines: list[tuple[str, int]] = []
        self.inputs: list[torch.Tensor] = []
        self.numbers: list[int | float] = []
        self.written: dict[int, torch.Tensor] = {}  # Inputs, by their storages.
        self.computes = False  # Whether it has more than views.
        self._name_of = name_of
        self._results: list[weakref.ref[torch.Tensor] | None] = []
        self._places: dict[int, int] = {}  # Of the inputs, by id.
        self._which: dict[Any, int] = {}  # Of the numbers. Equal ones are one, as sizes often are.
        self._readers = collections.Counter[int]()  # By storage, how many inputs are in it.
        self._token = object()

    def reaches(self, tensor: torch.Tensor) -> bool:
        """Whether it has to run before Python may touch a tensor."""
        root = root_of(tensor)
        return type(root) is Pending or storage_of(root) in self._readers

    def would_overlap(self, tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
        """Whether a step would have it write to memory that two of its inputs share."""
        for number, root in enumerate(map(root_of, tensors)) if written or self.written else ():
            if type(root) is not Pending:
                storage = storage_of(root)
                others = self._readers[storage] - (id(root) in self._places)
                if others and (number in written or storage in self.written):
                    return True
        return False

    def add(self, step: Step, operands: Operands, outline: Outline, results: Sequence[Any]) -> None:
        """Append a step. Of its results, None stands for one that is not a new tensor."""
        places = tuple([self._place(tensor, step.grad) for tensor in operands.tensors])
        self.entries.append(Entry(step, places, tuple(map(self._number, operands.numbers))))
        self.lines.append(_users_line())
        self.computes |= not outline.is_view
        for number in outline.written:
            if type(root := root_of(operands.tensors[number])) is not Pending:
                self.written[storage_of(root)] = root
        for result in results:
            if type(result) is Pending:
                promise = promise_of(result)
                promise.queue, promise.place = self._token, len(self._results)
            self._results.append(weakref.ref(result) if type(result) is Pending else None)

    def _place(self, tensor: torch.Tensor, grad: bool) -> int:
        if type(tensor) is Pending:
            promise = promise_of(tensor)
            promise.has_been_read |= grad
            if promise.queue is not self._token:
                assert promise.views is not None
                self._add_again(promise.views)
            return promise.place
        if id(tensor) not in self._places:
            self._places[id(tensor)] = ~len(self.inputs)
            self._readers.update(storage_of(part) for _, part in taken_apart([("", tensor)]))
            self.inputs.append(tensor)
        return self._places[id(tensor)]

    def _add_again(self, views: Views) -> None:
        self.add(views.step, views.operands, views.outline, [x and x() for x in views.results])

    def _number(self, number: int | float) -> int:
        which = self._which.setdefault(repr(number), len(self.numbers))
        if which == len(self.numbers):
            self.numbers.append(number)
        return which

    def outputs(self, with_views: bool) -> list[torch.Tensor]:
        """The results that are still wanted. Views of the inputs are never among them."""
        alive = (result for held in self._results if held and type(result := held()) is Pending)
        return [
            result
            for result in alive
            if root_of(result) is result or (with_views and type(root_of(result)) is Pending)
        ]

    def plan(self, outputs: Sequence[torch.Tensor]) -> Plan:
        """What a segment has to do, to give these."""
        places = tuple(promise_of(tensor).place for tensor in outputs)
        return Plan(tuple(self.entries), tuple(map(self._name_of, self.inputs)), places)
