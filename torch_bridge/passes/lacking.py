"""Sends to the host what a platform cannot compute."""

from typing import Any

from torch import fx

from torch_bridge.ir.graph import pruned, subgraphs
from torch_bridge.ir.schemas import name_of
from torch_bridge.passes.editing import calls, dtype
from torch_bridge.targets import Target


def _is_lacking(node: fx.Node, target: Target) -> bool:
    if node.op != "call_function" or not calls(node, node.target):
        return False
    dtypes = target.lacks.get(name_of(node.target).removeprefix("aten.").partition(".")[0], ())
    return bool(dtypes) and str(dtype(node.args[0])).removeprefix("torch.") in dtypes


def _has_lacking(graph: fx.Graph, target: Target) -> bool:
    return any(
        _is_lacking(node, target) or any(_has_lacking(inner, target) for inner in subgraphs(node))
        for node in graph.nodes
    )


def with_lacking_on_host(graph: fx.Graph, target: Target) -> fx.Graph:
    """The graph, or a copy in which the operators that the target lacks run in PyTorch."""
    if not target.lacks or not _has_lacking(graph, target):
        return graph

    def inner(argument: Any) -> Any:
        is_graph = isinstance(argument, fx.Graph)
        return with_lacking_on_host(argument, target) if is_graph else argument

    graph = pruned(graph)
    for node in graph.nodes:
        if _is_lacking(node, target):
            node.meta["host"] = True
        elif subgraphs(node):
            node.args = fx.node.map_aggregate(node.args, inner)
    return graph
