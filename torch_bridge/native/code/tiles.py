"""The head for most products: tiles of sums in registers, each of `ROWS` rows by some vectors.

A tile broadcasts the tall factor's elements, so that one may have any strides, and be the windows
of a convolution. The flat factor has to give vectors. If it does not, it is packed first.
"""

from typing import NamedTuple

from torch_bridge.native.code import blocks, packing
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call, Table, locate
from torch_bridge.native.code.values import (
    FLOAT,
    INT,
    POINTER,
    Memory,
    Value,
    lanes_below,
    vector_of,
)

ROWS = 6
MOST_DEPTH = 1024  # Of the pieces that a tile sums at once.
_COPY = MOST_DEPTH + 16  # The stride of gathered rows.
_UNROLLED = 8


def panel_width(lanes: int) -> int:
    """The columns of a whole tile. AVX2 has 16 registers, and AVX-512 has 32."""
    return lanes * (2 if lanes == 8 else 4)


class Tiles(NamedTuple):
    """The plan. Offsets and strides are in elements."""

    threads: int
    tasks: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    by_columns: bool
    result_turned: bool  # Whether the tail's rows are the product's columns.
    result_batches: Axes  # These two give the number of a row of the tail.
    result_rows: Axes
    tall_offset: int
    tall_batches: Axes
    tall_rows: Axes
    tall_step: int  # From one term of a sum to the next, within a piece.
    gathers: bool  # Whether a tile's rows are first copied side by side.
    flat_buffer: int  # The flat factor itself, or the scratch with its panels.
    flat_offset: int
    flat_batches: Axes
    flat_panel: int  # From one panel of columns to the next.
    flat_step: int
    pieces: Table  # The terms, in runs: an offset in each factor, and a length.
    pieces_at_once: int
    pack_tasks: int
    pack: Table  # An encoded `packing.Packing`.


def _define_tile(module: Module, vectors: int) -> None:
    types = POINTER, POINTER, POINTER, INT, POINTER, INT, POINTER, INT, INT, INT
    with module.function(f"tile{vectors}", *types) as f:
        sums, tall, rows, tall_step, flat, flat_step, pieces, count, ahead, adds = f.arguments
        lanes, vector, width = f.lanes, vector_of(FLOAT, f.lanes), panel_width(f.lanes)
        totals = [[f.variable(0, vector) for _ in range(vectors)] for _ in range(ROWS)]
        starts = [Memory(tall, FLOAT) + Memory(rows, INT)[at] for at in range(ROWS)]

        def add(offset: Value, line: Memory, more: int = 0) -> None:
            factors = [(line + at * lanes).load(lanes) for at in range(vectors)]
            for start, of_row in zip(starts, totals):
                scalar = (start + offset)[more].splat(lanes)
                for factor, total in zip(factors, of_row):
                    total.set(scalar.intrinsic("fma", factor, total.get()))

        is_plain = tall_step.equals(1) & flat_step.equals(width)
        with f.loop(0, count) as index:
            piece = Memory(pieces, INT) + index * 3
            offset, terms, length = piece[0], Memory(flat, FLOAT) + piece[1], piece[2]
            whole = is_plain.choose(length // _UNROLLED * _UNROLLED, 0)
            with f.loop(0, whole, _UNROLLED) as term:
                with f.when(ahead.differs(0)):  # The next tile's rows.
                    for start in starts:
                        (start + (offset + term + ahead)).prefetch()
                for more in range(_UNROLLED):
                    add(offset + term, terms + term * width + more * width, more)
            with f.loop(whole, length) as term:
                add(offset + term * tall_step, terms + term * flat_step)
        places = [
            (Memory(sums, FLOAT) + (row * blocks.ACROSS + at * lanes), total)
            for row, of_row in enumerate(totals)
            for at, total in enumerate(of_row)
        ]
        with f.when(adds.differs(0)):
            for place, total in places:
                total.set(total.get() + place.load(lanes))
        for place, total in places:
            place.store(total.get())


def _define_gather(module: Module) -> None:
    """Terms that lie far apart would evict each other before the next panel could use them."""
    with module.function("gather", POINTER, POINTER, POINTER, INT, POINTER, INT, POINTER) as f:
        result, tall, rows, step, pieces, count, whole = f.arguments
        starts = [Memory(tall, FLOAT) + Memory(rows, INT)[at] for at in range(ROWS)]
        done, table, side = f.variable(0), Memory(pieces, INT), blocks.SIDE
        is_line = packing.are_neighbours([Memory(rows, INT)[at] for at in range(ROWS)])
        mask = lanes_below(f.number(ROWS), side)
        with f.loop(0, count) as index:
            piece, line = table + index * 3, Memory(result, FLOAT) + done.get()
            first, length = piece[0], piece[2]
            squares = is_line.choose(length // side * side, 0)
            with f.loop(0, squares, side) as term:
                terms = [starts[0] + (first + (term + at) * step) for at in range(side)]
                square = blocks.transposed([start.load(side, mask) for start in terms])
                for at, vector in enumerate(square[:ROWS]):
                    (line + (term + at * _COPY)).store(vector)
            with f.loop(squares, length) as term:
                for at, value in enumerate([start[first + term * step] for start in starts]):
                    line[term + at * _COPY] = value
            done.set(done.get() + length)
        one = Memory(whole, INT)
        one[0], one[1], one[2] = 0, table[1], done.get()


def _across(
    f: Function, plan: Tiles, columns: Value, sums: Memory, flat: Memory, *rest: object
) -> None:
    """The tiles of some rows. `rest` has a tile's arguments on the tall factor, then the others."""
    width = panel_width(f.lanes)
    with f.loop(0, columns, width) as column:
        vectors = ((columns - column).at_most(width) + (f.lanes - 1)) // f.lanes
        panel = flat + column // width * plan.flat_panel
        *on_tall, pieces, count, ahead, adds = rest
        ahead = (column + width >= columns).choose(f.number(ahead), 0)
        for size in range(1, width // f.lanes + 1):
            with f.when(vectors.equals(size)):
                on_flat = panel, plan.flat_step
                f.call(f"tile{size}", sums + column, *on_tall, *on_flat, pieces, count, ahead, adds)


def define(module: Module) -> None:
    """`tiles(call)`, for buffers with the tall factor and then the flat one."""
    width = panel_width(module.lanes)
    for vectors in range(1, width // module.lanes + 1):
        _define_tile(module, vectors)
    _define_gather(module)
    packing.define(module, width, Tiles)
    with module.function("tiles_task", POINTER, INT) as f:
        call = Call.at(f.arguments[0])
        plan = call.head(Tiles)
        part, sums = blocks.part_of(f.arguments[1], plan), blocks.block(f)
        rows = blocks.offsets(f, part.row, part.rows, plan.tall_rows, 2 * ROWS)
        tall = call.buffer(0, FLOAT) + (plan.tall_offset + locate(f, part.batch, plan.tall_batches))
        flat = call.buffer(plan.flat_buffer, FLOAT) + locate(f, part.batch, plan.flat_batches)
        flat += plan.flat_offset + part.column // width * plan.flat_panel
        copy, in_copy, whole = (
            f.stack(FLOAT, ROWS * _COPY),
            f.stack(INT, ROWS),
            f.stack(INT, 3),
        )
        for at in range(ROWS):
            in_copy[at] = at * _COPY
        with f.loop(0, plan.pieces[0], plan.pieces_at_once) as first:
            pieces = plan.pieces + (1 + first * 3)
            count = (plan.pieces[0] - first).at_most(plan.pieces_at_once)
            with f.loop(0, part.rows, ROWS) as row:
                line, source = sums + row * blocks.ACROSS, (tall, rows + row, plan.tall_step)
                with f.when(plan.gathers.equals(0)):
                    ahead = rows[row + ROWS - 1] * 2 - rows[row + ROWS - 2] - rows[row]
                    _across(f, plan, part.columns, line, flat, *source, pieces, count, ahead, first)
                with f.when(plan.gathers.differs(0)):
                    f.call("gather", copy, *source, pieces, count, whole)
                    _across(f, plan, part.columns, line, flat, copy, in_copy, 1, whole, 1, 0, first)
        blocks.deliver(f, call, plan, part, sums, is_turned=False)

    with module.function("tiles", POINTER) as f:
        plan = Call.at(f.arguments[0]).head(Tiles)
        for name, tasks in (("pack_task", plan.pack_tasks), ("tiles_task", plan.tasks)):
            f.call("share", f.address_of(name), f.arguments[0], tasks, plan.threads)
