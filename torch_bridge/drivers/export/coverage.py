"""Captures a call at further sizes until its programs cover the dynamic ones.

A capture is valid only under its guards: a model, or PyTorch under it, may take another path where
a size is 1, is odd, or equals another. So sizes around each capture are tried against the guards,
and the first that nothing covers is captured in turn.
"""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch_bridge.drivers.export.dimensions import Shapes
from torch_bridge.drivers.export.symbols import Symbols
from torch_bridge.errors import BridgeError
from torch_bridge.ir.expressions import Expression, atoms, holds

MOST_PROGRAMS = 16
_MOST_GAPS = 16
_MOST_FIXED = 3  # A dimension that this many captures fix, and none leaves free, does not vary.
_SMALL_SIZES = range(2, 65)
_FOLDERS = re.compile(r"(?<=at )(?:\w:)?[/\\][^,:]*[/\\]")  # Of the source lines in a message.
Point = Mapping[str, int]


class Gap(NamedTuple):
    """Sizes at which the model fails, or cannot be exported."""

    guards: list[Expression]
    reason: str


def cover(shapes: Shapes, make: Callable[[Symbols], Any]) -> tuple[list[Any], list[Gap]]:
    """The programs that `make` gives, each with `guards`, and the sizes at which it raised."""
    while True:
        search = _Search(shapes, make)
        if not _settle_unnamed(shapes, search.start()):
            search.finish()
            return search.programs, search.gaps


def _settle_unnamed(shapes: Shapes, symbols: Symbols) -> bool:
    """Adopt what a capture found out about Dim.AUTO and Dim.DYNAMIC, and say if it found any."""
    count = len(shapes.dimensions)
    for name, size in symbols.sizes.items():
        found = symbols.expression(size)
        if isinstance(size, int) or found == name or name not in shapes.dimensions:
            continue
        mine = shapes.dimensions[name]
        other = shapes.dimensions.get(found) if isinstance(found, str) else None
        if found == mine.example and not mine.required:
            shapes.replace(name, found)
        elif other is not None and other.example == mine.example:
            if not mine.named:
                shapes.replace(name, found)
            elif not other.named:
                shapes.replace(found, name)
    return len(shapes.dimensions) < count


class _Search:
    def __init__(self, shapes: Shapes, make: Callable[[Symbols], Any]) -> None:
        self._dimensions, self._make = shapes.dimensions, make
        self.programs: list[Any] = []
        self.gaps: list[Gap] = []
        self._points: list[Point] = []
        self._free: set[str] = set()
        self._fixed: dict[str, set[int]] = collections.defaultdict(set)

    def start(self) -> Symbols:
        """Capture the example: first with 2 for its sizes of 1, which covers more sizes."""
        example = {name: dimension.example for name, dimension in self._dimensions.items()}
        general = {
            name: 2 if size == 1 and self._dimensions[name].allows(2) else size
            for name, size in example.items()
        }
        symbols = self._try(general) if general != example else None
        return symbols or self._add(Symbols(example))

    def finish(self) -> None:
        """Capture what the first program leaves out."""
        example = {name: dimension.example for name, dimension in self._dimensions.items()}
        if not self._is_covered(example):
            self._add(Symbols(example))
        # Sizes of 1 come first: they are common, and no symbolic capture covers them.
        for neighbours in (self._with_a_one, self._around):
            for number, known in enumerate(self._points):
                for point in neighbours(known, self.programs[number].guards):
                    within = len(self.programs) < MOST_PROGRAMS and len(self.gaps) < _MOST_GAPS
                    if within and not self._is_covered(point) and not self._is_gap(point):
                        self._try(point)
                        self._require_free(_MOST_FIXED)
        self._require_free(1)

    def _is_covered(self, point: Point) -> bool:
        return any(_all_hold(program.guards, point) for program in self.programs)

    def _is_gap(self, point: Point) -> bool:
        return any(_all_hold(gap.guards, point) for gap in self.gaps)

    def _with_a_one(self, point: Point, guards: list[Expression]) -> Iterator[Point]:
        """Unnamed axes that are equally long may have to stay so, and so go to 1 together too."""
        names = [name for name, known in self._dimensions.items() if known.allows(1)]
        unnamed = [name for name in names if not self._dimensions[name].named]
        for name in unnamed:
            yield {**point, **{other: 1 for other in unnamed if point[other] == point[name]}}
        yield from ({**point, name: 1} for name in names)

    def _around(self, point: Point, guards: list[Expression]) -> Iterator[Point]:
        limits = {abs(atom) for guard in guards for atom in atoms(guard) if type(atom) is int}
        edges = sorted({limit + step for limit in limits for step in (-1, 0, 1)})
        for name, dimension in self._dimensions.items():
            doubled = [point[name] * 2**power for power in range(1, 11)]
            sizes = [*_SMALL_SIZES, *point.values(), *edges, *doubled, dimension.max or 1, 1]
            yield from ({**point, name: size} for size in sizes if dimension.allows(size))

    def _add(self, symbols: Symbols) -> Symbols:
        self.programs.append(self._make(symbols))
        self._points.append(symbols.point)
        for name, size in symbols.sizes.items():
            if not isinstance(symbols.expression(size), int):
                self._free.add(name)
            elif symbols.point[name] > 1:
                self._fixed[name].add(symbols.point[name])
        return symbols

    def _try(self, point: Point) -> Symbols | None:
        symbols = Symbols(point)
        try:
            return self._add(symbols)
        except Exception as error:
            message = _FOLDERS.sub("", str(error).partition("\n")[0])
            reason = f"{type(error).__name__}: {message[:300]}"
        self.gaps.append(Gap(self._region_of_failure(symbols), reason))
        return None

    def _region_of_failure(self, symbols: Symbols) -> list[Expression]:
        try:
            guards = symbols.guards()
        except BridgeError:
            return [["==", name, size] for name, size in symbols.point.items()]
        # Capture repeats an operator that failed on real tensors, which fixes their sizes.
        wider = [
            guard
            for guard in guards
            if not any(
                size > 1 and guard[0] in ("==", "<=", ">=") and guard[1:] == [name, size]
                and guard != [">=", name, 2]
                for name, size in symbols.point.items()
            )
        ]  # fmt: skip
        return guards if any(_all_hold(wider, point) for point in self._points) else wider

    def _require_free(self, times: int) -> None:
        for name, dimension in self._dimensions.items():
            if name in self._free or not dimension.required or len(self._fixed[name]) < times:
                continue
            sizes = range(dimension.min, (dimension.max or MOST_PROGRAMS**2) + 1)
            if len(sizes) > MOST_PROGRAMS or not self._fixed[name].issuperset(set(sizes) - {1}):
                if len(sizes) <= MOST_PROGRAMS and times > 1:
                    continue
                met = (
                    f" At another size the export met: {self.gaps[-1].reason}" if self.gaps else ""
                )
                raise BridgeError(
                    f"{name} cannot be dynamic: the model fixes it, to {dimension.example} in the "
                    "example. It has to match a weight or a fixed axis, or Python code loops over "
                    f"it or reads it with int() or len(). Leave it out of dynamic_shapes.{met}"
                )


def _all_hold(guards: list[Expression], point: Point) -> bool:
    return all(holds(guard, point) for guard in guards)
