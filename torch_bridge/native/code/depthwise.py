"""The head for a depthwise convolution of [batch, height, width, channels]."""

from typing import NamedTuple

from torch_bridge.native.code import blocks
from torch_bridge.native.code.functions import Module
from torch_bridge.native.code.plans import Call, Table
from torch_bridge.native.code.values import FLOAT, INT, POINTER, lanes_below, vector_of

MOST_TAPS = 1024
_VECTORS = 4  # Sums that run side by side.


class Depthwise(NamedTuple):
    """The plan. Rows are the result's places, and columns its channels."""

    threads: int
    tasks: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    height: int
    width: int
    result_height: int
    result_width: int
    down: int  # The strides.
    across: int
    taps: Table  # Each one's row and column for the first place, which may lie in the padding.


def define(module: Module) -> None:
    """`depthwise(call)`, for buffers with the input and then a kernel [taps, channels]."""
    with module.function("depthwise_task", POINTER, INT) as f:
        call, lanes = Call.at(f.arguments[0]), f.lanes
        plan = call.head(Depthwise)
        part, sums = blocks.part_of(f.arguments[1], plan), blocks.block(f)
        source, kernel = (call.buffer(at, FLOAT) + part.column for at in range(2))
        numbers = f.stack(INT, blocks.MOST_ROWS)
        inside = f.stack(INT, 2 * MOST_TAPS)  # For each tap that meets the input, both offsets.
        with f.loop(0, part.rows) as index:
            numbers[index] = place = part.row + index
            line = place // plan.result_width
            image = line // plan.result_height
            top = (line - image * plan.result_height) * plan.down
            left, count = (place - line * plan.result_width) * plan.across, f.variable(0)
            with f.loop(0, plan.taps[0]) as tap:
                y, x = top + plan.taps[1 + tap * 2], left + plan.taps[2 + tap * 2]
                inside[count.get()] = ((image * plan.height + y) * plan.width + x) * plan.columns
                inside[count.get() + 1] = tap * plan.columns
                meets = y.is_index_of(plan.height) & x.is_index_of(plan.width)
                count.set(meets.choose(count.get() + 2, count.get()))
            with f.loop(0, part.columns, _VECTORS * lanes) as column:
                starts = [column + at * lanes for at in range(_VECTORS)]
                masks = [lanes_below(part.columns - start, lanes) for start in starts]
                totals = [f.variable(0, vector_of(FLOAT, lanes)) for _ in starts]
                with f.loop(0, count.get(), 2) as at:
                    values, factors = source + inside[at], kernel + inside[at + 1]
                    for start, mask, total in zip(starts, masks, totals):
                        pair = [(side + start).load(lanes, mask) for side in (values, factors)]
                        total.set(pair[0].intrinsic("fma", pair[1], total.get()))
                for start, total in zip(starts, totals):
                    (sums + (index * blocks.ACROSS + start)).store(total.get())
        found = part.column, part.columns, sums, blocks.ACROSS
        f.call(call.finish, call.memory, numbers, part.rows, *found, 0)

    with module.function("depthwise", POINTER) as f:
        plan = Call.at(f.arguments[0]).head(Depthwise)
        f.call("share", f.address_of("depthwise_task"), f.arguments[0], plan.tasks, plan.threads)
