"""Indices that are 0-d tensors. In a branch or a loop's body, `x[i]` must not read their value."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.aliases import Cell
from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.transforms import are_active

aten = torch.ops.aten


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32) and item.ndim == 0


def are_mixed(indices: Any) -> bool:
    """Whether `index` has 0-d indices beside others. Its shape function gets that wrong."""
    return any(map(_is_scalar, indices)) and any(x is not None and x.ndim for x in indices)


def at_mixed(x: Tensor, indices: Any) -> Tensor:
    """`index` for those."""
    return aten.index.Tensor(x, [item.view(1) if _is_scalar(item) else item for item in indices])


def _width(item: Any) -> int:
    """How many axes an item of a subscript takes."""
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


class Picks:
    """Reads and writes at such an index by a gather and a scatter.

    What is read is then a copy, where eager has a view. `differ` says if that can have mattered.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._is_stale = recorder, False
        self._bases: dict[Cell, list[tuple[Cell, int]]] = {}  # Each with its writes so far.

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of any torch function."""
        if func not in (Tensor.__getitem__, Tensor.__setitem__) or are_active():
            return func(*args, **kwargs)
        x, subscript, *value = args
        items = subscript if type(subscript) is tuple else (subscript,)
        place = next((at for at, item in enumerate(items) if self._is_index(item)), None)
        if place is None or list in map(type, items) or sum(map(_width, items)) > x.ndim:
            return func(*args)
        dim = sum(map(_width, items[:place]))
        if any(item is ... for item in items[:place]):
            dim = x.ndim - sum(map(_width, items[place:]))
        indices = [*[None] * dim, items[place].reshape(1)]
        part, rest = aten.index.Tensor(x, indices), (*items[:place], 0, *items[place + 1 :])
        if value:
            self.call(func, (part, rest, *value), {})
            aten.index_put_.default(x, indices, part)
            return None
        base = alias_of(x).cell
        self._bases[alias_of(part).cell] = [(base, len(base.regions)), *self._bases.get(base, ())]
        return self.call(func, (part, rest), {})

    def _is_index(self, item: Any) -> bool:
        return _is_scalar(item) and self._recorder.node(item).meta["varies"]

    def note_use(self, tensor: Tensor) -> None:
        """A view would have the values that were written to its base since."""
        for base, writes in self._bases.get(alias_of(tensor).cell, ()):
            self._is_stale |= len(base.regions) != writes

    def differ(self) -> bool:
        """Whether a copy was written to, or was used after its base was."""
        return self._is_stale or any(cell.regions for cell in self._bases)
