"""The head for a depthwise convolution of [batch, height, width, channels]."""

from typing import Any, NamedTuple

from torch_bridge.native.code import blocks, threads
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Call, Table
from torch_bridge.native.code.values import (
    FLOAT,
    INT,
    POINTER,
    Memory,
    Value,
    lanes_below,
    vector_of,
)

MOST_TAPS = 1024
PLACES, VECTORS = 4, 2  # Sums that run side by side.
_NOWHERE = -(2**62)


class Depthwise(NamedTuple):
    """The plan. Rows are the result's places, and columns its channels."""

    threads: int
    grid: blocks.Grid
    height: int
    width: int
    result_height: int
    result_width: int
    down: int  # The strides.
    across: int
    taps: Table  # Each one's distance from a place's corner: in rows, in columns, and in bytes.


def _corners(f: Function, plan: Any, part: blocks.Part, source: Memory) -> list[Memory]:
    """For each place: the row and the column that its stride leads to, and their address."""
    found = [f.stack(INT, blocks.MOST_ROWS + PLACES) for _ in range(3)]
    line = part.row // plan.result_width
    x, y = f.variable(part.row % plan.result_width), f.variable(line % plan.result_height)
    image = f.variable(line // plan.result_height)
    with f.loop(0, part.rows + PLACES) as at:
        top, left = y.get() * plan.down, x.get() * plan.across
        place = (image.get() * plan.height + top) * plan.width + left
        start = source + place * plan.grid.columns
        found[0][at] = (at < part.rows).choose(top, _NOWHERE)
        found[1][at], found[2][at] = left, start.address.to("ptrtoint", INT)
        x.set(x.get() + 1)
        for inner, size, outer in ((x, plan.result_width, y), (y, plan.result_height, image)):
            with f.when(inner.get().equals(size)):
                inner.set(0)
                outer.set(outer.get() + 1)
    return found


def _sum(f: Function, plan: Any, inputs: Memory, kernel: Memory, sums: Memory, *where: Any) -> None:
    """Some channels of `PLACES` places. `where` has the first channel, and masks."""
    column, *masks = where
    totals = [[f.variable(0, vector_of(FLOAT, f.lanes)) for _ in masks] for _ in range(PLACES)]

    def vectors(memory: Memory) -> list[Value]:
        return [(memory + column + at * f.lanes).load(f.lanes, x) for at, x in enumerate(masks)]

    with f.loop(0, plan.taps[0]) as tap:
        factors = vectors(kernel + tap * plan.grid.columns)
        for place, of_place in enumerate(totals):
            values = vectors(Memory((inputs + tap * PLACES).of(POINTER)[place], FLOAT))
            for value, factor, total in zip(values, factors, of_place):
                total.set(value.intrinsic("fma", factor, total.get()))
    for place, of_place in enumerate(totals):
        for at, total in enumerate(of_place):
            (sums + column + (place * blocks.ACROSS + at * f.lanes)).store(total.get())


def define(module: Module) -> None:
    """`depthwise(call)`, for buffers with the input and then a kernel [taps, channels]."""
    module.lines.append(f"@padding = constant [{blocks.ACROSS} x float] zeroinitializer, align 64")
    with module.function("depthwise_task", POINTER, INT) as f:
        call, width = Call.at(f.arguments[0]), VECTORS * f.lanes
        plan = call.head(Depthwise)
        part, sums = blocks.part_of(f.arguments[1], plan.grid), blocks.block(f)
        source, kernel = (call.buffer(at, FLOAT) + part.column for at in range(2))
        corners, inputs = _corners(f, plan, part, source), f.stack(INT, PLACES * MOST_TAPS)
        zeros = Value(f.emit, POINTER, "@padding").to("ptrtoint", INT).splat(PLACES)
        height, length = plan.height.splat(PLACES), plan.width.splat(PLACES)
        with f.loop(0, part.rows, PLACES) as first:
            tops, lefts, starts = ((memory + first).load(PLACES) for memory in corners)
            with f.loop(0, plan.taps[0]) as tap:
                y, x, distance = (plan.taps[tap * 3 + at].splat(PLACES) for at in (1, 2, 3))
                meets = (tops + y).is_index_of(height) & (lefts + x).is_index_of(length)
                (inputs + tap * PLACES).store(meets.choose(starts + distance, zeros))
            whole, line = part.columns // width * width, sums + first * blocks.ACROSS
            with f.loop(0, whole, width) as column:
                _sum(f, plan, inputs, kernel, line, column, *[None] * VECTORS)
            with f.loop(whole, part.columns, f.lanes) as column:
                mask = lanes_below(part.columns - column, f.lanes)
                _sum(f, plan, inputs, kernel, line, column, mask)
        numbers = f.stack(INT, blocks.MOST_ROWS)
        with f.loop(0, part.rows) as at:
            numbers[at] = part.row + at
        found = part.column, part.columns, sums, blocks.ACROSS
        f.call(call.finish, call.memory, numbers, part.rows, *found, 0)

    threads.define_head(module, "depthwise", Depthwise, depthwise_task="grid.tasks")
