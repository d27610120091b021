"""Takes work that depends only on weights out of the program, to be done once."""

import dataclasses
from collections.abc import Container
from typing import Any

from torch import fx

from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import (
    Spec,
    ancestors,
    extract,
    fingerprint,
    has_condition,
    inputs_of,
    outputs_of,
)
from torch_bridge.passes.editing import fixed_nodes, size
from torch_bridge.passes.widening import from_codes

_SMALL = 2**20  # Bytes. A larger result is kept only if a pass asks for it, by meta["prepare"].
_SHARE = 8  # Of quantised weights, only a result so many times smaller is kept, such as row sums.


@dataclasses.dataclass(frozen=True)
class Derived:
    """The source of a placeholder that is the one output of `graph`, a function of weights.

    The sources in `graph` are positions in `sources`, so equal work has an equal `digest`.
    """

    digest: str
    sources: tuple[Any, ...]
    graph: fx.Graph = dataclasses.field(compare=False, repr=False)


def _derived(node: fx.Node) -> Derived:
    graph = extract(node.graph, [node])
    sources = []
    for position, placeholder in enumerate(inputs_of(graph)):
        sources.append(placeholder.meta["source"])
        placeholder.meta["source"] = position
    return Derived(fingerprint(graph), tuple(sources), graph)


def hoist(graph: fx.Graph, weights: Container[Any]) -> fx.Graph:
    """Takes work on weights alone out of the program, to be done once."""
    fixed = fixed_nodes(graph, weights)
    coded = from_codes(graph)
    cut: dict[fx.Node, Any] = {}
    kept: set[fx.Node] = set()  # The fixed nodes that the program still computes.
    for node in reversed(graph.nodes):
        if node not in fixed or node.op == "placeholder":
            continue
        if node.users and all(user in fixed and user not in kept for user in node.users):
            continue
        if node.users and _pays(node) and not (node in coded and _is_bulky(node)):
            cut[node] = _derived(node)
        else:
            kept.add(node)
    conditions = [n for n in graph.nodes if (n not in fixed or n in kept) and has_condition(n)]
    return extract(graph, outputs_of(graph), conditions, cut)


def _is_bulky(node: fx.Node) -> bool:
    """Whether a result would add much to the room that its weights take."""
    sources = (x for x in ancestors([node], lambda _: False) if x.op == "placeholder")
    return size(node) * _SHARE > sum(map(size, sources))


def _pays(node: fx.Node) -> bool:
    is_aten = isinstance(node.target, torch_private.Overload)
    if not (is_aten and isinstance(node.meta["spec"], Spec)):
        return False
    if node.meta.get("prepare"):
        return True
    # A view is free in the program, and so is a value made from no tensor, such as zeros.
    free = node.target.is_view or not node.all_input_nodes  # type: ignore[union-attr]
    return not free and size(node) <= _SMALL
