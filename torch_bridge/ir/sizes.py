"""What a padded graph needs of a call, and where the true sizes of its results come from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch_bridge.ir.expressions import Expression, evaluate, holds

SIZE = "size"  # With a symbol's name, the source of an input that is one number.
_FINER_FROM = 256

Point = Mapping[str, Any]  # The values of symbols, by name.


def is_size(source: Any) -> bool:
    """Whether an input of a graph is one of the call's symbols."""
    return type(source) is tuple and source[0] == SIZE


def bucket(size: int, smallest: int = 1, finer_from: int = _FINER_FROM) -> int:
    """The next power of two. Large sizes, whose padding costs more, have a step in between."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    between = power * 3 // 4
    return between if power > finer_from and size <= between else power


@dataclasses.dataclass
class Sizes:
    """Padding lies at the end of each axis of an input or an output, and may hold anything."""

    guards: list[Expression] = dataclasses.field(default_factory=list)  # On the call's symbols.
    exact: frozenset[str] = frozenset()  # The symbols of which it serves only one value.
    inputs: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # Padded shapes.
    outputs: dict[int, list[Expression]] = dataclasses.field(default_factory=dict)  # True shapes.
    found: dict[str, int] = dataclasses.field(default_factory=dict)  # The outputs that are symbols.
    found_at: str = ""  # The line that computes the first of those.

    def allows(self, point: Point) -> bool:
        """Whether the graph is valid for a call, as far as is known before it runs."""
        return all(holds(guard, point) for guard in self.guards)

    def completed(self, point: Point, outputs: Sequence[Any]) -> Point:
        """The call's symbols, and those that the program has computed."""
        return {**point, **{name: outputs[at].item() for name, at in self.found.items()}}

    def shape(self, position: int, point: Point) -> tuple[int, ...] | None:
        """The true shape of an output, or None if it has no padding."""
        shape = self.outputs.get(position)
        return shape and tuple(round(evaluate(size, point)) for size in shape)  # type: ignore[return-value]
