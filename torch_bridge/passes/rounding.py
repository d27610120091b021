"""Keeps XLA from simplifying floats as if they were real numbers, where that changes much.

`x + 2**23 - 2**23` is a way to round, and `x.exp().log()` overflows; XLA would make x of both.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import barrier
from torch_bridge.ir.schemas import overloads
from torch_bridge.passes.editing import Editor, calls, dtype

aten = torch.ops.aten
_SHIFTS = [overload for name in ("add", "sub", "rsub") for overload in overloads(name)]


def _adds_number(node: Any) -> bool:
    return calls(node, *_SHIFTS) and isinstance(node.args[1], (int, float))


def keep_rounding(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Puts a barrier between two steps that XLA would cancel, as in `x.exp().log()`."""
    for node in list(graph.nodes):
        inner: Any = node.args[0] if node.args else None
        cancels = calls(node, aten.log.default) and calls(inner, aten.exp.default)
        if cancels or (
            _adds_number(node) and _adds_number(inner) and dtype(inner).is_floating_point
        ):
            edit, spec = Editor(node), inner.meta["spec"]
            node.update_arg(
                0, edit.add(operator.getitem, spec, edit.add(barrier, [spec], [inner]), 0)
            )
    return graph
