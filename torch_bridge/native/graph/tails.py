"""Collects the equations that one kernel's tail computes, and writes that kernel's call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from torch_bridge.native.code import plans, rows
from torch_bridge.native.code.elementwise import PRIMITIVES, SERIES
from torch_bridge.native.code.tail import REDUCTIONS, Expression, Leaf, Step, Store
from torch_bridge.native.graph.heads import Head, Kernel, count, evenly, kernel_p, sharing
from torch_bridge.native.graph.program import traced
from torch_bridge.native.graph.views import View, Views, dense, divided, joined

_MOST_STEPS, _MOST_OPERANDS = 96, plans.MOST_BUFFERS // 2 - 3
SMALLEST = 2**7  # Elements, for elementwise work alone.
_SHORTEST_ROW, _LONGEST_ROW = 16, 2**16
_POWERS = {2: "square", 3: "cube"}
_STEPS_IN_SERIES = 12
_ON_BITS = ("and", "or", "not", "from_bits")


class Space(NamedTuple):
    """An array as [stretches, rows in each, columns]. Sums of rows are for each stretch."""

    stretches: int
    stretch: int
    columns: int

    @property
    def rows(self) -> int:
        """In all stretches."""
        return self.stretches * self.stretch


def plain_space(aval: Any) -> Space | None:
    """The space for elementwise work alone, if an array is large enough and has rows to share."""
    if aval.size < SMALLEST:
        return None
    lengths = (math.prod(aval.shape[axis:]) for axis in reversed(range(aval.ndim)))
    columns = next((length for length in lengths if length >= _SHORTEST_ROW), aval.size)
    return Space(1, aval.size // columns, columns) if columns <= _LONGEST_ROW else None


def step_name(equation: Any) -> str | None:
    """The name of an elementwise equation among `PRIMITIVES`, if a tail can compute it."""
    name = equation.primitive.name
    if name == "integer_pow":
        name = _POWERS.get(equation.params["y"])
    elif name == "convert_element_type" and equation.outvars[0].aval.dtype == np.float32:
        name = "from_bits"
    if name not in PRIMITIVES:
        return None
    given = [atom.aval.dtype for atom in equation.invars]
    wanted = [bool, np.float32, np.float32] if name == "select_n" else [np.float32] * len(given)
    return name if given == ([bool] * len(given) if name in _ON_BITS else wanted) else None


def reduced(equation: Any) -> tuple[int, int, int] | None:
    """For a reduction of neighbouring axes in float32, the elements before, in and after them."""
    if equation.primitive.name not in REDUCTIONS or equation.invars[0].aval.dtype != np.float32:
        return None
    shape, axes = equation.invars[0].aval.shape, equation.params["axes"]
    long = [axis for axis in axes if shape[axis] > 1]
    if not long or 0 in shape:
        return None
    parts = shape[: min(long)], [shape[axis] for axis in long], shape[max(long) + 1 :]
    before, within, after = map(math.prod, parts)
    return (before, within, after) if before * within * after == math.prod(shape) else None


class Tail:
    """It grows by one equation at a time. Without a head it has whole rows, and can reduce."""

    def __init__(self, space: Space, views: Views, head: Head | None, block: Any = None) -> None:
        self.space, self._views, self._head = space, views, head
        self.members: list[Any] = []
        self.values: dict[Any, tuple[int, Store]] = {}  # For each of their results, its step.
        self._steps: list[Step] = []
        self._leaves: dict[Any, int] = {}  # By float or view.
        if head is not None:
            self._steps.append(Step(Leaf.BLOCK))
            self.values[block] = 0, Store.WHOLE

    def _step(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def holds(self, atom: Any) -> bool:
        """Whether an array is one of its values, or a view of one."""
        base = self._views.base(atom)
        return not isinstance(base, core.Literal) and base in self.values

    def _own(self, view: View, columns: int) -> int | None:
        """The step of a view of one of its values, if each element stays in its place."""
        (step, form), count = self.values[view.base], self.space.rows
        wanted = (
            [(count, columns), (columns, 1)] if form is Store.WHOLE else [(count, 1), (columns, 0)]
        )
        fits = form is Store.ROWS or (form is Store.WHOLE and columns == self.space.columns)
        return step if fits and view.walk == joined(wanted) else None

    def _leaf(self, atom: Any, shape: Sequence[int], columns: int) -> tuple[Leaf, Any] | None:
        is_bit = atom.aval.dtype == bool
        base = self._views.base(atom)
        if isinstance(base, core.Literal) and not np.ndim(base.val) and not is_bit:
            return Leaf.NUMBER, np.float32(base.val).tobytes()
        for view in (self._views[atom], dense(atom)):
            axes = divided(view.spread(shape).walk, (self.space.rows, columns))
            if axes is not None and axes[1] in ((), ((columns, 0),), ((columns, 1),)):
                varies = axes[1] == ((columns, 1),)
                kind = ((Leaf.FLOAT, Leaf.FLOATS), (Leaf.BIT, Leaf.BITS))[is_bit][varies]
                return kind, (_Operand(view.base), view.offset, axes[0] or ((1, 0),))
        return None

    def _inputs(self, equation: Any, shape: Sequence[int], columns: int) -> tuple[int, ...] | None:
        found: list[Any] = [
            self._own(self._views[atom].spread(shape), columns)
            if self.holds(atom)
            else self._leaf(atom, shape, columns)
            for atom in equation.invars
        ]
        if None in found:
            return None
        for leaf in found:
            if isinstance(leaf, tuple) and leaf not in self._leaves:
                self._leaves[leaf] = self._step(Step(leaf[0]))
        return tuple(self._leaves.get(x, x) for x in found)

    def add(self, equations: Sequence[Any]) -> bool:
        """Take in all of some equations, or none. They may not need its values by another way."""
        before = list(self.members), dict(self.values), list(self._steps), dict(self._leaves)
        if not (fits := all(map(self._add, equations))):
            self.members, self.values, self._steps, self._leaves = before
        return fits

    def _add(self, equation: Any) -> bool:
        operands = sum(kind is not Leaf.NUMBER for kind, _ in self._leaves)
        if len(self._steps) >= _MOST_STEPS or operands > _MOST_OPERANDS - 3:
            return False
        space, parts, name = self.space, reduced(equation), step_name(equation)
        if name is not None:
            shape = equation.outvars[0].aval.shape
            forms = {space.rows * space.columns: Store.WHOLE}
            form = (forms if self._head else forms | {space.rows: Store.ROWS}).get(math.prod(shape))
        elif parts is not None and self._head is None:
            shape, name = equation.invars[0].aval.shape, equation.primitive.name
            form = {(space.rows, space.columns, 1): Store.ROWS, space: Store.SUMS}.get(parts)
        else:
            return False
        if form is None or (form is Store.SUMS and name != "reduce_sum"):
            return False
        inputs = self._inputs(equation, shape, math.prod(shape) // space.rows)
        if inputs is None:
            return False
        step = inputs[0] if form is Store.SUMS else self._step(Step(name, inputs))
        self.values[equation.outvars[0]] = step, form
        self.members.append(equation)
        return True

    def _rows_head(self) -> Head:
        space = self.space
        steps = sum(_STEPS_IN_SERIES if step.what in SERIES else 1 for step in self._steps)
        threads, tasks = sharing(math.prod(space) * (steps / 12 + 0.3))
        if any(form is Store.SUMS for _, form in self.values.values()):  # Each stores a row more.
            tasks = min(tasks, max(2 * threads, space.rows // 64))
        each = evenly(space.stretch, min(rows.MOST_ROWS, count(space.rows, tasks)), 1)
        tasks = space.stretches * count(space.stretch, each)
        return Head("rows", rows.Rows(threads, tasks, *space[1:], each), (), space.columns)

    def _place_of(self, var: Any) -> int | None:
        """Which operand a variable is, if each of its elements is read just in its own place."""
        before = self._head.operands if self._head else ()
        leaves = [(kind, *leaf) for kind, leaf in self._leaves if kind is not Leaf.NUMBER]
        places = [at for at, leaf in enumerate(leaves) if leaf[1].atom is var]
        if (
            len(places) != 1
            or var.aval.size != math.prod(self.space)
            or any(x is var for x in before)
        ):
            return None
        rows = joined([(self.space.rows, self.space.columns)]) or ((1, 0),)
        is_own = leaves[places[0]] == (Leaf.FLOATS, _Operand(var), 0, rows)
        return len(before) + places[0] if is_own else None

    def can_overwrite(self, var: Any) -> bool:
        """Whether a result could take an operand's buffer."""
        return self._place_of(var) is not None

    @property
    def arrays(self) -> list[Any]:
        """The operands that are as large as its values."""
        atoms = (leaf[0].atom for kind, leaf in self._leaves if kind is not Leaf.NUMBER)
        return [atom for atom in atoms if atom.aval.size >= math.prod(self.space)]

    def equations(self, results: Sequence[Any], near: Any, spent: Sequence[Any]) -> list[Any]:
        """The call that gives these of its values, and what adds up the blocks' sums.

        `spent` has operands that nothing else needs. In order, results overwrite them if they can.
        """
        head, space, after = self._head or self._rows_head(), self.space, []
        operands, fields, outvars = list(head.operands), [], []
        for kind, leaf in self._leaves:
            if kind is Leaf.NUMBER:
                fields.append(float(np.frombuffer(leaf, np.float32)[0]))
            else:
                operands.append(leaf[0].atom)
                fields.append(leaf[1:])
        for var in results:
            if self.values[var][1] is Store.SUMS:
                shape = space.stretches, head.plan.tasks // space.stretches, space.columns
                parts = core.Var(jax.core.ShapedArray(shape, np.float32))
                after += traced(
                    lambda x, var=var: jax.lax.reduce_sum(x, [1]).reshape(var.aval.shape),
                    [parts], var, near,
                )  # fmt: skip
                var = parts
            outvars.append(var)
        stores = tuple(self.values[var] for var in results)
        expression = Expression(len(head.operands), tuple(self._steps), stores)
        shapes = [var.aval.shape for var in outvars]
        places = [place for var in spent if (place := self._place_of(var)) is not None]
        in_place = dict(zip(places, filter(expression.is_stored_last, range(len(results)))))
        kernel = Kernel(head, expression, expression.plan(space.columns, fields), shapes, in_place)
        call = near.replace(
            primitive=kernel_p, params={"kernel": kernel}, invars=operands, outvars=outvars
        )
        return [call, *after]


class _Operand:
    """An atom as a key. A literal has no hash."""

    def __init__(self, atom: Any) -> None:
        self.atom = atom

    def __hash__(self) -> int:
        return id(self.atom)

    def __eq__(self, other: Any) -> bool:
        return self.atom is other.atom
