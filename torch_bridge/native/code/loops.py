"""Runs the kernels of a scan's body for all its steps, with no copy between them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_bridge.native.code import plans
from torch_bridge.native.code.functions import Module
from torch_bridge.native.code.plans import Call
from torch_bridge.native.code.values import BYTE, POINTER


class Place(NamedTuple):
    """Where a kernel's buffer is in a step: at `start + step % period * stride` bytes."""

    buffer: int
    start: int = 0
    stride: int = 0
    period: int = 1
    initial: int = -1  # For a carry, its buffer in the first step. Then it is a step behind.


def define(module: Module, name: str, kernels: Sequence[tuple[str, str]]) -> None:
    """`name(call)`, for the head and the `finish` of each kernel.

    The plan has the steps, and then for each kernel its two plans and its `Place`s.
    """
    with module.function(name, POINTER) as f:
        outer, inner = Call.at(f.arguments[0]), Call(f.stack(POINTER, plans.CALL_SIZE))
        count = 1 + 3 * len(kernels)
        steps, *tables = plans.read(outer.plan, count, range(1, count))
        with f.loop(0, steps) as step:
            for number, (head, finish) in enumerate(kernels):
                *own, places = tables[3 * number : 3 * number + 3]
                of_head, of_tail = ((table + 1).address for table in own)
                inner.fill(outer.frame, of_head, of_tail, f.address_of(finish))
                with f.loop(0, places[0]) as at:
                    row = places + (1 + at * len(Place._fields))
                    buffer, start, stride, period, initial = plans.read(row, len(Place._fields), ())
                    turn = (initial < 0).choose(step, step - 1)
                    found = outer.buffer(buffer, BYTE) + (start + turn % period * stride)
                    inner.buffers[at] = found.address
                    with f.when(turn < 0):
                        inner.buffers[at] = outer.buffers[initial]
                f.call(head, inner.memory)
