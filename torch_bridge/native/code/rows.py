"""The head that computes nothing: it deals whole rows out to the tail, as for a norm."""

from typing import NamedTuple

from torch_bridge.native.code import threads
from torch_bridge.native.code.functions import Module
from torch_bridge.native.code.plans import Call
from torch_bridge.native.code.values import INT, POINTER

MOST_ROWS = 256


class Rows(NamedTuple):
    """The plan. No block reaches over the end of a stretch, so that it can be summed."""

    threads: int
    tasks: int
    stretch: int
    columns: int
    block_rows: int


def define(module: Module) -> None:
    """`rows(call)`."""
    with module.function("rows_task", POINTER, INT) as f:
        call, task = Call.at(f.arguments[0]), f.arguments[1]
        plan, numbers = call.head(Rows), f.stack(INT, MOST_ROWS)
        each = (plan.stretch + plan.block_rows - 1) // plan.block_rows
        first = task % each * plan.block_rows
        count = (plan.stretch - first).at_most(plan.block_rows)
        with f.loop(0, count) as at:
            numbers[at] = task // each * plan.stretch + first + at
        f.call(call.finish, call.memory, numbers, count, 0, plan.columns, numbers, 0, task)

    threads.define_head(module, "rows", Rows, rows_task="tasks")
