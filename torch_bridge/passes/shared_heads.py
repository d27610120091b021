"""Lets attention read shared key and value heads once, where the model repeats them first."""

from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import pruned, pullback
from torch_bridge.passes.editing import Editor, calls, shape

aten = torch.ops.aten


def _unrepeated(node: Any) -> fx.Node | None:
    """The [batch, heads, 1, length, width] that was expanded and flattened into this node."""
    if not calls(node, aten.view.default) or not calls(
        expanded := node.args[0], aten.expand.default
    ):
        return None
    source = expanded.args[0]
    if len(shape(source)) != 5:
        return None
    batch, heads, one, *rest = shape(source)
    copies = shape(expanded)[2]
    repeats = one == 1 and shape(expanded) == (batch, heads, copies, *rest)
    return source if repeats and shape(node) == (batch, heads * copies, *rest) else None


def share_heads(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Gives attention the shared heads of its keys and values, in the place of their copies."""
    for node in list(graph.nodes):
        if not calls(node, aten.scaled_dot_product_attention.default):
            continue
        query, key, value = node.args[:3]
        if any(user.target is pullback for user in key.users):  # The two share their forward pass.
            continue
        sources: Any = _unrepeated(key), _unrepeated(value)
        same_heads = shape(query)[:-2] == shape(key)[:-2] == shape(value)[:-2]
        if all(sources) and same_heads and shape(sources[0])[1] == shape(sources[1])[1]:
            for position, source in enumerate(sources, 1):
                sizes = (*shape(source)[:2], *shape(source)[3:])
                node.update_arg(position, Editor(node).reshape(source, sizes))
            node.update_kwarg("enable_gqa", True)
    return pruned(graph)
