"""Plans a sum of products of two strided arrays: which is read in place, and by which head."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_bridge.native import machine
from torch_bridge.native.code import blocks, dots, packing, tiles
from torch_bridge.native.graph.heads import Head, count, evenly, grid, sharing
from torch_bridge.native.graph.views import Axis, Factor, joined

_NEAR = 256  # Floats. Terms with a longer stride evict each other from the first cache.
_CACHED = 2**16  # Floats of the flat factor that a task goes over again and again.
_MOST_PIECES = 2**16
_LONGEST_DOT = 2**16  # `dots` sums in one go, which would lose too many bits of a longer one.
_ANY_SCRATCH = 2**23  # Floats. More is allowed only if that is about the factor's own size.
_TASK = 400  # Cycles before and after a task's sums.


class Contraction(NamedTuple):
    """Each factor of a walk has its size, and its strides in the two operands."""

    operands: tuple[Any, Any]
    offsets: tuple[int, int]
    result: tuple[Axis, ...]  # By axis.
    terms: Axis


class _Sides(NamedTuple):
    """A contraction whose first operand is the tall one. Factors end in the tail's stride."""

    operands: tuple[Any, ...]
    offsets: Sequence[int]
    batches: Axis
    rows: Axis
    columns: Axis
    terms: Axis
    is_turned: bool


def _size(factors: Sequence[Factor]) -> int:
    return math.prod(factor[0] for factor in factors)


def _axes(factors: Sequence[Factor], which: int) -> Any:
    return joined((factor[0], factor[which]) for factor in factors) or [(1, 0)]


def _ways(given: Contraction) -> Iterator[_Sides]:
    """With either operand as the tall one. The tail's columns come from one of them alone."""
    factors = list(joined(factor for axis in given.result for factor in axis))
    last: list[Factor] = []
    owner = 2 if factors and factors[-1][2] else 1
    while factors and not factors[-1][3 - owner]:
        last.insert(0, factors.pop())
    factors = [(*factor, _size(factors[at + 1 :])) for at, factor in enumerate(factors)]
    free = [factor for factor in factors if not factor[owner]]
    batches = [factor for factor in factors if factor[owner]]
    for tall in (1, 2):

        def arranged(walk: Sequence[Factor], tall: int = tall) -> Axis:
            return tuple((x[0], x[tall], x[3 - tall], *x[3:]) for x in walk)

        order = 1 if tall == 1 else -1
        rows, columns = (last, free) if tall == owner else (free, last)
        terms, offsets = _rising(arranged(given.terms), given.offsets[::order])
        walks = arranged(batches), arranged(rows), arranged(columns)
        yield _Sides(given.operands[::order], offsets, *walks, terms, tall == owner)


def _blocks(sides: _Sides, cycles: float, units: tuple[int, int], widest: int) -> dict[str, Any]:
    """The fields that the plans of both heads have."""
    batches, rows, columns = map(_size, (sides.batches, sides.rows, sides.columns))
    threads, wanted = sharing(cycles)
    terms, spans = _size(sides.terms), [x[0] * abs(x[1]) for x in sides.rows + sides.terms]
    # If the flat factor is the larger and overflows the cache, a block of it had better stay there.
    by_columns = terms * columns > max(_CACHED, min(rows * terms, max(spans)))
    if by_columns:
        widest = min(widest, max(_CACHED // terms, 32))
    across = evenly(columns, widest, units[1])
    down = count(wanted, batches * count(columns, across))
    height = evenly(rows, min(blocks.MOST_ROWS, count(rows, down)), units[0])
    if batches * count(rows, height) * count(columns, across) < wanted // 4:
        across = evenly(columns, columns * batches * count(rows, height) * 4 // wanted, units[1])
    lines = sides.columns if sides.is_turned else sides.rows
    return {
        "threads": threads,
        "grid": grid((batches, rows, columns), height, across, by_columns),
        "result": blocks.Delivery(sides.is_turned, _axes(sides.batches, 3), _axes(lines, 3)),
        "tall": blocks.Operand(sides.offsets[0], _axes(sides.batches, 1), _axes(sides.rows, 1)),
    }


def _head(sides: _Sides, plan: Any, cycles: float, scratch: int = 0) -> Head:
    columns = plan.grid.rows if sides.is_turned else plan.grid.columns
    cycles += _TASK * plan.grid.tasks
    return Head(type(plan).__name__.lower(), plan, sides.operands, columns, scratch, cycles)


def _by_dots(sides: _Sides) -> Head | None:
    lanes, (terms, *steps) = machine.lanes(), sides.terms[-1]
    batches, rows, columns = map(_size, (sides.batches, sides.rows, sides.columns))
    if len(sides.terms) > 1 or steps != [1, 1] or columns > min(rows, 32) or terms > _LONGEST_DOT:
        return None
    height = dots.rows_at_once(lanes)
    each = count(terms, lanes) * 0.6 + 3 + (not sides.is_turned) / 2
    cycles = batches * count(rows, height) * height * max(columns, 2) * each
    cycles = max(cycles, batches * rows * terms * 0.3)  # The least that it takes to read them.
    flat = blocks.Operand(sides.offsets[1], _axes(sides.batches, 2), _axes(sides.columns, 2))
    plan = dots.Dots(**_blocks(sides, cycles, (8 * height, 1), 32), flat=flat, terms=terms)
    return _head(sides, plan, cycles)


def _rising(walk: Sequence[Factor], offsets: Sequence[int]) -> tuple[Axis, list[int]]:
    """A sum's terms in the order of their first strides, and the offsets of the first term."""
    factors, offsets = [], list(offsets)
    for size, *strides in sorted(walk, key=lambda factor: -abs(factor[1])):
        if strides[0] < 0:
            offsets = [offset + (size - 1) * stride for offset, stride in zip(offsets, strides)]
            strides = [-stride for stride in strides]
        factors.append((size, *strides))
    return joined(factors) or ((1, 1, 1),), offsets


def _pieces(terms: Axis, longest: int) -> np.ndarray:
    """For each run of terms: its offset in both factors, and its length."""
    *outer, (size, *steps) = terms
    length = evenly(size, longest, 16)
    starts = np.arange(0, size, length)
    found = np.stack([starts * steps[0], starts * steps[1], np.minimum(length, size - starts)], 1)
    for times, *strides in reversed(outer):
        found = (np.arange(times)[:, None, None] * [*strides, 0] + found).reshape(-1, 3)
    return found


def _in_place(sides: _Sides, width: int) -> int | None:
    """The stride of the flat factor's panels, if tiles can read it where it is."""
    walk, step = _axes(sides.columns, 2), sides.terms[-1][2]
    if len(walk) <= 2 and walk[-1] == (width, 1) and step == width:
        return walk[0][1]
    is_line = len(walk) == 1 and walk[0][1] == 1 and walk[0][0] % machine.lanes() == 0
    is_near = abs(step) <= _NEAR // (1 if _size(sides.rows) <= 4 * tiles.ROWS else 4)
    return width if is_line and is_near else None


def _packed(sides: _Sides, width: int) -> tuple[dict[str, Any], Axis, float, int]:
    """With a copy of the flat factor: some fields, the terms, its cycles, and its floats."""
    terms, columns, walk = sides.terms, _size(sides.columns), _axes(sides.columns, 2)
    places = [width * _size(terms[at + 1 :]) for at in range(len(terms))]
    moves = [(size, stride, place) for (size, _, stride), place in zip(terms, places)]
    order, (offset, first) = _rising(moves, (sides.offsets[1], 0))
    batches = [x for x in sides.batches if x[2]]  # The others share their copy.
    one = count(columns, width) * width * _size(terms)
    strides = [
        (x[0], one * _size([y for y in sides.batches[at + 1 :] if y[2]]) * bool(x[2]))
        for at, x in enumerate(sides.batches)
    ]
    by_lines = walk[-1][1] == 1 and walk[-1][0] >= blocks.SIDE
    by_squares = order[-1][1] == 1 and order[-1][0] >= blocks.SIDE
    each = (0.5 if by_lines else 0.7 if by_squares else 1.5) + 0.5 * (one > 16 * _CACHED)
    cycles = _size(batches) * _size(terms) * (columns + machine.lanes()) * each
    across = evenly(columns, blocks.MOST_COLUMNS, width)
    down = count(sharing(cycles)[1], _size(batches) * count(columns, across))
    most = 32 if by_lines else blocks.MOST_OFFSETS
    height = evenly(_size(terms), min(most, count(_size(terms), down)), 16)
    tasks = grid((_size(batches), _size(terms), columns), height, across)
    factor = blocks.Operand(offset, _axes(batches, 2), walk)
    fields = {
        "flat_offset": 0,
        "flat_batches": _axes(strides, 1),
        "flat_panel": width * _size(terms),
        "pack": packing.Packing(tasks, factor, _axes(order, 1), first, _axes(order, 2)),
    }
    terms = joined((x[0], x[1], place) for x, place in zip(terms, places)) or ((1, 1, width),)
    return fields, terms, cycles, _size(batches) * one


def _by_tiles(sides: _Sides) -> Head | None:
    lanes = machine.lanes()
    width = blocks.panel_width(lanes)
    batches, rows, columns, depth = map(_size, sides[2:6])
    if (panel := _in_place(sides, width)) is None:
        fields, terms, packing_cycles, scratch = _packed(sides, width)
    else:
        fields = {"flat_offset": sides.offsets[1], "flat_batches": _axes(sides.batches, 2)}
        fields |= {"flat_panel": panel, "pack": packing.NOTHING}
        terms, packing_cycles, scratch = sides.terms, 0, 0
    run, tall_step, flat_step = terms[-1]
    if depth // min(run, tiles.MOST_GATHERED) > _MOST_PIECES:
        return None
    if scratch > max(_ANY_SCRATCH, 2 * sides.operands[1].aval.size):
        return None

    # The cycles for one term of a tile's rows. A single vector is as slow as one and a third.
    is_far, is_line = tall_step > 16, _axes(sides.rows, 1)[-1][1] == 1
    gathers = is_far and columns > 2 * width and len(_axes(terms, 2)) == 1
    each = 3 * (count(columns, lanes) + (0 < columns % width <= lanes) / 3)
    if gathers:
        each += (3 if is_line else 12) * count(columns, blocks.MOST_COLUMNS)
    else:
        each *= 1 + 2 / run + is_far * (0.3 if is_line else 1)
    cycles = batches * count(rows, tiles.ROWS) * depth * each
    cycles += batches * rows * columns * (0.2 + 0.4 * sides.is_turned)

    unit = (8 if gathers else 4 if sides.is_turned else 2) * tiles.ROWS
    fields |= _blocks(sides, cycles, (unit, width), blocks.MOST_COLUMNS)
    most = tiles.MOST_GATHERED if gathers else tiles.MOST_DEPTH
    at_once = evenly(depth, min(most, _CACHED // fields["grid"].block_columns), 16)
    pieces = _pieces(terms, at_once)
    plan = tiles.Tiles(
        **fields, tall_step=tall_step, gathers=gathers, flat_buffer=1, flat_step=flat_step,
        pieces=pieces, pieces_at_once=evenly(len(pieces), at_once // int(pieces[0, 2]), 1),
    )  # fmt: skip
    return _head(sides, plan, cycles + packing_cycles, scratch)


def planned(contraction: Contraction) -> Head | None:
    """The head that is estimated to be the fastest, if one takes the product."""
    heads = [plan(sides) for sides in _ways(contraction) for plan in (_by_dots, _by_tiles)]
    return min(filter(None, heads), key=lambda head: head.cycles, default=None)
