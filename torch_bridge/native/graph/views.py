"""Arrays as strides into others, so that a kernel reads through reshapes, transposes and slices."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

Factor = tuple[int, ...]  # A size, and then a stride in each of some arrays.
Axis = tuple[Factor, ...]  # The outermost first. An axis of size 1 has none.


def joined(factors: Iterable[Factor]) -> Axis:
    """The same walk in as few factors as possible."""
    found: list[Factor] = []
    for size, *strides in factors:
        if found and all(outer == size * x for outer, x in zip(found[-1][1:], strides)):
            size *= found.pop()[0]
        if size != 1:
            found.append((size, *strides))
    return tuple(found)


def divided(factors: Iterable[Factor], sizes: Sequence[int]) -> tuple[Axis, ...] | None:
    """A walk as axes of these sizes, if the borders between them cut no factor unevenly."""
    left, axes = list(joined(factors)), []
    for wanted in sizes:
        axis = []
        while wanted > 1:
            size, *strides = left.pop(0)
            if max(size, wanted) % min(size, wanted):
                return None
            if size > wanted:
                left.insert(0, (size // wanted, *strides))
                size, strides = wanted, [stride * (size // wanted) for stride in strides]
            axis.append((size, *strides))
            wanted //= size
        axes.append(tuple(axis))
    return tuple(axes)


def zipped(one: Axis, other: Axis) -> Axis | None:
    """Two walks of one length as one, with the strides of both, if their factors fit together."""
    ends = {
        math.prod(f[0] for f in walk[: at + 1]) for walk in (one, other) for at in range(len(walk))
    }
    borders = [1, *sorted(ends)]
    if any(end % start for start, end in itertools.pairwise(borders)):
        return None
    sizes = [end // start for start, end in itertools.pairwise(borders)]
    parts: Any = divided(one, sizes), divided(other, sizes)
    return tuple((*left, *right[1:]) for (left,), (right,) in zip(*parts))


class View(NamedTuple):
    """The elements of an array, as found in `base`, which is a variable or a literal."""

    base: Any
    offset: int
    axes: tuple[Axis, ...]

    @property
    def walk(self) -> Axis:
        """All its elements, in order."""
        return joined(factor for axis in self.axes for factor in axis)

    @property
    def is_whole(self) -> bool:
        """Whether it has the base's elements in their order."""
        return self.walk == dense(self.base).walk

    def spread(self, shape: Sequence[int]) -> "View":
        """The view broadcast to a shape of its rank, or to any if it is a scalar."""
        axes = self.axes or ((),) * len(shape)
        return self._replace(axes=tuple(x or joined([(n, 0)]) for x, n in zip(axes, shape)))


def dense(atom: Any) -> View:
    """An array as itself."""
    shape = atom.aval.shape
    axes = (joined([(size, math.prod(shape[at + 1 :]))]) for at, size in enumerate(shape))
    return View(atom, 0, tuple(axes))


def _sliced(view: View, starts: Any, shape: Any, steps: Any) -> View | None:
    offset, axes = view.offset, []
    for axis, start, size, step in zip(view.axes, starts, shape, steps):
        if (size, step) != (math.prod(factor[0] for factor in axis), 1) and axis:
            if len(axis) > 1:
                return None
            offset += start * axis[0][1]
            axis = joined([(size, step * axis[0][1])])
        axes.append(axis)
    return View(view.base, offset, tuple(axes))


def _through(equation: Any, view: View, place: int) -> View | None:
    """One result of an equation that only moves elements, from the view of its operand."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[0].aval, equation.outvars[place].aval
    shape, ones = after.shape, [1] * after.ndim
    if name == "transpose":
        return view._replace(axes=tuple(view.axes[at] for at in params["permutation"]))
    if name == "broadcast_in_dim":
        kept = dict(zip(params["broadcast_dimensions"], view.axes))
        return view._replace(axes=tuple(kept.get(at, ()) for at in range(len(shape)))).spread(shape)
    if name == "slice":
        return _sliced(view, params["start_indices"], shape, params["strides"] or ones)
    if name == "split":
        starts = [sum(params["sizes"][:place]) * (at == params["axis"]) for at in range(len(shape))]
        return _sliced(view, starts, shape, ones)
    if name == "rev":
        turned = [at in params["dimensions"] for at in range(len(shape))]
        starts = [(size - 1) * is_turned for size, is_turned in zip(shape, turned)]
        return _sliced(view, starts, shape, [-1 if is_turned else 1 for is_turned in turned])
    if before.dtype != after.dtype or (name == "reshape" and params["dimensions"] is not None):
        return None
    axes = divided(view.walk, shape)
    return None if axes is None else view._replace(axes=axes)


_MOVING = """
    broadcast_in_dim convert_element_type copy reshape rev slice split squeeze stop_gradient
    transpose
"""
_MOVES = frozenset(_MOVING.split())


class Views:
    """The view of each array of a program. Its equations are added in order."""

    def __init__(self) -> None:
        self._known: dict[Any, View] = {}

    def __getitem__(self, atom: Any) -> View:
        found = None if isinstance(atom, core.Literal) else self._known.get(atom)
        return found or dense(atom)

    def is_moved(self, atom: Any) -> bool:
        """Whether an array is a view of another."""
        return not isinstance(atom, core.Literal) and atom in self._known

    def base(self, atom: Any) -> Any:
        """The array that holds the elements."""
        return self._known[atom].base if self.is_moved(atom) else atom

    def add(self, equation: Any) -> None:
        """Note its results, if it only moves elements."""
        results = equation.outvars
        if equation.primitive.name in _MOVES and all(var.aval.size for var in results):
            found = [_through(equation, self[equation.invars[0]], at) for at in range(len(results))]
            if all(found):
                self._known.update(zip(results, found))  # type: ignore[arg-type]
