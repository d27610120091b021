"""Learns from the calls that found no program what it is that keeps changing."""

import collections
from typing import Any

from torch_bridge.capture.counts import is_ordinary
from torch_bridge.ir.sizes import bucket
from torch_bridge.stages.call import Call
from torch_bridge.stages.varying.option import SHORTEST, divisible, named_tensors
from torch_bridge.stages.varying.symbols import Place, Varying

SIZES_TO_SEE = 3  # Two may be all that there are, as with the last batch of an epoch.
_SMALLEST_BATCH = 4
_FINER_IN_LOOPS = 128
_MOST_KINDS = 256


class _Kind:
    """The calls that differ in nothing but sizes and numbers."""

    def __init__(self, call: Call, numbers: list[Any]) -> None:
        self.names = named_tensors(call.core.model, call.method, call.arguments)
        self.sizes: dict[Place, set[int]] = collections.defaultdict(set)
        self.groups: dict[Place, Place] = {}  # For each axis, the first that has always matched it.
        self._numbers, self._attributes = numbers, call.scan.numbers
        self.numbers: set[int] = set()  # Those that have changed.
        self.attributes: set[int] = set()

    def learn(self, call: Call, numbers: list[Any]) -> None:
        firsts: dict[Any, Place] = {}
        for number, (shape, _, _) in enumerate(call.arguments.specs):
            for axis, size in enumerate(shape):
                if len(seen := self.sizes[place := (number, axis)]) < SIZES_TO_SEE:
                    seen.add(size)
                self.groups[place] = firsts.setdefault((self.groups.get(place), size), place)
        self.numbers.update(
            n for n, pair in enumerate(zip(numbers, self._numbers)) if _differ(*pair)
        )
        if (now := call.scan.numbers) is not self._attributes:
            self.attributes.update(n for n, x in now.items() if _differ(x, self._attributes[n]))


def _differ(one: Any, other: Any) -> bool:
    return one != other and one == one


class History:
    """Of one driver."""

    def __init__(self) -> None:
        self._kinds: dict[Any, _Kind] = {}

    def varying(self, call: Call) -> Varying:
        """What `buckets=` names, and what has been seen to change."""
        numbers: list[Any] = []

        def blank(number: Any) -> str:
            numbers.append(number)
            return type(number).__name__

        arguments, scan = call.arguments.with_numbers(blank), call.scan
        forms = tuple([(len(shape), *rest) for shape, *rest in arguments.specs])
        outline = call.key._replace(
            arguments=(arguments.positional, arguments.keywords, forms), state=scan.outline
        )
        if (kind := self._kinds.get(outline)) is None:
            kind = _Kind(call, numbers)
            if len(self._kinds) >= _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
        if call.is_made:
            self._kinds[outline] = kind
            kind.learn(call, numbers)
        varying = Varying()
        named = call.core.buckets.declare(varying, call.arguments, kind.names)
        self._add_axes(varying, call, kind, named)
        for at in sorted(kind.numbers):
            if is_ordinary(value := numbers[at]):  # The name keeps int and float apart.
                name = f"number {at} of the arguments ({type(value).__name__})"
                varying.numbers[at], varying.point[name] = name, value
        for at in sorted(kind.attributes):
            if is_ordinary(value := scan.numbers[at]):
                name = f"the attribute {scan.state.tokens[at][0]} ({at})"
                varying.attributes[at], varying.point[name] = name, value
        batches = {name for (_, axis), name in varying.axes.items() if not axis}
        return varying.without(batches) if call.fixes_batch else varying

    def _add_axes(self, varying: Varying, call: Call, kind: _Kind, named: set[Place]) -> None:
        specs, core = call.arguments.specs, call.core
        # A library's training loop has two programs for each size, and many long steps.
        is_loop = core.is_in_place and core.is_differentiated and core.model.training
        for place, seen in kind.sizes.items():
            size, first = specs[place[0]][0][place[1]], kind.groups[place]
            enough = SIZES_TO_SEE - (is_loop and first[1] > 0)
            if len(seen) < enough or place in named or size < (1 if first[1] else 2):
                continue
            if specs[first[0]][0][first[1]] != size:  # In a call that is not made.
                first = place
            if first[1]:
                top = bucket(size, SHORTEST, _FINER_IN_LOOPS) if is_loop else bucket(size, SHORTEST)
            else:
                top = divisible(bucket(size, _SMALLEST_BATCH), core.placement)
            varying.add_axis(place, f"axis {first[1]} of {kind.names[first[0]].path}", size, top)
