"""Copies a product's flat factor to panels: [batches, panels, terms, the columns of a tile]."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_bridge.native.code import blocks
from torch_bridge.native.code.blocks import SIDE
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Axes, Call
from torch_bridge.native.code.values import FLOAT, INT, POINTER, Memory, Value, gathered


class Packing(NamedTuple):
    """The plan. Here a task's rows are terms, in the order in which the factor has them."""

    grid: blocks.Grid
    factor: blocks.Operand
    sources: Axes  # Where the terms are in the factor,
    first_place: int
    places: Axes  # and where in a panel.


NOTHING = Packing(blocks.Grid(0, 0, 0, 0, 0, False), blocks.Operand(0, [], []), [], 0, [])


def are_neighbours(offsets: Sequence[Value]) -> Value:
    """Whether each of some offsets is the next after the one before."""
    result = (offsets[1] - offsets[0]).equals(1)
    for before, after in itertools.pairwise(offsets[1:]):
        result &= (after - before).equals(1)
    return result


def copy(f: Function, source: Memory, starts: list[Value], terms: Any, target: Memory) -> None:
    """`SIDE` columns. `terms` has their number, their offsets, and their places in the target."""
    count, offsets, places = terms
    done = f.variable(0)
    with f.when(are_neighbours(starts)):
        with f.loop(0, count) as term:
            (target + places[term]).store((source + (starts[0] + offsets[term])).load(SIDE))
        done.set(count)
    with f.as_long_as(lambda: done.get() < count):
        term = done.get()
        here = source + offsets[term]
        gaps = (offsets + term).load(SIDE) - (offsets + term + 1).load(SIDE)
        are_next = gaps.equals(-1)  # The last offset is repeated, so no square goes past it.
        is_square = (are_next.emit("i8", f"bitcast {are_next} to i8") & 127).equals(127)
        with f.when(is_square):
            square = blocks.transposed([(here + start).load(SIDE) for start in starts])
            for at, vector in enumerate(square):
                (target + places[term + at]).store(vector)
        with f.when(is_square ^ 1):
            (target + places[term]).store(gathered([here[start] for start in starts]))
        done.set(is_square.choose(term + SIDE, term + 1))


def _copy_lines(
    f: Function, source: Memory, columns: Value, terms: Any, target: Memory, panel: Value
) -> None:
    """Whole panels of columns that lie side by side. It fetches what the next task will need."""
    (count, offsets, places), width = terms, blocks.panel_width(f.lanes)
    with f.loop(0, count) as term, f.loop(0, columns // width) as number:
        line, place = (
            source + (offsets[term] + number * width),
            target + (places[term] + number * panel),
        )
        for at in range(0, width, 16):
            (line + (columns + at)).prefetch()
            (place + (columns // width * panel + at)).prefetch()
        for at in range(0, width, f.lanes):
            (place + at).store((line + at).load(f.lanes))


def define(module: Module, head: Any) -> None:
    """`pack_task(call, task)`. A vector's lanes past the last column repeat that one."""
    with module.function("pack_task", POINTER, INT) as f:
        call, width = Call.at(f.arguments[0]), blocks.panel_width(f.lanes)
        outer = call.head(head)
        plan, lines = outer.pack, outer.pack.factor.lines
        part = blocks.part_of(f.arguments[1], plan.grid)
        columns = blocks.offsets(f, part.column, part.columns, lines, f.lanes)
        terms = [
            blocks.offsets(f, part.row, part.rows, x, SIDE) for x in (plan.sources, plan.places)
        ]
        source = blocks.start_of(f, call.buffer(1, FLOAT), plan.factor, part)
        panels = (plan.grid.columns + (width - 1)) // width
        target = call.buffer(outer.flat_buffer, FLOAT) + plan.first_place
        target += (part.batch * panels + part.column // width) * outer.flat_panel
        filled = (part.columns + (f.lanes - 1)) // f.lanes * f.lanes
        is_line = lines[0].equals(1) & lines[2].equals(1)
        whole = is_line.choose(part.columns // width * width, 0)
        _copy_lines(f, source + columns[0], whole, (part.rows, *terms), target, outer.flat_panel)
        with f.loop(whole, filled, SIDE) as column:
            place = target + (column // width * outer.flat_panel + column % width)
            starts = [columns[column + at] for at in range(SIDE)]
            copy(f, source, starts, (part.rows, *terms), place)
