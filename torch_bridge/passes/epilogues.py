"""Joins each matrix product with the elementwise operators that follow it."""

import heapq
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, add_input, add_node, inputs_of, pruned
from torch_bridge.ir.schemas import overloads
from torch_bridge.ops.fused_product import fused_product
from torch_bridge.passes.editing import Editor, calls, shape

aten = torch.ops.aten
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_NAMES = """
    _to_copy abs add addcdiv addcmul alias clamp clamp_max clamp_min clone cos detach div.Scalar
    div.Tensor elu erf exp ge gelu gelu_backward gt hardsigmoid hardswish hardtanh le leaky_relu
    lerp log log1p lt masked_fill maximum minimum mish mul neg pow.Tensor_Scalar reciprocal relu
    rsqrt rsub sigmoid sigmoid_backward silu silu_backward sin softplus sqrt sub tanh tanh_backward
    threshold threshold_backward where.self
"""
_ELEMENTWISE = {overload for name in _NAMES.split() for overload in overloads(name)}


def fuse_epilogues(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Makes each product, with the elementwise work after it, one `fused_product`."""
    for product in [node for node in graph.nodes if _is_product(node)]:
        _fuse(product, _chain(product))
    return pruned(graph)


def _is_plain(node: fx.Node) -> bool:
    """Whether a node has our rule, and it and its inputs are floats or masks, none empty."""
    specs = [each.meta.get("spec") for each in (node, *node.all_input_nodes)]
    dtypes = (*_FLOATS, torch.bool)
    return calls(node, node.target) and all(
        isinstance(spec, Spec) and spec.dtype in dtypes and 0 not in spec.shape for spec in specs
    )


def _is_product(node: fx.Node) -> bool:
    unscaled = all(node.kwargs.get(name, 1) == 1 for name in ("alpha", "beta"))
    known = node.target in (aten.mm.default, aten.addmm.default)
    return known and unscaled and _is_plain(node) and node.meta["spec"].dtype in _FLOATS


def _as_matrix(sizes: Sequence[int], within: Sequence[int]) -> tuple[int, int] | None:
    """The shape of an operand once the leading axes of its user are one, if it has such a shape."""
    *leading, columns = (1,) * (len(within) - len(sizes)) + tuple(sizes)
    rows = math.prod(leading)
    return (rows, columns) if rows in (1, math.prod(within[:-1])) else None


def _joins(node: fx.Node, chain: Sequence[fx.Node]) -> bool:
    """Every member has the product's elements, in the product's order."""
    if (node.target not in _ELEMENTWISE and node.target not in _RESHAPES) or not _is_plain(node):
        return False
    sizes, (rows, columns) = shape(node), shape(chain[0])
    if sizes[-1:] != (columns,) or math.prod(sizes[:-1]) != rows:
        return False
    return node.target in _RESHAPES or all(
        _as_matrix(shape(given), sizes) for given in node.all_input_nodes
    )


def _chain(product: fx.Node) -> list[fx.Node]:
    """The product and what follows it, up to the first user that has to stay outside.

    The fused node takes the place of the last member. So all that it needs comes before it, and
    all that needs it comes after.
    """
    chain, waiting = [product], sorted(product.users)
    while waiting:
        node = heapq.heappop(waiting)
        if node is chain[-1]:
            continue
        if not _joins(node, chain):
            break
        chain.append(node)
        for user in node.users:
            heapq.heappush(waiting, user)
    return chain


def _untransposed(factor: Any, axis: int) -> tuple[fx.Node, int]:
    """A factor as it lies in memory, and its axis that is summed over."""
    while calls(factor, aten.t.default):
        factor, axis = factor.args[0], 1 - axis
    return factor, axis


class _Epilogue:
    """A chain as a graph of matrices, and the outer nodes that it takes as operands."""

    def __init__(self, chain: Sequence[fx.Node]) -> None:
        product, *members = chain
        self.graph, self.shape = fx.Graph(), shape(product)
        self.operands: dict[fx.Node, fx.Node] = {}
        self.copies: dict[fx.Node, fx.Node] = {}
        value = add_input(self.graph, 0, Spec(self.shape, torch.float32))
        if product.target is aten.addmm.default:
            bias = self._input(product.args[0], product)
            value = self._add(aten.add.Tensor, (value, bias), {"alpha": 1}, torch.float32)
        dtype = product.meta["spec"].dtype
        self.copies[product] = self._add(aten._to_copy.default, (value,), {"dtype": dtype}, dtype)
        for node in members:
            self.copies[node] = self._copy(node)

    def _add(self, target: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> fx.Node:
        return add_node(self.graph, target, args, kwargs, spec=Spec(self.shape, dtype))

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.target in _RESHAPES:
            return self._input(node.args[0], node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda given: self._input(given, node))
        return self._add(node.target, args, kwargs, node.meta["spec"].dtype)

    def _input(self, given: Any, user: fx.Node) -> fx.Node:
        if given in self.copies:
            return self.copies[given]
        if given not in self.operands:
            sizes = _as_matrix(shape(given), shape(user))
            assert sizes is not None
            with self.graph.inserting_after(inputs_of(self.graph)[-1]):
                spec = Spec(sizes, given.meta["spec"].dtype)
                self.operands[given] = add_input(self.graph, len(self.operands) + 1, spec)
        return self.operands[given]


def _fuse(product: fx.Node, chain: Sequence[fx.Node]) -> None:
    graph, epilogue = product.graph, _Epilogue(chain)
    needed = [node for node in chain if any(user not in epilogue.copies for user in node.users)]
    results = list(dict.fromkeys(epilogue.copies[node] for node in needed))
    if not results:
        return
    epilogue.graph.output(results)
    (left, first), (right, second) = map(_untransposed, product.args[-2:], (1, 0))
    edit, specs = Editor(chain[-1]), [result.meta["spec"] for result in results]
    operands = [edit.reshape(outer, shape(inner)) for outer, inner in epilogue.operands.items()]
    fused = edit.add(fused_product, specs, left, right, (first, second), epilogue.graph, operands)
    fused.meta.update(Editor(product).origin)
    for node in needed:
        number = results.index(epilogue.copies[node])
        part = edit.add(operator.getitem, specs[number], fused, number)
        node.replace_all_uses_with(edit.reshape(part, shape(node)))
    for node in reversed(chain):
        graph.erase_node(node)
