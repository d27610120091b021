"""The end of every kernel: elementwise work and sums on a block of rows, and the stores.

A kernel's values are seen as [rows, columns]. Its head computes a block of them on the stack, and
calls `finish(call, row numbers, their count, first column, columns, block, its stride)`.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_bridge.native.code import plans
from torch_bridge.native.code.elementwise import PRIMITIVES, SERIES, larger
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call, locate
from torch_bridge.native.code.values import (
    BYTE,
    FLOAT,
    INT,
    POINTER,
    Memory,
    Value,
    lanes_below,
    vector_of,
)

_ALONG_ROWS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "reduce_sum": (0, operator.add),
    "reduce_max": (-math.inf, larger),
}
REDUCTIONS = frozenset(_ALONG_ROWS)
_PART = 64  # Vectors. A long row is summed in parts, which loses fewer bits.


class Leaf(enum.Enum):
    """What an expression starts from."""

    BLOCK = "the head's result"
    NUMBER = "a float of the plan"
    FLOATS = "an operand whose columns lie side by side"
    FLOAT = "an operand with one value for each row"
    BITS = "as FLOATS, of bools"
    BIT = "as FLOAT, of bools"


class Step(NamedTuple):
    """A leaf, or a primitive on earlier steps. A reduction is along a row, and needs all of it."""

    what: Leaf | str
    inputs: tuple[int, ...] = ()


class Store(enum.Enum):
    """The form of a result."""

    WHOLE = "[rows, columns]"
    ROWS = "[rows], of a step that is the same along a row"
    SUMS = "[blocks, columns], the sums of each block's rows"


class Expression(NamedTuple):
    """All that the code of a tail depends on."""

    first_buffer: int  # The number of the head's operands.
    steps: tuple[Step, ...]
    results: tuple[tuple[int, Store], ...]

    @property
    def passes(self) -> list[int]:
        """For each step, the passes over a row that have to end before it is known."""
        found: list[int] = []
        for what, inputs in self.steps:
            found.append(max((found[at] for at in inputs), default=0) + (what in REDUCTIONS))
        return found

    def is_stored_last(self, result: int) -> bool:
        """Whether no pass follows the one that stores a result, so it may overwrite an operand."""
        passes, (step, form) = self.passes, self.results[result]
        others = [passes[at] - (how is Store.ROWS) for at, how in self.results]
        return form is Store.WHOLE and passes[step] >= max(others)

    def plan(self, columns: int, leaves: Sequence[Any]) -> np.ndarray:
        """Each leaf but the block has a float, or an offset and the `Axes` of its rows."""
        fields: list[int | Axes] = [columns]
        for leaf in leaves:
            is_number = isinstance(leaf, float)
            fields += [int(np.float32(leaf).view(np.int32)), 0] if is_number else leaf
        return plans.encoded(fields)


class _Row:
    """Writes the passes over one row. Each reduction needs one more."""

    def __init__(self, f: Function, expression: Expression, width: Value) -> None:
        self.f, self.steps, self.width = f, expression.steps, width
        self.same: dict[int, Value] = {}  # The steps that are the same along the row.
        self.stored: dict[int, Memory] = {}  # Those that are in memory, from the first column.
        self.passes = expression.passes
        # A series is a long chain. Two vectors at once hide each other's latency.
        self.lanes = f.lanes * (2 if any(step.what in SERIES for step in self.steps) else 1)

    def settle(self, turn: int) -> None:
        """Compute what is the same along the row, and is known before this pass."""
        for at, (what, inputs) in enumerate(self.steps):
            is_new = at not in self.same and self.passes[at] <= turn and what in PRIMITIVES
            if is_new and all(x in self.same for x in inputs):
                self.same[at] = PRIMITIVES[str(what)](*(self.same[x] for x in inputs))

    def _evaluator(self, column: Value, mask: Value | None) -> Callable[[int], Value]:
        @functools.cache
        def value(at: int) -> Value:
            if at in self.same:
                return self.same[at]
            if at in self.stored:
                found = (self.stored[at] + column).load(self.lanes, mask)
                return found if found.kind == FLOAT else found.differs(0)
            what, inputs = self.steps[at]
            return PRIMITIVES[str(what)](*map(value, inputs))

        return value

    def run(self, reduced: Sequence[int], stores: Sequence[tuple[int, Store, Memory]]) -> None:
        """One pass, for these reductions and these results."""
        f, lanes = self.f, self.lanes
        ways = [_ALONG_ROWS[str(self.steps[at].what)] for at in reduced]

        def empty() -> list[Any]:
            return [f.variable(start, vector_of(FLOAT, lanes)) for start, _ in ways]

        def visit(column: Value, mask: Value | None, totals: Sequence[Any]) -> None:
            value = self._evaluator(column, mask)
            for at, (start, join), total in zip(reduced, ways, totals):
                term = value(self.steps[at].inputs[0])
                total.set(join(total.get(), term if mask is None else mask.choose(term, start)))
            for vector, (_, how, memory) in zip([value(at) for at, *_ in stores], stores):
                if how is Store.SUMS:
                    vector += (memory + column).load(lanes, mask)
                (memory + column).store(vector, mask)

        totals, whole = empty(), self.width // lanes * lanes
        with f.loop(0, whole, _PART * lanes) as start:
            parts = empty()
            with f.loop(start, (start + _PART * lanes).at_most(whole), lanes) as column:
                visit(column, None, parts)
            for (_, join), total, part in zip(ways, totals, parts):
                total.set(join(total.get(), part.get()))
        with f.when(whole < self.width):
            visit(whole, lanes_below(self.width - whole, lanes), totals)
        for at, (_, join), total in zip(reduced, ways, totals):
            vector = total.get()
            for gap in (2**n for n in range(lanes.bit_length() - 1)):
                vector = join(vector, vector.shuffle([lane ^ gap for lane in range(lanes)]))
            self.same[at] = vector
        self.stored |= {at: memory for at, how, memory in stores if how is Store.WHOLE}


def define(module: Module, name: str, expression: Expression) -> None:
    """A `finish` function. Its last argument is the number of the block, for sums of rows."""
    with module.function(name, POINTER, POINTER, INT, INT, INT, POINTER, INT, INT) as f:
        address, numbers, count, first, width, block, stride, part = f.arguments
        call, steps = Call.at(address), expression.steps
        leaves = [at for at, (what, _) in enumerate(steps) if what in set(Leaf) - {Leaf.BLOCK}]
        operands = [at for at in leaves if steps[at].what is not Leaf.NUMBER]
        tables = [2 + 2 * leaves.index(at) for at in operands]
        columns, *fields = plans.read(call.tail, 1 + 2 * len(leaves), tables)
        given = dict(zip(leaves, zip(fields[::2], fields[1::2])))
        buffers = [
            call.buffer(expression.first_buffer + at, FLOAT)
            for at in range(len(operands) + len(expression.results))
        ]
        results = [(*pair, x) for pair, x in zip(expression.results, buffers[len(operands) :])]
        for memory in (memory for _, how, memory in results if how is Store.SUMS):
            with f.loop(0, width) as column:
                memory[part * columns + column] = 0

        with f.loop(0, count) as index:
            number, row = Memory(numbers, INT)[index], _Row(f, expression, width)
            for at, (what, _) in enumerate(steps):
                if what is Leaf.BLOCK:
                    row.stored[at] = Memory(block, FLOAT) + index * stride
                elif what is Leaf.NUMBER:
                    bits = given[at][0].to("trunc", "i32")
                    row.same[at] = bits.to("bitcast", FLOAT).splat(row.lanes)
            for at, memory in zip(operands, buffers):
                (offset, axes), what = given[at], steps[at].what
                memory = memory.of(BYTE if what in (Leaf.BITS, Leaf.BIT) else FLOAT)
                memory += offset + locate(f, number, axes)
                if what in (Leaf.FLOATS, Leaf.BITS):
                    row.stored[at] = memory + first
                else:
                    one = memory[0] if what is Leaf.FLOAT else memory[0].differs(0)
                    row.same[at] = one.splat(row.lanes)
            for turn in range(max(row.passes) + 1):
                row.settle(turn)
                reduced = [
                    at
                    for at, step in enumerate(steps)
                    if step.what in REDUCTIONS and row.passes[at] == turn + 1
                ]
                stores = [
                    (at, how, memory + ((part if how is Store.SUMS else number) * columns + first))
                    for at, how, memory in results
                    if how is not Store.ROWS and row.passes[at] == turn
                ]
                if reduced or stores:
                    row.run(reduced, stores)
            for at, how, memory in results:
                if how is Store.ROWS:
                    memory[number] = row.same[at].first()
