"""A kernel's call as a primitive, and the head that starts it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from torch_bridge.mends.flow import KERNEL
from torch_bridge.native import machine
from torch_bridge.native.code import blocks, plans
from torch_bridge.native.code.tail import Expression

_TASKS_A_THREAD = 32  # With fewer, threads wait for the last one.
_LEAST_TASK, _LEAST_SHARED = 16_000, 10_000  # Cycles.


class Head(NamedTuple):
    """What computes a kernel's blocks. The tail sees them as rows of so many columns."""

    name: str
    plan: Any
    operands: tuple[Any, ...]
    columns: int
    scratch: int = 0  # Floats. The plan's `flat_buffer` is then set to their buffer.
    cycles: float = 0  # An estimate for one core, by which to choose among plans.


def sharing(cycles: float) -> tuple[int, int]:
    """The threads for so much work, and the number of tasks to aim for."""
    threads = machine.cores() if cycles >= _LEAST_SHARED else 1
    tasks = min(threads * _TASKS_A_THREAD, 2 * math.ceil(cycles / _LEAST_TASK / 2))
    return threads, tasks if threads > 1 else 1


def count(size: int, each: int) -> int:
    """The parts of `each` that cover a size."""
    return -(-size // each)


def evenly(size: int, most: int, unit: int) -> int:
    """The length, in whole units, of the fewest equal parts of at most `most` that cover a size."""
    return count(count(size, count(size, max(most // unit, 1) * unit)), unit) * unit


def grid(sizes: Sequence[int], down: int, across: int, by_columns: bool = False) -> blocks.Grid:
    """The tasks that cover [batches, rows, columns] with blocks of this height and width."""
    batches, rows, columns = sizes
    tasks = batches * count(rows, down) * count(columns, across)
    return blocks.Grid(tasks, rows, columns, down, across, by_columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The parameter of the primitive."""

    head: Head
    expression: Expression
    tail_plan: np.ndarray
    shapes: Sequence[tuple[int, ...]]
    in_place: dict[int, int]  # By operand, the result that overwrites it.

    @property
    def picks(self) -> bool:
        """Whether a result's elements may be those of an operand, as in a maximum."""
        return any(
            what in ("reduce_max", "max", "min", "select_n") for what, _ in self.expression.steps
        )

    @property
    def buffers(self) -> list[tuple[int, ...]]:
        """The shapes of the results, and of the head's scratch if it has one."""
        return [*self.shapes, *[(self.head.scratch,)] * bool(self.head.scratch)]

    def head_plan(self, operands: int) -> np.ndarray:
        """That for a call with so many operands."""
        plan = self.head.plan
        if self.head.scratch:
            plan = plan._replace(flat_buffer=operands + len(self.shapes))
        return plans.encoded(plan)

    def __call__(self, *arrays: Any) -> Any:
        """The custom call."""
        results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.buffers]
        operands = [
            x.reshape(self.shapes[self.in_place[at]]) if at in self.in_place else x
            for at, x in enumerate(arrays)
        ]
        name = machine.target(self.head.name, self.expression)
        call = jax.ffi.ffi_call(name, results, input_output_aliases=self.in_place)
        found = call(*operands, head=self.head_plan(len(arrays)), tail=self.tail_plan)
        return found[: len(self.shapes)]


kernel_p = core.Primitive(KERNEL)
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(
    lambda *_, kernel: [jax.core.ShapedArray(shape, np.float32) for shape in kernel.shapes]
)
mlir.register_lowering(kernel_p, mlir.lower_fun(lambda *arrays, kernel: kernel(*arrays)), "cpu")
