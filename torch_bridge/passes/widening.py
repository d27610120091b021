"""Keeps quantised weights narrow until the product that needs them.

Nothing but a weight's own parts goes into its float copy. So XLA may make all the copies first, or
before a loop, and keeps each from the forward pass for the backward pass.
"""

import operator
from typing import Any

from torch import fx

from torch_bridge.capture.backward import COTANGENT
from torch_bridge.ir.dtypes import is_code
from torch_bridge.ir.graph import add_node, ancestors, constant, inputs_of
from torch_bridge.ops.channels_last import convolution
from torch_bridge.ops.layouts import laid_out
from torch_bridge.ops.linear import linear
from torch_bridge.ops.quantized import together
from torch_bridge.passes.editing import Editor, calls, dtype, is_pointwise
from torch_bridge.passes.masks import kind

# By an operator's name, the places of its factors.
_FACTORS = {
    **dict.fromkeys(["mm", "bmm", "mv", "convolution", "_grouped_mm", "embedding"], (0, 1)),
    **dict.fromkeys(["_int_mm", "_scaled_mm", "_weight_int8pack_mm"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], (1, 2)),
    "convolution_backward": (0, 2),
}
_ARRANGING = """
    __and__ __lshift__ __or__ __rshift__ _unsafe_view arange cat clone constant_pad_nd copy empty
    empty_like empty_strided full gather index index_select new_empty new_zeros repeat scalar_tensor
    select_scatter slice_scatter stack zeros
"""
_UNPACKING = frozenset(_ARRANGING.split())
_PLAIN = (operator.getitem, constant, laid_out)
_PLACE = ("block", "repeats", "after", "late")  # In a backward pass, a copy has its product's.


def _unpacks(node: fx.Node) -> bool:
    """Whether a node may be a step from a weight's parts to its values."""
    if node.op == "placeholder":
        source = node.meta["source"]
        return not (isinstance(source, tuple) and source[0] == COTANGENT)
    if node.op != "call_function" or not node.meta.keys().isdisjoint(("stream", "host", "guess")):
        return False
    is_view = getattr(node.target, "is_view", False) or node.target in _PLAIN
    return is_view or is_pointwise(node) or kind(node) in _UNPACKING


def from_codes(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that may hold a quantised weight, and the nodes that are computed from them."""
    found = {node for node in inputs_of(graph) if is_code(dtype(node))}
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def widened_factors(graph: fx.Graph) -> list[tuple[fx.Node, int, int]]:
    """Each product of a quantised weight, with the places of that and of its activation."""
    coded, early, found = from_codes(graph), set[fx.Node](), []
    for node in graph.nodes if coded else ():
        if early.issuperset(node.all_input_nodes) and _unpacks(node):
            early.add(node)
        elif places := (0, 1) if calls(node, linear, convolution) else _FACTORS.get(kind(node)):
            for weight, other in (places, places[::-1]):
                is_late = node.args[other] not in early or (kind(node), other) == ("embedding", 1)
                if node.args[weight] in early and node.args[weight] in coded and is_late:
                    found.append((node, weight, other))
    return found


def widen_late(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Has each product make its own float copy of a quantised weight, once its input is there."""
    coded, replaced = from_codes(graph), set[fx.Node]()
    for product, weight, other in widened_factors(graph):
        factor: Any = product.args[weight]
        steps = sorted(ancestors([factor], lambda node: node not in coded) & coded)
        _repeat(steps, product, weight, other)
        replaced.update(steps)
    for node in sorted(replaced, reverse=True):
        if not node.users:  # Its copies have its checks.
            graph.erase_node(node)
    return graph


def _repeat(steps: list[fx.Node], product: Any, weight: int, other: int) -> None:
    held = [product.args[other], *(node for node in steps if node.op == "placeholder")]
    edit, specs = Editor(product), [node.meta["spec"] for node in held]
    place = {key: product.meta[key] for key in _PLACE if key in product.meta}
    edit.origin |= place
    wait = edit.add(together, specs, held)
    activation, *parts = (edit.add(operator.getitem, x, wait, n) for n, x in enumerate(specs))
    copies = dict(zip(held[1:], parts))
    with product.graph.inserting_before(product):
        for node in (node for node in steps if node not in copies):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            meta = {key: value for key, value in node.meta.items() if key not in _PLACE}
            copies[node] = add_node(product.graph, node.target, args, kwargs, **meta | place)
    product.update_arg(other, activation)
    product.update_arg(weight, copies[product.args[weight]])
