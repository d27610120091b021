"""Plans a sum of products of two strided arrays: which is read in place, and by which head."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_bridge.native import machine
from torch_bridge.native.code import blocks, dots, packing, plans, tiles
from torch_bridge.native.graph.heads import Head, count, evenly, sharing
from torch_bridge.native.graph.views import Axis, Factor, joined

_NEAR = 256  # Floats. Terms with a longer stride evict each other from the first cache.
_CACHED = 2**16  # Floats of the flat factor that a task goes over again and again.
_MOST_PIECES = 2**16


class Contraction(NamedTuple):
    """Each factor of a walk has its size, and its strides in the two operands."""

    operands: tuple[Any, Any]
    offsets: tuple[int, int]
    result: tuple[Axis, ...]  # By axis.
    terms: Axis


class _Sides(NamedTuple):
    """A contraction whose first operand is the tall one. Factors end in the tail's stride."""

    operands: tuple[Any, ...]
    offsets: tuple[int, ...]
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
        terms = joined(sorted(arranged(given.terms), key=lambda factor: -abs(factor[1])))
        yield _Sides(
            given.operands[::order], given.offsets[::order], *map(arranged, (batches, rows, columns)),
            terms or ((1, 1, 1),), tall == owner,
        )  # fmt: skip


def _blocks(sides: _Sides, cycles: float, units: tuple[int, int], widest: int) -> dict[str, Any]:
    """The fields that the plans of both heads have."""
    batches, rows, columns = map(_size, (sides.batches, sides.rows, sides.columns))
    threads, wanted = sharing(cycles)
    across = evenly(columns, widest, units[1])
    down = count(wanted, batches * count(columns, across))
    height = evenly(rows, min(blocks.MOST_ROWS, count(rows, down)), units[0])
    if batches * count(rows, height) * count(columns, across) < wanted // 2:
        across = evenly(columns, columns * batches * count(rows, height) * 2 // wanted, units[1])
    return {
        "threads": threads,
        "tasks": batches * count(rows, height) * count(columns, across),
        "rows": rows,
        "columns": columns,
        "block_rows": height,
        "block_columns": across,
        "result_turned": sides.is_turned,
        "result_batches": _axes(sides.batches, 3),
        "result_rows": _axes(sides.columns if sides.is_turned else sides.rows, 3),
        "tall_offset": sides.offsets[0],
        "tall_batches": _axes(sides.batches, 1),
        "tall_rows": _axes(sides.rows, 1),
    }


def _head(sides: _Sides, plan: Any, cycles: float, scratch: int = 0) -> Head:
    columns = plan.rows if sides.is_turned else plan.columns
    return Head(type(plan).__name__.lower(), plan, sides.operands, columns, scratch, cycles)


def _by_dots(sides: _Sides) -> Head | None:
    lanes, (terms, *steps) = machine.lanes(), sides.terms[-1]
    batches, rows, columns = map(_size, (sides.batches, sides.rows, sides.columns))
    if len(sides.terms) > 1 or steps != [1, 1] or columns > min(rows, 32):
        return None
    each = count(terms, lanes) * 0.6 + 3 + (not sides.is_turned) / 2
    cycles = batches * count(rows, dots.ROWS) * dots.ROWS * max(columns, 2) * each
    plan = dots.Dots(
        **_blocks(sides, cycles, (16, 1), 32),
        flat_offset=sides.offsets[1],
        flat_batches=_axes(sides.batches, 2),
        flat_columns=_axes(sides.columns, 2),
        terms=terms,
    )
    return _head(sides, plan, cycles)


def _runs(terms: Axis, longest: int) -> np.ndarray:
    """For each run of terms: its offset in both factors, its first term's number, and its length."""
    *outer, (size, *steps) = terms
    length = evenly(size, longest, min(longest, 16))
    starts = np.arange(0, size, length)
    found = np.stack(
        [starts * steps[0], starts * steps[1], starts, np.minimum(length, size - starts)], 1
    )
    for times, *strides in reversed(outer):
        found = (np.arange(times)[:, None, None] * [*strides, size, 0] + found).reshape(-1, 4)
        size *= times
    return found


def _packing(sides: _Sides, width: int, cycles: float) -> tuple[int, Any]:
    """The tasks and the plan that copy the flat factor, once for all batches that share it."""
    batches, columns = [x for x in sides.batches if x[2]], _size(sides.columns)
    runs = _runs(sides.terms, 256 if sides.terms[-1][2] == 1 else 32)
    across = evenly(columns, blocks.MOST_COLUMNS, width)
    down = count(sharing(cycles)[1], _size(batches) * count(columns, across))
    plan = packing.Packing(
        len(runs), columns, count(len(runs), down), across, sides.offsets[1], _axes(batches, 2),
        _axes(sides.columns, 2), sides.terms[-1][2], runs[:, 1:],
    )  # fmt: skip
    tasks = _size(batches) * count(len(runs), plan.block_rows) * count(columns, across)
    return tasks, plans.encoded(plan)


def _by_tiles(sides: _Sides) -> Head | None:
    lanes = machine.lanes()
    width = tiles.panel_width(lanes)
    batches, rows, columns, terms = map(_size, sides[2:6])
    run, tall_step, flat_step = sides.terms[-1]
    if max(terms // run, terms // 32) > _MOST_PIECES:
        return None
    walk = _axes(sides.columns, 2)
    gives_vectors = walk[-1][1] == 1 and walk[-1][0] >= blocks.SIDE
    in_place = tuple(walk) == ((columns, 1),) and columns % lanes == 0
    in_place = in_place and abs(flat_step) <= _NEAR // (1 if rows <= 4 * tiles.ROWS else 4)
    gathers = abs(tall_step) > 16 and columns > 2 * width and not in_place

    # For one term of six rows: a single vector is as slow as one and a third.
    vectors = count(columns, lanes) + (0 < columns % width <= lanes) / 3
    each = 3 * vectors * (1 + 3 / run + 0.3 * (abs(tall_step) > 16 and not gathers))
    each += 6 * gathers * count(columns, blocks.MOST_COLUMNS)
    cycles = batches * count(rows, tiles.ROWS) * terms * each
    cycles += batches * rows * columns * (0.2 + 0.4 * sides.is_turned)
    copies = [(x[0], 1 if x[2] else 0) for x in sides.batches]
    own = math.prod(size for size, differs in copies if differs)
    to_copy = 0.5 if gives_vectors else 0.7 if flat_step == 1 and run >= 16 else 1.5
    packing_cycles = 0 if in_place else own * terms * (columns + lanes) * to_copy

    fields = _blocks(sides, cycles, (4 * tiles.ROWS, width), blocks.MOST_COLUMNS)
    depth = evenly(terms, min(tiles.MOST_DEPTH, _CACHED // fields["block_columns"]), 16)
    runs = _runs(sides.terms, depth)
    fields |= {"tall_step": tall_step, "gathers": gathers, "flat_buffer": 1}
    fields["pieces_at_once"] = evenly(len(runs), depth // int(runs[0, 3]), 1)
    if in_place:
        plan = tiles.Tiles(
            **fields, flat_offset=sides.offsets[1], flat_batches=_axes(sides.batches, 2),
            flat_panel=width, flat_step=flat_step, pieces=runs[:, [0, 1, 3]], pack_tasks=0, pack=[],
        )  # fmt: skip
        return _head(sides, plan, cycles)
    one = count(columns, width) * width * terms
    strides = [
        (size, differs * one * math.prod(n for n, other in copies[at + 1 :] if other))
        for at, (size, differs) in enumerate(copies)
    ]
    pack_tasks, pack = _packing(sides, width, packing_cycles)
    plan = tiles.Tiles(
        **fields, flat_offset=0, flat_batches=_axes(strides, 1), flat_panel=width * terms,
        flat_step=width, pieces=runs[:, [0, 2, 3]] * [1, width, 1], pack_tasks=pack_tasks, pack=pack,
    )  # fmt: skip
    return _head(sides, plan, cycles + packing_cycles, own * one)


def planned(contraction: Contraction) -> Head | None:
    """The head that is estimated to be the fastest, if one takes the product."""
    heads = [plan(sides) for sides in _ways(contraction) for plan in (_by_dots, _by_tiles)]
    return min(filter(None, heads), key=lambda head: head.cycles, default=None)
