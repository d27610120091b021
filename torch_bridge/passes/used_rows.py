"""Computes only the rows that are used, as when a classifier reads one token of its last layer."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.ir.graph import Spec
from torch_bridge.passes.editing import Editor, calls, first_result, is_pointwise, shape, size

aten = torch.ops.aten


class _Part(NamedTuple):
    """An axis is read as [any, whole, inner], and only `start:stop` of `whole` is kept."""

    axis: int
    whole: int
    inner: int
    start: int
    stop: int

    def of(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        kept = sizes[self.axis] // self.whole * (self.stop - self.start)
        return (*sizes[: self.axis], kept, *sizes[self.axis + 1 :])


def _taken(node: fx.Node) -> _Part | None:
    """The part of its input that a subscript takes, if that is less than all."""
    args: Any = node.args
    if not calls(node, aten.select.int, aten.slice.Tensor) or 0 in shape(node):
        return None
    axis = args[1] % len(shape(args[0]))
    positions = range(shape(args[0])[axis])
    if calls(node, aten.select.int):
        taken = range(positions[args[2]], positions[args[2]] + 1)
    else:
        taken = positions[args[2] : args[3] : args[4]]
    if taken.step != 1 or taken == positions:
        return None
    return _Part(axis, len(positions), 1, taken.start, taken.stop)


def _before_view(node: fx.Node, part: _Part) -> _Part | None:
    stride, sizes = part.inner * math.prod(shape(node)[part.axis + 1 :]), shape(node.args[0])
    for axis, length in enumerate(sizes):
        inner, rest = divmod(stride, math.prod(sizes[axis + 1 :]))
        if inner and not rest and length % (part.whole * inner) == 0:
            return part._replace(axis=axis, inner=inner)
    return None


def _aligned(node: fx.Node, part: _Part, operand: Any) -> _Part | None:
    """The part of an operand that is broadcast against the result, or None for all of it."""
    axis = part.axis - len(shape(node)) + len(shape(operand))
    return part._replace(axis=axis) if axis >= 0 and shape(operand)[axis] > 1 else None


def _needs(node: fx.Node, part: _Part) -> dict[int, _Part | None] | None:
    """By position, the parts of its arguments from which a node gives `part`. None if none do."""
    args: Any = node.args
    if "stream" in node.meta or any(isinstance(v, fx.Node) for v in node.kwargs.values()):
        return None
    if not all(map(size, node.all_input_nodes)):
        return None
    if node.target is operator.getitem:
        alone = _is_layer_norm(args[0]) and len(args[0].users) == 1
        return {0: part} if alone and _needs(args[0], part) else None
    if _is_layer_norm(node):
        return {0: part} if part.axis < len(shape(args[0])) - len(args[1]) else None
    if not isinstance(node.meta["spec"], Spec) or not node.meta["spec"].dtype.is_floating_point:
        return None
    rank = len(shape(node))
    if is_pointwise(node):
        return {n: _aligned(node, part, x) for n, x in enumerate(args) if isinstance(x, fx.Node)}
    if calls(node, aten.view.default):
        return {0: before} if (before := _before_view(node, part)) else None
    if calls(node, aten.permute.default):
        return {0: part._replace(axis=args[1][part.axis] % rank)}
    if calls(node, aten.transpose.int):
        first, second = args[1] % rank, args[2] % rank
        return {0: part._replace(axis={first: second, second: first}.get(part.axis, part.axis))}
    if calls(node, aten.mm.default) and part.axis == 0:
        return {0: part}
    if calls(node, aten.addmm.default) and part.axis == 0:
        return {0: _aligned(node, part, args[0]), 1: part}
    if calls(node, aten.mean.dim) and args[1] and args[2]:
        return None if part.axis in [axis % rank for axis in args[1]] else {0: part}
    if calls(node, aten.scaled_dot_product_attention.default) and part.axis == rank - 2:
        mask, is_causal = args[3] and _aligned(node, part, args[3]), args[5]
        return None if is_causal else {0: _aligned(node, part, args[0]), 3: mask}
    return None


def _is_layer_norm(node: fx.Node) -> bool:
    return calls(node, aten.native_layer_norm.default) and bool(first_result(node))


def _cut(edit: Editor, node: fx.Node, part: _Part) -> fx.Node:
    sizes = shape(node)
    inner = part.inner * math.prod(sizes[part.axis + 1 :])
    folded = edit.reshape(node, (math.prod(sizes) // (part.whole * inner), part.whole, inner))
    return edit.reshape(edit.slice(folded, 1, part.start, part.stop), part.of(sizes))


def keep_used_rows(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Shrinks each node of which all users need the same part."""
    needs: dict[fx.Node, dict[int, _Part | None]] = {}
    shrunk: dict[fx.Node, _Part] = {}
    for node in reversed(graph.nodes):
        wanted = {
            needs.get(user, {}).get(position)
            for user in node.users
            for position in [n for n, x in enumerate(user.args) if x is node] or [-1]
        }
        if node.op != "call_function":
            continue
        if len(wanted) == 1 and (part := wanted.pop()) and (found := _needs(node, part)):
            needs[node], shrunk[node] = found, part
        elif taken := _taken(node):
            needs[node] = {0: taken}
    for node, parts in reversed(needs.items()):
        edit = Editor(node)
        args: Any = list(node.args)
        if node not in shrunk:
            if args[0] in shrunk:
                node.target, node.args = aten.view.default, (args[0], list(shape(node)))
            continue
        for position, part in parts.items():
            if part is not None and args[position] not in shrunk:
                args[position] = _cut(edit, args[position], part)
        specs = node.meta["spec"]
        specs = [specs] if isinstance(specs, Spec) else specs
        specs = [spec._replace(shape=shrunk[node].of(spec.shape)) for spec in specs]
        node.meta["spec"] = specs if _is_layer_norm(node) else specs[0]
        node.args = (args[0], list(shape(node))) if calls(node, aten.view.default) else tuple(args)
    return graph
