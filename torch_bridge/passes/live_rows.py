"""Has the products that are likely to meet padding or rows of zeros skip them.

A backward pass has such rows for the tokens that no label depends on.
"""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import pruned
from torch_bridge.ops.linear import linear
from torch_bridge.ops.live_rows import linear_of_live_rows, sum_over_live_rows
from torch_bridge.passes.editing import Editor, calls, dtype, shape
from torch_bridge.passes.partition import gradient_nodes

aten = torch.ops.aten
FEWEST_ROWS = 128
FEWEST_WEIGHTS = 2**17  # Below that, finding and gathering the rows costs what it saves.


def is_worth_it(rows: int, weights: int, kind: torch.dtype) -> bool:
    """Whether a product is large enough."""
    return rows >= FEWEST_ROWS and weights >= FEWEST_WEIGHTS and kind == torch.float32


def _without_fill(edit: Editor, node: Any, axis: int) -> tuple[fx.Node, fx.Node | None]:
    """A matrix before its padding was set to 0, and the mask, if that lies along one axis only."""
    if calls(node, aten.masked_fill.Scalar) and "fills" in node.meta and node.args[2] == 0:
        sizes = (1, *shape(node.args[1]))[-2:]
        if sizes[axis] == shape(node)[axis] and sizes[1 - axis] == 1:
            return node.args[0], edit.reshape(node.args[1], [sizes[axis]])
    return node, None


def _behind_labels(graph: fx.Graph) -> dict[fx.Node, int]:
    """The gradients that come from a loss over tokens, with the number of those."""
    found: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if calls(node, aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
            found[node] = math.prod(shape(node.args[2]))
        elif counts := [found[given] for given in node.all_input_nodes if given in found]:
            found[node] = max(counts)
    return found


def skip_dead_rows(graph: fx.Graph, weights: Container[Any]) -> fx.Graph:
    """Has the products that are likely to meet padding or rows of zeros skip them."""
    labelled, gradients = _behind_labels(graph), gradient_nodes(graph)
    for node in [node for node in graph.nodes if node.target is linear]:
        x, weight, bias, rows = node.args
        edit, spec = Editor(node), node.meta["spec"]
        left, padding = _without_fill(edit, x, 1)
        right, other = _without_fill(edit, weight, 0)
        is_alike = (padding is None) == (other is None)  # Both have the padding of the one axis.
        if calls(left, aten.t.default) and is_alike and not (rows or bias):
            count, size = shape(right)[0], math.prod(spec.shape)
            replacement: Any = sum_over_live_rows, spec, left.args[0], right, padding
        else:
            left, padding = _without_fill(edit, x, 0)
            count, size, has_zeros = shape(x)[0], math.prod(shape(weight)), x in gradients
            replacement = linear_of_live_rows, spec, left, weight, bias, rows, padding, has_zeros
        # A language model's loss leaves out each row's last token, and may have fewer rows.
        is_likely = padding is not None or count // 2 < labelled.get(node, 0) <= count
        if is_likely and is_worth_it(count, size, dtype(node)):
            node.replace_all_uses_with(edit.add(*replacement))
    return pruned(graph)
