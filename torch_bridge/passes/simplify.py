"""Removes copies and chains of reshapes, and computes equal nodes once.

XLA would do the same, but later passes need to see through them, and each costs time to trace.
"""

from typing import Any

import torch
from torch import fx

from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import (
    constant,
    describe,
    extract,
    has_condition,
    outputs_of,
    strided_read,
    strided_write,
)
from torch_bridge.ops.grouped import grouped_mm_transposed
from torch_bridge.passes.editing import calls, shape

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default)
_RESHAPES = (
    aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.default,
    aten.squeeze.dim, aten.squeeze.dims,
)  # fmt: skip


def _is_reshape(node: Any) -> bool:
    if calls(node, aten.transpose.int, aten.permute.default, aten.t.default):
        # Moving axes of length 1 moves no element.
        before, after = ([n for n in shape(x) if n != 1] for x in (node.args[0], node))
        return before == after and len(set(before)) == len(before) and node.target != aten.t.default
    return calls(node, *_RESHAPES)


def _equivalent(node: fx.Node) -> Any:
    """An earlier node with the same value, if it is plain that there is one."""
    source: Any = node.args[0] if node.args else None
    if _is_reshape(node):
        while calls(source, aten.view.default):
            source = source.args[0]
        node.target, node.args = aten.view.default, (source, list(shape(node)))
    elif calls(node, aten.t.default) and calls(source, aten.t.default):
        return source.args[0]
    elif calls(node, aten.copy.default) and isinstance(node.args[1], fx.Node):
        source = node.args[1]
    elif not calls(node, *_COPIES):
        return None
    return source if source.meta["spec"] == node.meta["spec"] else None


def simplify(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Removes needless nodes."""
    seen: dict[Any, fx.Node] = {}
    twins: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        # All at once, since a node may have thousands of arguments.
        if not twins.keys().isdisjoint(node.all_input_nodes):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: twins.get(n, n))
        if node.op != "call_function":
            continue
        twin = _equivalent(node)
        if twin is None and not node.meta.get("host") and _is_shareable(node.target):
            key = node.target, describe((node.args, node.kwargs), id), node.meta.get("stream")
            twin = seen.setdefault(key, node)
            if (
                "repeats" in node.meta
            ):  # The pass `remat` parts the two again, where XLA cannot see.
                twin.meta.setdefault("repeats", node.meta["repeats"])
        if twin is not None and twin is not node:
            twins[node] = twin
    conditions = (node for node in graph.nodes if node not in twins and has_condition(node))
    return extract(graph, outputs_of(graph), conditions)


def _is_shareable(target: Any) -> bool:
    """Most operators of our own are left alone: a barrier, say, keeps equal nodes apart."""
    plain = constant, grouped_mm_transposed, strided_read, strided_write
    return isinstance(target, (torch_private.Overload, type(len))) or target in plain
