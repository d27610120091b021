"""The symbols of one call, and the key that it shares with the other calls of its bucket."""

import dataclasses
import itertools
from collections.abc import Container
from typing import Any, Self

from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.key import Key
from torch_bridge.stages.scan import Scan

Place = tuple[int, int]  # The number of an argument, and one of its axes.


@dataclasses.dataclass
class Varying:
    """Symbols have names. Numbers among the arguments are counted, and attributes have a token."""

    axes: dict[Place, str] = dataclasses.field(default_factory=dict)
    numbers: dict[int, str] = dataclasses.field(default_factory=dict)
    attributes: dict[int, str] = dataclasses.field(default_factory=dict)
    point: dict[str, Any] = dataclasses.field(default_factory=dict)  # Their values in this call.
    tops: dict[str, int] = dataclasses.field(default_factory=dict)  # The buckets of the axes.

    def add_axis(self, place: Place, name: str, size: int, top: int) -> None:
        """Pad an axis to `top`."""
        self.axes[place], self.point[name], self.tops[name] = name, size, top

    def without(self, names: Container[str]) -> Self:
        """The same with some symbols as the constants that they are in this call."""
        places = (self.axes, self.numbers, self.attributes)
        kept: list[Any] = [{at: n for at, n in some.items() if n not in names} for some in places]
        for values in (self.point, self.tops):
            kept.append({name: value for name, value in values.items() if name not in names})
        return type(self)(*kept)

    def shown(self, arguments: Arguments) -> Arguments:
        """The arguments with symbols in the place of numbers."""
        if not self.numbers:
            return arguments
        count = itertools.count()
        return arguments.with_numbers(lambda _: self.numbers.get(next(count)))

    def key(self, exact: Key, arguments: Arguments, scan: Scan) -> Key:
        """The key of every call that differs from this one only in its symbols."""
        shown, specs = self.shown(arguments), list(arguments.specs)
        for (number, axis), name in self.axes.items():
            shape, *rest = specs[number]
            size = f"{name} up to {self.tops[name]}"
            specs[number] = ((*shape[:axis], size, *shape[axis + 1 :]), *rest)  # type: ignore[assignment]
        state = scan.state_without(frozenset(self.attributes)) if self.attributes else exact.state
        return exact._replace(
            arguments=(shown.positional, shown.keywords, tuple(specs)), state=state
        )
