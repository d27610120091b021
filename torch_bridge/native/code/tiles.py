"""The head for most products: tiles of sums in registers, each of `ROWS` rows by some vectors.

A tile broadcasts the tall factor's elements, so that one may have any strides, and be the windows
of a convolution. The flat factor has to give vectors. If it does not, it is packed first.
"""

from typing import Any, NamedTuple

from torch_bridge.native.code import blocks, packing, threads
from torch_bridge.native.code.blocks import panel_width
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call, Table, locate
from torch_bridge.native.code.values import (
    FLOAT,
    INT,
    POINTER,
    Memory,
    Value,
    vector_of,
)

ROWS = 6
MOST_DEPTH = 1024  # Of the pieces that a tile sums at once.
MOST_GATHERED = 256  # The same, if the tall factor is copied.
_COPY = MOST_GATHERED + 16  # The stride of gathered rows.
_UNROLLED = 8


class Tiles(NamedTuple):
    """The plan. Offsets and strides are in elements."""

    threads: int
    grid: blocks.Grid
    result: blocks.Delivery
    tall: blocks.Operand
    tall_step: int  # From one term of a sum to the next, within a piece.
    gathers: bool  # Whether a task first copies its rows, with their terms side by side.
    flat_buffer: int  # The flat factor itself, or the scratch with its panels.
    flat_offset: int
    flat_batches: Axes
    flat_panel: int  # From one panel of columns to the next.
    flat_step: int
    pieces: Table  # The terms, in runs: an offset in each factor, and a length.
    pieces_at_once: int
    pack: packing.Packing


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


class _Tall(NamedTuple):
    """Where a block's tiles find the tall factor."""

    start: Memory
    rows: Memory
    step: Value
    pieces: Memory
    count_of_pieces: Value


def _gathered(f: Function, tall: _Tall, count: Value) -> _Tall:
    """A copy of so many rows. Terms that lie far apart would evict each other from the caches."""
    side, terms = blocks.SIDE, f.variable(0)
    offsets, places = f.stack(INT, MOST_GATHERED + 2 * side), f.stack(INT, blocks.MOST_ROWS + ROWS)
    with f.loop(0, tall.count_of_pieces) as index:
        piece = tall.pieces + index * 3
        with f.loop(0, piece[2]) as term:
            offsets[terms.get() + term] = piece[0] + term * tall.step
        terms.set(terms.get() + piece[2])
    for at in range(2 * side):
        offsets[terms.get() + at] = offsets[terms.get() - 1]
    with f.loop(0, count + ROWS) as row:
        places[row] = row.at_most(count - 1) * _COPY
    copy, piece = f.stack(FLOAT, blocks.MOST_ROWS * _COPY), f.stack(INT, 3)
    with f.loop(0, terms.get(), side) as term:
        with f.loop(0, count, 16) as row:
            for at in range(side, 2 * side):
                (tall.start + (offsets[term + at] + tall.rows[row])).prefetch()
        starts = [offsets[term + at] for at in range(side)]
        packing.copy(f, tall.start, starts, (count, tall.rows, places), copy + term)
    piece[0], piece[1], piece[2] = 0, tall.pieces[1], terms.get()
    return _Tall(copy, places, f.number(1), piece, f.number(1))


def _sweep(
    f: Function, plan: Any, part: blocks.Part, tall: _Tall, flat: Memory, sums: Memory, adds: Value
) -> None:
    """All the tiles of a block, over some pieces. The last of each row fetches for the next."""
    width = panel_width(f.lanes)
    with f.loop(0, part.rows, ROWS) as row, f.loop(0, part.columns, width) as column:
        rows, left = tall.rows + row, part.columns - column
        is_last = (left <= width) & plan.gathers.equals(0)
        ahead = is_last.choose(rows[ROWS - 1] * 2 - rows[ROWS - 2] - rows[0], 0)
        arguments = (
            sums + (row * blocks.ACROSS + column), tall.start, rows, tall.step,
            flat + column // width * plan.flat_panel, plan.flat_step,
            tall.pieces, tall.count_of_pieces, ahead, adds,
        )  # fmt: skip
        vectors = (left.at_most(width) + (f.lanes - 1)) // f.lanes
        for size in range(1, width // f.lanes + 1):
            with f.when(vectors.equals(size)):
                f.call(f"tile{size}", *arguments)


def define(module: Module) -> None:
    """`tiles(call)`, for buffers with the tall factor and then the flat one."""
    width = panel_width(module.lanes)
    for vectors in range(1, width // module.lanes + 1):
        _define_tile(module, vectors)
    packing.define(module, Tiles)
    with module.function("tiles_task", POINTER, INT) as f:
        call = Call.at(f.arguments[0])
        plan = call.head(Tiles)
        part, sums = blocks.part_of(f.arguments[1], plan.grid), blocks.block(f)
        rows = blocks.offsets(f, part.row, part.rows, plan.tall.lines, 2 * ROWS)
        tall = blocks.start_of(f, call.buffer(0, FLOAT), plan.tall, part)
        flat = call.buffer(plan.flat_buffer, FLOAT) + locate(f, part.batch, plan.flat_batches)
        flat += plan.flat_offset + part.column // width * plan.flat_panel
        with f.loop(0, plan.pieces[0], plan.pieces_at_once) as first:
            count = (plan.pieces[0] - first).at_most(plan.pieces_at_once)
            given = _Tall(tall, rows, plan.tall_step, plan.pieces + (1 + first * 3), count)
            with f.when(plan.gathers.equals(0)):
                _sweep(f, plan, part, given, flat, sums, first)
            with f.when(plan.gathers.differs(0)):
                _sweep(f, plan, part, _gathered(f, given, part.rows), flat, sums, first)
        blocks.deliver(f, call, plan.result, part, sums, is_turned=False)

    threads.define_head(
        module, "tiles", Tiles, pack_task="pack.grid.tasks", tiles_task="grid.tasks"
    )
