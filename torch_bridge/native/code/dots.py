"""The head for a product with few columns, as in decoding: vectors run along the sums.

Both factors have their terms side by side, and neither is copied. The rows that are summed at once
are a quarter of a block apart, so each reads on through memory where the one before it stopped. The
processor fetches such long streams half as fast again as short ones, and best without hints.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_bridge.native.code import blocks, threads
from torch_bridge.native.code.functions import Module
from torch_bridge.native.code.plans import Call
from torch_bridge.native.code.values import (
    FLOAT,
    INT,
    POINTER,
    Memory,
    Value,
    lanes_below,
    vector_of,
)

ROWS = 4
_FEW_COLUMNS = 4  # With more, memory is idle for long enough that hints pay.


def most_columns(lanes: int) -> int:
    """Those that the registers take at once."""
    return 3 if lanes == 8 else 4


class Dots(NamedTuple):
    """The plan. Offsets and strides are in elements."""

    threads: int
    grid: blocks.Grid
    result: blocks.Delivery
    tall: blocks.Factor
    flat: blocks.Factor
    terms: int


def _totals(vectors: Sequence[Value]) -> Value:
    """A vector with the sum of each of four."""

    def paired(one: Value, other: Value) -> Value:
        picks = 0, 2, one.lanes, one.lanes + 2
        order = [base + pick for base in range(0, one.lanes, 4) for pick in picks]
        return one.shuffle(order, other) + one.shuffle([lane + 1 for lane in order], other)

    result = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := result.lanes // 2) >= ROWS:
        result = result.shuffle(range(half)) + result.shuffle(range(half, 2 * half))
    return result


def _define_dot(module: Module, count: int) -> None:
    types = POINTER, POINTER, POINTER, INT, POINTER, POINTER, INT, INT
    with module.function(f"dot{count}", *types) as f:
        sums, tall, rows, gap, flat, columns, terms, ahead = f.arguments
        lanes = f.lanes
        of_rows = [Memory(tall, FLOAT) + Memory(rows, INT)[gap * at] for at in range(ROWS)]
        of_columns = [Memory(flat, FLOAT) + Memory(columns, INT)[at] for at in range(count)]
        totals = [[f.variable(0, vector_of(FLOAT, lanes)) for _ in of_columns] for _ in of_rows]

        def add(term: Value, mask: Any = None) -> None:
            factors = [(start + term).load(lanes, mask) for start in of_columns]
            for start, of_row in zip(of_rows, totals):
                vector = (start + term).load(lanes, mask)
                for factor, total in zip(factors, of_row):
                    total.set(vector.intrinsic("fma", factor, total.get()))

        whole = terms // 16 * 16
        with f.loop(0, whole, 16) as term:
            with f.when(ahead.differs(0)):
                for start in of_rows:
                    (start + (term + ahead)).prefetch()
            for at in range(0, 16, lanes):
                add(term + at)
        with f.loop(whole, terms, lanes) as term:
            add(term, lanes_below(terms - term, lanes))
        for at, of_column in enumerate(zip(*totals)):
            found = _totals([total.get() for total in of_column])
            for row in range(ROWS):
                (Memory(sums, FLOAT) + (gap * row + at * blocks.DOWN)).store(found.shuffle([row]))


def define(module: Module) -> None:
    """`dots(call)`, for buffers with the tall factor and then the flat one."""
    most = most_columns(module.lanes)
    for count in range(1, most + 1):
        _define_dot(module, count)
    with module.function("dots_task", POINTER, INT) as f:
        call = Call.at(f.arguments[0])
        plan = call.head(Dots)
        part, sums = blocks.part_of(f.arguments[1], plan.grid), blocks.block(f)
        rows = blocks.offsets(f, part.row, part.rows, plan.tall.lines, ROWS)
        columns = blocks.offsets(f, part.column, part.columns, plan.flat.lines, 0)
        tall = blocks.start_of(f, call.buffer(0, FLOAT), plan.tall, part)
        flat = blocks.start_of(f, call.buffer(1, FLOAT), plan.flat, part)
        gap = (part.rows + (ROWS - 1)) // ROWS
        with f.loop(0, gap) as row, f.loop(0, part.columns, most) as column:
            hints = (part.columns > _FEW_COLUMNS) & (part.columns - column <= most)
            ahead = hints.choose(rows[row + 1] - rows[row], 0)
            place = sums + (column * blocks.DOWN + row)
            for count in range(1, most + 1):
                with f.when((part.columns - column).at_most(most).equals(count)):
                    factors = tall, rows + row, gap, flat, columns + column
                    f.call(f"dot{count}", place, *factors, plan.terms, ahead)
        blocks.deliver(f, call, plan.result, part, sums, is_turned=True)

    # A recurrent layer's next step then starts with the weights that are still in the cache.
    threads.define_head(module, "dots", Dots, alternates=True, dots_task="grid.tasks")
