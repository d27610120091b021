"""Turns batch norm in eval mode into a scale and a shift, inside the convolution before it."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import pruned
from torch_bridge.passes.editing import Editor, calls, dtype, first_result, fixed_nodes, shape

aten = torch.ops.aten


def _scale_and_shift(node: fx.Node, edit: Editor) -> tuple[fx.Node, fx.Node]:
    arguments: Any = node.args
    _, weight, bias, mean, variance, _, _, eps = arguments
    scale = edit.like(aten.rsqrt.default, edit.like(aten.add.Tensor, variance, eps))
    if weight is not None:
        scale = edit.like(aten.mul.Tensor, scale, weight)
    shift = edit.like(aten.mul.Tensor, edit.like(aten.neg.default, mean), scale)
    return scale, shift if bias is None else edit.like(aten.add.Tensor, shift, bias)


def fold_batch_norm(graph: fx.Graph, weights: Container[Any]) -> fx.Graph:
    """Folds batch norm into its weights, unless they are narrow floats, which that would round."""
    fixed = fixed_nodes(graph, weights)
    for node in list(graph.nodes):
        if not calls(node, aten.native_batch_norm.default) or not (takers := first_result(node)):
            continue
        x: Any = node.args[0]
        if dtype(x).itemsize < 4 or any(dtype(n) != dtype(x) for n in node.all_input_nodes):
            continue
        edit = Editor(node)
        scale, shift = _scale_and_shift(node, edit)
        rank = len(shape(x))
        folds = calls(x, aten.convolution.default) and len(x.users) == 1 and not x.args[6]
        if folds and fixed.issuperset([*x.all_input_nodes[1:], *node.all_input_nodes[1:]]):
            source, kernel, bias, *settings = x.args
            kernel = edit.like(aten.mul.Tensor, kernel, edit.reshape(scale, _along(0, rank, scale)))
            if bias is not None:
                shift = edit.like(aten.add.Tensor, edit.like(aten.mul.Tensor, bias, scale), shift)
            result = edit.add(x.target, x.meta["spec"], source, kernel, shift, *settings)
        else:
            scale, shift = (edit.reshape(n, _along(1, rank, n)) for n in (scale, shift))
            result = edit.like(aten.add.Tensor, edit.like(aten.mul.Tensor, x, scale), shift)
        for taker in takers:
            taker.replace_all_uses_with(result)
    return pruned(graph)


def _along(axis: int, rank: int, vector: fx.Node) -> list[int]:
    return [shape(vector)[0] if position == axis else 1 for position in range(rank)]
