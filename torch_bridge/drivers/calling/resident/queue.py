"""The operators on resident tensors that wait, until something needs a value."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch_bridge.capture.inputs import Form
from torch_bridge.drivers.calling.resident.tensors import Away
from torch_bridge.drivers.calling.segments import Entry, Plan
from torch_bridge.drivers.calling.steps import Step


class Queue:
    """It holds arrays, and no tensor. So a gradient that was set to None is never written out."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.arrays: list[Any] = []
        self.forms: list[Form] = []
        self.numbers: list[int | float] = []
        self.varying: set[int] = set()  # Of the numbers, those that a program takes as inputs.
        self.shardings: dict[int, Any] = {}  # By place.
        self.scalars: dict[Any, Away] = {}  # The plain tensors of one element, by their values.
        self._changed: dict[int, weakref.ref[Away]] = {}  # The results and the written inputs.
        self._which: dict[Any, int] = {}
        self._count = 0
        self._token = object()

    def reaches(self, away: Away) -> bool:
        """Whether a value waits for it."""
        return away.queue is self._token and away.place in self._changed

    def add(
        self, step: Step, operands: Sequence[tuple[Away, Form]], numbers: Sequence[Any],
        vary: bool, written: Sequence[int], results: Sequence[Away | None],
    ) -> None:  # fmt: skip
        """Append a step. Of its results, None stands for one that is not a new tensor."""
        places = tuple([self._place(*operand) for operand in operands])
        # The same argument of the same operator is one number, for all the weights of a group.
        which = tuple([self._number((step.function, at), x, vary) for at, x in enumerate(numbers)])
        self.entries.append(Entry(step, places, which))
        for number in written:
            self._changed[places[number]] = weakref.ref(operands[number][0])
        for place, away in enumerate(results, self._count):
            if away is not None:
                away.queue, away.place = self._token, place
                self._changed[place], self.shardings[place] = weakref.ref(away), away.sharding
        self._count += len(results)

    def _place(self, away: Away, form: Form) -> int:
        if away.queue is not self._token:
            array = away.current()
            away.queue, away.place = self._token, ~len(self.arrays)
            self.arrays.append(array)
            self.forms.append(form)
            self.shardings[away.place] = away.sharding
        return away.place

    def _number(self, argument: Any, number: int | float, vary: bool) -> int:
        which = self._which.setdefault((argument, repr(number)), len(self.numbers))
        if which == len(self.numbers):
            self.numbers.append(number)
            if vary and type(number) is float:
                self.varying.add(which)
        return which

    def wanted(self) -> dict[int, Away]:
        """By place, the changed values that some tensor still stands for."""
        return {place: away for place, held in self._changed.items() if (away := held())}

    def plan(self, wanted: Sequence[int]) -> Plan:
        """What a segment has to do. It returns the new tensors among these places."""
        outputs = tuple(place for place in wanted if place >= 0)
        return Plan(tuple(self.entries), (None,) * len(self.arrays), outputs)
