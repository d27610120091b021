"""Joins matrix products that share their input, and stores weights as their product wants them."""

import collections
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, pruned
from torch_bridge.ops.linear import linear
from torch_bridge.passes.editing import Editor, calls, dtype, fixed_nodes, shape, size
from torch_bridge.targets import Target

aten = torch.ops.aten
_WORTH_PREPARING = 2**16  # Bytes. Smaller weights are read in place: they stay in the cache.
_FEW_ROWS = 16  # With more, a product keeps the threads busy, and joining gains nothing.


def _as_linear(node: fx.Node) -> tuple[Any, Any, Any, bool] | None:
    """The input, weight and bias of a product, and whether the weight is [out, in]."""
    args: Any = node.args
    if calls(node, aten.mm.default):
        bias, (x, weight) = None, args
    elif calls(node, aten.addmm.default) and node.kwargs == {"beta": 1, "alpha": 1}:
        bias, x, weight = args
        if shape(bias) != shape(node)[1:]:
            return None
    else:
        return None
    if not dtype(node).is_floating_point or 0 in (*shape(x), *shape(weight)):
        return None
    rows = calls(weight, aten.t.default)
    return x, weight.args[0] if rows else weight, bias, rows


def _tables(graph: fx.Graph) -> set[fx.Node]:
    """Weights that are also looked up, such as tied embeddings. A second copy would be large."""
    return {node.args[0] for node in graph.nodes if calls(node, aten.embedding.default)}  # type: ignore[misc]


def prepare_products(graph: fx.Graph, weights: Container[Any], target: Target) -> fx.Graph:
    """Joins products that share their input, and stores weights as their product wants them."""
    fixed, tables = fixed_nodes(graph, weights), _tables(graph)
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if node in fixed or (parts := _as_linear(node)) is None:
            continue
        x, weight, bias, rows = parts
        ours = weight.op == "placeholder" and (bias is None or bias.op == "placeholder")
        ours = ours and fixed.issuperset([weight, bias or weight]) and weight not in tables
        ours = ours and size(weight) >= _WORTH_PREPARING
        joins = ours and shape(x)[0] <= _FEW_ROWS and not target.is_native(dtype(x))
        key = (x, bias is None, rows) if joins else node
        groups[key].append((node, *parts, ours))
    for members in groups.values():
        _replace(members)
    return pruned(graph)


def _replace(members: list[Any]) -> None:
    nodes, inputs, kernels, biases, (rows, *_), (ours, *_) = zip(*members)
    edit, x, weight, bias = Editor(nodes[0]), inputs[0], kernels[0], biases[0]
    if len(nodes) > 1:
        weight = edit.concatenate(kernels, 0 if rows else 1)
        bias = bias and edit.concatenate(biases, 0)
        weight.meta["prepare"] = True
    if ours and not rows:
        weight, rows = edit.permute(weight, [1, 0]), True
        weight.meta["prepare"] = True
    width = shape(weight)[0 if rows else 1]
    joined = edit.add(linear, Spec((shape(x)[0], width), dtype(x)), x, weight, bias, rows)
    start = 0
    for node in nodes:
        stop = start + shape(node)[1]
        node.replace_all_uses_with(edit.slice(joined, 1, start, stop) if len(nodes) > 1 else joined)
        start = stop
