"""The blocks that a product's tasks compute on the stack, and their way to the tail.

A product has a tall factor, which is read where it lies, and a flat one. A task takes some rows of
the first and some columns of the second, in one batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call, locate
from torch_bridge.native.code.values import FLOAT, INT, POINTER, Memory, Value

MOST_ROWS, MOST_COLUMNS = 96, 128
MOST_OFFSETS = 256
SIDE = 8  # Of the squares that are transposed in registers.
# The strides of a block and of its transpose. At a power of two, rows would evict each other.
ACROSS, DOWN = MOST_COLUMNS + 16, MOST_ROWS + 16


def panel_width(lanes: int) -> int:
    """The columns of a whole tile. AVX2 has 16 registers, and AVX-512 has 32."""
    return lanes * (2 if lanes == 8 else 4)


class Grid(NamedTuple):
    """How [batches, rows, columns] is cut into tasks."""

    tasks: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    by_columns: bool  # Whether neighbouring tasks have the same columns, and not the same rows.


class Operand(NamedTuple):
    """Where a factor's lines start: its rows if it is the tall one, and else its columns."""

    offset: int
    batches: Axes
    lines: Axes


class Delivery(NamedTuple):
    """How the tail sees a product."""

    is_turned: bool  # Whether its rows are the product's columns.
    batches: Axes  # These two give the number of one of its rows.
    rows: Axes


class Part(NamedTuple):
    """The share of one task."""

    batch: Value
    row: Value
    rows: Value
    column: Value
    columns: Value


def part_of(task: Value, grid: Any) -> Part:
    """That of a task in a `Grid`."""
    across = (grid.columns + grid.block_columns - 1) // grid.block_columns
    down = (grid.rows + grid.block_rows - 1) // grid.block_rows
    batch, by_columns = task // (across * down), grid.by_columns.differs(0)
    inner = by_columns.choose(down, across)
    slow, fast = (task - batch * across * down) // inner, (task - batch * across * down) % inner
    row = by_columns.choose(fast, slow) * grid.block_rows
    column = by_columns.choose(slow, fast) * grid.block_columns
    rows = (grid.rows - row).at_most(grid.block_rows)
    columns = (grid.columns - column).at_most(grid.block_columns)
    return Part(batch, row, rows, column, columns)


def start_of(f: Function, buffer: Memory, factor: Any, part: Part) -> Memory:
    """The task's batch of an `Operand`."""
    return buffer + (factor.offset + locate(f, part.batch, factor.batches))


def offsets(f: Function, first: Value, count: Value, axes: Memory, spare: int) -> Memory:
    """Where some rows or columns start. The last is repeated, so that any tile can be whole."""
    found = f.stack(INT, MOST_OFFSETS + spare)
    f.call("walk", found, first, count, axes, 0)
    with f.loop(0, spare) as at:
        found[count + at] = found[count - 1]
    return found


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """A square of `SIDE` vectors, turned."""
    rows = list(vectors)
    for gap, order in (
        (1, [0, 8, 1, 9, 4, 12, 5, 13]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11]),
    ):
        upper = [lane + (4 if gap == 4 else 2) for lane in order]
        for at in (at for at in range(SIDE) if not at & gap):
            one, other = rows[at], rows[at + gap]
            rows[at], rows[at + gap] = one.shuffle(order, other), one.shuffle(upper, other)
    return [rows[at] for at in (0, 2, 1, 3, 4, 6, 5, 7)]


def define(module: Module) -> None:
    """The functions that all heads share."""
    # walk(result, first, count, axes, start): `start + locate(...)` for a range of numbers.
    with module.function("walk", POINTER, INT, INT, POINTER, INT) as f:
        result, first, count, table, start = f.arguments
        axes, done = Memory(table, INT), f.variable(0)
        size, stride = axes[axes[0] * 2 - 1], axes[axes[0] * 2]
        with f.as_long_as(lambda: done.get() < count):
            number, line = first + done.get(), Memory(result, INT) + done.get()
            offset = start + locate(f, number, axes)
            length = (size - number % size).at_most(count - done.get())
            with f.loop(0, length) as at:
                line[at] = offset + at * stride
            done.set(done.get() + length)

    # turn(block, its stride, rows, columns, result, its stride), in whole squares.
    with module.function("turn", POINTER, INT, INT, INT, POINTER, INT) as f:
        source, stride, rows, columns, result, its_stride = f.arguments
        with f.loop(0, rows, SIDE) as row, f.loop(0, columns, SIDE) as column:
            start = Memory(source, FLOAT) + (row * stride + column)
            square = transposed([(start + stride * at).load(SIDE) for at in range(SIDE)])
            end = Memory(result, FLOAT) + (column * its_stride + row)
            for number, vector in enumerate(square):
                (end + its_stride * number).store(vector)


def block(f: Function) -> Memory:
    """Room for a block, or for its transpose."""
    return f.stack(FLOAT, ACROSS * DOWN)


def deliver(f: Function, call: Call, to: Any, part: Part, sums: Memory, is_turned: bool) -> None:
    """Finish a block, which is [rows, columns], or [columns, rows] if it `is_turned`."""
    rows, columns = (part.row, part.rows), (part.column, part.columns)
    start, numbers = locate(f, part.batch, to.batches), f.stack(INT, MOST_COLUMNS)
    spare = block(f)
    for wants_turned in (False, True):
        (first, count), (column, width) = (columns, rows) if wants_turned else (rows, columns)
        with f.when(to.is_turned.equals(wants_turned)):
            f.call("walk", numbers, first, count, to.rows, start)
            memory, stride = sums, DOWN if wants_turned else ACROSS
            if wants_turned != is_turned:
                f.call("turn", sums, ACROSS + DOWN - stride, width, count, spare, stride)
                memory = spare
            f.call(call.finish, call.memory, numbers, count, column, width, memory, stride, 0)
