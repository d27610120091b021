"""The head for a product with few columns, as in decoding: vectors run along the sums.

Both factors have their terms side by side, and neither is copied. The rows that are summed at once
are spread evenly over a block, so each reads on through memory where the one before it stopped. The
processor fetches such long streams half as fast again as short ones, and best without hints.
"""

import functools
import itertools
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

COLUMNS = 4  # At once. With more than that, memory is idle for long enough that hints pay.


def rows_at_once(lanes: int) -> int:
    """Those that the registers take."""
    return 3 if lanes == 8 else 4


class Dots(NamedTuple):
    """The plan. Offsets and strides are in elements."""

    threads: int
    grid: blocks.Grid
    result: blocks.Delivery
    tall: blocks.Operand
    flat: blocks.Operand
    terms: int


def _totals(vectors: Sequence[Value]) -> Value:
    """A vector with the sum of each of up to four."""
    vectors = [*vectors, *[vectors[0]] * (4 - len(vectors))]

    def paired(one: Value, other: Value) -> Value:
        picks = 0, 2, one.lanes, one.lanes + 2
        order = [base + pick for base in range(0, one.lanes, 4) for pick in picks]
        return one.shuffle(order, other) + one.shuffle([lane + 1 for lane in order], other)

    result = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := result.lanes // 2) >= 4:
        result = result.shuffle(range(half)) + result.shuffle(range(half, 2 * half))
    return result


def _define_dot(module: Module, count: int) -> None:
    types = POINTER, POINTER, POINTER, INT, POINTER, POINTER, INT, INT
    with module.function(f"dot{count}", *types) as f:
        sums, tall, rows, gap, flat, columns, terms, ahead = f.arguments
        lanes, height = f.lanes, rows_at_once(f.lanes)
        of_rows = [Memory(tall, FLOAT) + Memory(rows, INT)[gap * at] for at in range(height)]
        of_columns = [Memory(flat, FLOAT) + Memory(columns, INT)[at] for at in range(count)]
        pairs = list(itertools.product(range(count), range(height)))
        totals = [f.variable(0, vector_of(FLOAT, lanes)) for _ in pairs]

        def add(term: Value, mask: Any = None) -> None:
            load = functools.cache(lambda start: (start + term).load(lanes, mask))
            for (column, row), total in zip(pairs, totals):
                total.set(
                    load(of_rows[row]).intrinsic("fma", load(of_columns[column]), total.get())
                )

        whole = terms // 16 * 16
        with f.loop(0, whole, 16) as term:
            with f.when(ahead.differs(0)):
                for start in of_rows:
                    (start + (term + ahead)).prefetch()
            for at in range(0, 16, lanes):
                add(term + at)
        with f.loop(whole, terms, lanes) as term:
            add(term, lanes_below(terms - term, lanes))
        for first in range(0, len(pairs), 4):
            found = _totals([total.get() for total in totals[first : first + 4]])
            for lane, (column, row) in enumerate(pairs[first : first + 4]):
                place = Memory(sums, FLOAT) + (gap * row + column * blocks.DOWN)
                place.store(found.shuffle([lane]))


def define(module: Module) -> None:
    """`dots(call)`, for buffers with the tall factor and then the flat one."""
    height = rows_at_once(module.lanes)
    for count in range(1, COLUMNS + 1):
        _define_dot(module, count)
    with module.function("dots_task", POINTER, INT) as f:
        call = Call.at(f.arguments[0])
        plan = call.head(Dots)
        part, sums = blocks.part_of(f.arguments[1], plan.grid), blocks.block(f)
        rows = blocks.offsets(f, part.row, part.rows, plan.tall.lines, height)
        columns = blocks.offsets(f, part.column, part.columns, plan.flat.lines, 0)
        tall = blocks.start_of(f, call.buffer(0, FLOAT), plan.tall, part)
        flat = blocks.start_of(f, call.buffer(1, FLOAT), plan.flat, part)
        gap = (part.rows + (height - 1)) // height
        with f.loop(0, gap) as row, f.loop(0, part.columns, COLUMNS) as column:
            hints = (part.columns > COLUMNS) & (part.columns - column <= COLUMNS)
            ahead = hints.choose(rows[row + 1] - rows[row], 0)
            place = sums + (column * blocks.DOWN + row)
            for count in range(1, COLUMNS + 1):
                with f.when((part.columns - column).at_most(COLUMNS).equals(count)):
                    factors = tall, rows + row, gap, flat, columns + column
                    f.call(f"dot{count}", place, *factors, plan.terms, ahead)
        blocks.deliver(f, call, plan.result, part, sums, is_turned=True)

    # A recurrent layer's next step then starts with the weights that are still in the cache.
    threads.define_head(module, "dots", Dots, alternates=True, dots_task="grid.tasks")
