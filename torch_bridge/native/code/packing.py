"""Copies a product's flat factor to panels: [batches, panels, terms, the columns of a tile]."""

from typing import Any, NamedTuple

from torch_bridge.native.code import blocks
from torch_bridge.native.code.blocks import SIDE
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call, Table, decoded, locate
from torch_bridge.native.code.values import FLOAT, INT, POINTER, Memory, Value, gathered


class Packing(NamedTuple):
    """The plan. Here a task's rows are runs of terms."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    offset: int
    batches: Axes
    column_axes: Axes
    step: int
    runs: Table  # Each has its offset in the factor, the number of its first term, and a length.


def _copy_run(f: Function, source: Memory, starts: list[Value], run: Any, target: Memory) -> None:
    """`SIDE` columns of one run. `run` has its length, its step and the target's stride."""
    length, step, width = run
    are_neighbours = f.number(1, "i1")
    for at, start in enumerate(starts):
        are_neighbours &= (start - starts[0]).equals(at)
    done = f.variable(0)
    with f.when(are_neighbours):
        with f.loop(0, length) as term:
            (target + term * width).store((source + (starts[0] + term * step)).load(SIDE))
        done.set(length)
    with f.when(step.equals(1)), f.loop(done.get(), length - (SIDE - 1), SIDE) as term:
        square = blocks.transposed([(source + (start + term)).load(SIDE) for start in starts])
        for at, vector in enumerate(square):
            (target + (term + at) * width).store(vector)
        done.set(term + SIDE)
    with f.loop(done.get(), length) as term:
        (target + term * width).store(gathered([source[start + term * step] for start in starts]))


def define(module: Module, width: int, head: Any) -> None:
    """`pack_task(call, task)`. A vector's lanes past the last column repeat that one."""
    with module.function("pack_task", POINTER, INT) as f:
        call = Call.at(f.arguments[0])
        outer = call.head(head)
        plan = decoded(outer.pack + 1, Packing)
        part = blocks.part_of(f.arguments[1], plan)
        columns = blocks.offsets(f, part.column, part.columns, plan.column_axes, f.lanes)
        source = call.buffer(1, FLOAT) + (plan.offset + locate(f, part.batch, plan.batches))
        panels = (plan.columns + (width - 1)) // width
        target = call.buffer(outer.flat_buffer, FLOAT)
        target += (part.batch * panels + part.column // width) * outer.flat_panel
        filled = (part.columns + (f.lanes - 1)) // f.lanes * f.lanes
        with f.loop(part.row, part.row + part.rows) as index, f.loop(0, filled, SIDE) as column:
            run = plan.runs + (1 + index * 3)
            place = target + (column // width * outer.flat_panel + run[1] * width + column % width)
            starts = [columns[column + at] for at in range(SIDE)]
            _copy_run(f, source + run[0], starts, (run[2], plan.step, width), place)
