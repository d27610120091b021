"""The opt-in lower precisions: products in bfloat16, and weights in int8."""

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, pruned
from torch_bridge.ops.channels_last import convolution
from torch_bridge.ops.linear import linear, quantized_linear
from torch_bridge.passes.editing import Editor, calls, dtype, fixed_nodes, shape, size
from torch_bridge.passes.widening import from_codes

aten = torch.ops.aten
_FACTORS = {
    aten.mm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
    convolution: (0, 1),
    linear: (0, 1),
}
_WORTH_QUANTIZING = 2**16  # Bytes. Smaller weights stay in the cache anyway.
_LONGEST_SUM = 2**31 // 127**2  # More products of two int8 could overflow an int32.


def multiply_in_bfloat16(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Rounds the factors of float32 products and convolutions."""
    for node in list(graph.nodes):
        if calls(node, *_FACTORS) and dtype(node) == torch.float32:
            for position in _FACTORS[node.target]:
                rounded = Editor(node).cast(node.args[position], torch.bfloat16)
                rounded.meta["prepare"] = True
                node.update_arg(position, rounded)
    return graph


def quantize_weights(graph: fx.Graph, weights: Container[Any]) -> fx.Graph:
    """Gives large linear layers int8 weights, scaled by output."""
    fixed = fixed_nodes(graph, weights) - from_codes(graph)  # Those are quantised already.
    for node in list(graph.nodes):
        if not calls(node, linear) or dtype(node) == torch.float64:
            continue
        x, weight, bias, rows = node.args
        if weight not in fixed or size(weight) < _WORTH_QUANTIZING or shape(x)[1] > _LONGEST_SUM:
            continue
        edit = Editor(node)
        weight = edit.cast(weight if rows else edit.permute(weight, [1, 0]), torch.float32)
        column = Spec((shape(weight)[0], 1), torch.float32)
        peak = edit.add(aten.amax.default, column, edit.like(aten.abs.default, weight), [1], True)
        scale = edit.like(aten.clamp_min.default, edit.like(aten.div.Tensor, peak, 127), 1e-30)
        steps = edit.like(aten.round.default, edit.like(aten.div.Tensor, weight, scale))
        steps = edit.cast(steps, torch.int8)
        steps.meta["prepare"] = scale.meta["prepare"] = True
        node.target, node.args = quantized_linear, (x, steps, scale, bias)
    return pruned(graph)
