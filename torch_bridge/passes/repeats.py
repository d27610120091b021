"""Finds stretches of a graph that repeat the same operators, joined in the same way.

Names play no part. So a layer with another window, a hook or a frozen weight is simply not a repeat
of its neighbours, and layers that take turns make one longer round.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from torch_bridge.ir.graph import Spec, describe
from torch_bridge.passes.editing import size

FEWEST_ROUNDS = 3
_MOST_ROUNDS = 256  # A round's own inputs are chosen by a branch with as many ways.
_FEWEST_SAVED = 48  # Nodes. For less, a loop is not worth its cost at run time.
Rounds = list[list[fx.Node]]


class Wire(NamedTuple):
    """Where a node's input is made: in its own round, in the one before, or, if None, earlier."""

    back: int | None
    place: int = 0


def inputs_in(node: fx.Node) -> list[fx.Node]:
    """The nodes among a node's arguments, each as often as it occurs."""
    found: list[Any] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def form_of(node: fx.Node) -> Any:
    """What two nodes have in common if they compute the same from their inputs."""
    meta = node.meta
    if meta.get("host") or "guess" in meta:  # Each has to keep its own place among the conditions.
        return node
    args = describe((node.args, node.kwargs), lambda given: repr(given.meta["spec"]))
    notes = meta.get("where"), meta.get("layout"), meta.get("stream") is None
    return id(node.target), args, repr(meta["spec"]), notes


def find_repeats(graph: fx.Graph) -> list[tuple[Rounds, list[list[Wire]]]]:
    """Stretches in the graph's order, each with the wires of every node in a round."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    places = {node: at for at, node in enumerate(nodes)}
    numbers: dict[Any, int] = {}
    tokens = np.array([numbers.setdefault(form_of(node), len(numbers)) for node in nodes])
    free, found = np.ones(len(nodes), bool), []
    for period, start, stop in sorted(_periodic(tokens), key=lambda r: (r[0] + r[1] - r[2], r[0])):
        for first, last in _runs(free[start:stop]):
            if _pays((last - first) // period, period):
                begin = _best_cut(nodes, places, period, start + first, start + last)
                ends = range(begin + period, start + last + 1, period)
                for rounds, wires in _alike([nodes[end - period : end] for end in ends], places):
                    free[places[rounds[0][0]] : places[rounds[-1][-1]] + 1] = False
                    found.append((rounds, wires))
    return sorted(found, key=lambda stretch: places[stretch[0][0][0]])


def _pays(count: int, period: int) -> bool:
    return count >= FEWEST_ROUNDS and (count - 1) * period >= _FEWEST_SAVED


def _runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _periodic(tokens: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The period, start and end of the ranges that repeat themselves."""
    order = np.argsort(tokens, kind="stable")
    distances: collections.Counter[int] = collections.Counter()
    for step in range(1, 5):  # Some operator occurs no more often than this in a layer.
        same = tokens[order[step:]] == tokens[order[:-step]]
        distances.update((order[step:] - order[:-step])[same].tolist())
    for period in (distance for distance, times in distances.items() if times > 1):
        for start, stop in _runs(tokens[period:] == tokens[:-period]):
            if _pays((stop - start) // period + 1, period):
                yield period, start, stop + period


def _best_cut(
    nodes: Sequence[fx.Node], places: dict[fx.Node, int], period: int, start: int, stop: int
) -> int:
    """Where rounds begin: at the place across which a layer hands the least on."""
    crossing = np.zeros(3 * period + 1)
    for at, node in enumerate(nodes[start : start + 2 * period]):
        users = (places.get(user, stop) - start for user in node.users)
        end = max((n for n in users if n <= at + period and n < stop - start), default=at)
        crossing[at + 1 : end + 1] += size(node) if isinstance(node.meta["spec"], Spec) else np.inf
    costs = crossing[period : 2 * period]
    whole = costs[: (stop - start) % period + 1]  # After these, one round is lost.
    return start + int(np.argmin(whole if whole.min() <= 2 * costs.min() else costs))


def _alike(rounds: Rounds, places: dict[fx.Node, int]) -> Iterator[tuple[Rounds, list[list[Wire]]]]:
    """The runs of rounds that are wired alike, and read weights of their own."""
    first = 0
    while _pays(len(rounds) - first, len(rounds[0])):
        begin = places[rounds[first][0]]
        wires, last = _wires(rounds[first + 1], places, begin), first + 1
        if wires and _can_start(rounds[first], wires, places):
            limit = min(len(rounds), first + _MOST_ROUNDS)
            while last < limit and _wires(rounds[last], places, begin) == wires:
                last += 1
        run = rounds[first:last]
        if wires and _pays(len(run), len(run[0])) and _are_layers(run):
            yield run, wires
            first = last
        else:
            first = max(first + 1, last - 1)


def _wires(nodes: list[fx.Node], places: dict[fx.Node, int], begin: int) -> list[list[Wire]] | None:
    """Those of one round in a loop from `begin` on. None if it reads what a loop cannot give it."""
    found: list[list[Wire]] = []
    for node in nodes:
        found.append([])
        for given in inputs_in(node):
            back, place = divmod(places.get(given, -1) - places[nodes[0]], len(nodes))
            is_outer = places.get(given, -1) < begin
            if (back and not isinstance(given.meta["spec"], Spec)) or (back < -1 and not is_outer):
                return None
            found[-1].append(Wire(None) if is_outer else Wire(-back, place))
    return found


def _can_start(nodes: list[fx.Node], wires: list[list[Wire]], places: dict[fx.Node, int]) -> bool:
    """Whether a round is wired so, with one earlier node for each value from the round before."""
    own = _wires(nodes, places, places[nodes[0]])
    if own != [[Wire(None) if wire.back else wire for wire in row] for row in wires]:
        return False
    pairs = {p for node, row in zip(nodes, wires) for p in zip(row, inputs_in(node)) if p[0].back}
    return len(pairs) == len(dict(pairs))


def _are_layers(rounds: Rounds) -> bool:
    """Other loops stay unrolled: XLA fuses their steps, and they are seldom what takes the time."""
    one, other = ({x for node in nodes for x in node.all_input_nodes} for nodes in rounds[:2])
    return any(node.op == "placeholder" for node in one - other)
