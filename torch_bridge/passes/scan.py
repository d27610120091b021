"""Makes one scanned body of repeated layers, in the forward pass and in the backward pass."""

import collections
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from torch_bridge.ir.graph import Spec, add_node, has_condition, pruned, reordered
from torch_bridge.ops.scanning import pick, positions, row, unstacked
from torch_bridge.passes.bodies import Body, Later
from torch_bridge.passes.editing import Editor, shape, size
from torch_bridge.passes.repeats import FEWEST_ROUNDS, Rounds, Wire, find_repeats, inputs_in
from torch_bridge.passes.residuals import hand_over_kernel_results, remake_cheap_values
from torch_bridge.passes.splits import name_of
from torch_bridge.targets import Target

_PRODUCTS = ("addmm", "convolution", "linear", "linear_of_live_rows", "mm")
_CACHED = 2**22  # Bytes of weights, which are copied in next to no time.
Column = tuple[fx.Node, ...]  # One node for each round.
Stored = dict[fx.Node, tuple[fx.Node, int]]  # The stack and the row that have a node's value.


def scan_layers(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Turns repeated layers into loops, so that compiling hardly grows with their number."""
    rolled = pruned(graph)
    hand_over_kernel_results(rolled, target)
    common = _common(rolled)
    remake_cheap_values(rolled, common)
    rolled = reordered(rolled, common)
    stretches = find_repeats(rolled)
    if not stretches or _is_mostly_weights(stretches[0][0][0], target):
        return graph
    stored: Stored = {}
    for rounds, wires in stretches:
        _Loop(rounds, wires, stored)
    return pruned(rolled)


def _is_mostly_weights(layer: list[fx.Node], target: Target) -> bool:
    """Whether the copy that a round makes of its weights would show in the time of a step."""
    inputs = {x for node in layer for x in node.all_input_nodes if x.op == "placeholder"}
    products = [shape(node) for node in layer if name_of(node) in _PRODUCTS]
    rows = max((math.prod(sizes) / max(sizes[1], 1) for sizes in products), default=math.inf)
    return target.mesh is None and rows < target.rows_to_scan and sum(map(size, inputs)) > _CACHED


def _common(graph: fx.Graph) -> set[fx.Node]:
    """The nodes to take out of the layers: what the first computes for all of them, and guards."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "call_function" and ("guess" in node.meta or not has_condition(node)):
            scopes = {user.meta.get("scope", "") for user in node.users}
            counts = collections.Counter(re.sub(r"\d+", "*", scope) for scope in scopes)
            if found.issuperset(node.users) or max(counts.values()) >= FEWEST_ROUNDS:
                found.add(node)
    return found


class _Loop:
    """Replaces some rounds by a scan. `stored` has earlier scans' results, and gets its own."""

    def __init__(self, rounds: Rounds, wires: list[list[Wire]], stored: Stored) -> None:
        self._body, self._stored = Body(len(rounds)), stored
        columns: list[Column] = list(zip(*rounds))
        inputs: list[list[Column]] = [list(zip(*map(inputs_in, column))) for column in columns]
        pairs = [pair for both in zip(wires, inputs) for pair in zip(*both)]
        outer = self._outer([*dict.fromkeys(given for wire, given in pairs if wire.back is None)])
        starts = {wire.place: given[0] for wire, given in pairs if wire.back}
        states = {place: self._body.state(start) for place, start in starts.items()}
        made: list[fx.Node] = []
        for column, own_wires, given in zip(columns, wires, inputs):
            found = [
                outer[x] if wire.back is None else (states if wire.back else made)[wire.place]
                for wire, x in zip(own_wires, given)
            ]
            made.append(self._copy(column, found))
        inside = {node for nodes in rounds for node in nodes}
        lasts = {place: self._body.advance(state, made[place]) for place, state in states.items()}
        stacks: dict[Column, Later] = {}
        for place, column in enumerate(columns):
            # A layer's backward pass reads its input, so a state is stacked as a round finds it.
            read = column[:-1] if place in states else column
            if any(not inside.issuperset(node.users) for node in read):
                values = (starts[place], *read) if place in states else read
                stacks[values] = self._body.stack(states.get(place, made[place]))
        edit = Editor(rounds[0][0])
        counted, scalar = self._body.stack(self._body.position), self._body.position.meta["spec"]
        self._body.finish(edit)
        counts = edit.add(positions, [scalar] * len(rounds), counted())
        numbers = [edit.add(operator.getitem, scalar, counts, n) for n in range(len(rounds))]
        for place, last in lasts.items():
            self._replace(columns[place][-1], last(), inside)
        for values, stack in stacks.items():
            for number, node in enumerate(values):
                if node in inside:
                    part = edit.add(unstacked, node.meta["spec"], stack(), numbers[number])
                    node = self._replace(node, part, inside)
                stored[node] = stack(), number
        for node in inside:  # The loop has taken their conditions over.
            node.meta["nested"] = True

    def _replace(self, old: fx.Node, new: fx.Node, inside: set[fx.Node]) -> fx.Node:
        for user in old.users.keys() - inside:
            user.replace_input_with(old, new)
        return new

    def _copy(self, column: Column, inputs: Sequence[fx.Node]) -> fx.Node:
        node, given = column[0], iter(inputs)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(given))
        with self._body.graph.inserting_before(self._body.end):
            made = add_node(self._body.graph, node.target, args, kwargs, **node.meta)
        if node.meta.get("stream") is not None:  # Each layer draws what it would draw unrolled.
            made.meta["stream"] = tuple(other.meta["stream"] for other in column)
        return made

    def _outer(self, columns: list[Column]) -> dict[Column, fx.Node]:
        """The body's node for each earlier input. Those that vary alike share a branch."""
        body, edit = self._body, Editor(self._body.end)
        found: dict[Column, fx.Node] = {}
        choices: dict[tuple[int, ...], dict[Column, list[fx.Node]]] = {}
        for column in columns:
            if len(set(column)) == 1:
                found[column] = body.constant(column[0])
                continue
            homes = [self._stored.get(node, (node, None)) for node in column]
            sources = list(dict.fromkeys((home, number is not None) for home, number in homes))
            options = []
            for source, is_stack in sources:
                options.append(body.constant(source))
                if is_stack:
                    rows = [number or 0 if home is source else 0 for home, number in homes]
                    options[-1] = edit.add(
                        row, column[0].meta["spec"], options[-1], rows, body.position
                    )
            if len(options) == 1:
                found[column] = options[0]
            else:
                which = tuple(sources.index((home, number is not None)) for home, number in homes)
                choices.setdefault(which, {})[column] = options
        for which, chosen in choices.items():
            specs: list[Spec] = [column[0].meta["spec"] for column in chosen]
            picked = edit.add(
                pick, specs, [*map(list, zip(*chosen.values()))], which, body.position
            )
            for number, column in enumerate(chosen):
                found[column] = edit.add(operator.getitem, specs[number], picked, number)
        return found
