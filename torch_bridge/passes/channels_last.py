"""Carries the channels-last layout from one convolution to the next."""

import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, pruned
from torch_bridge.ir.schemas import overloads
from torch_bridge.ops.channels_last import group_norm, max_pool, per_channel
from torch_bridge.ops.convolution import keeps_kernel
from torch_bridge.ops.windows import FEW_TAPS, per_axis
from torch_bridge.passes.convolutions import convolve, convolve_natively
from torch_bridge.passes.editing import (
    Editor,
    calls,
    dtype,
    first_result,
    fixed_nodes,
    is_pointwise,
    named,
    shape,
)
from torch_bridge.targets import Target

aten = torch.ops.aten
_PER_CHANNEL = [
    overload
    for name in (
        "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d",
        "upsample_bilinear2d", "reflection_pad2d", "replication_pad2d",
    )
    for overload in overloads(name)
]  # fmt: skip
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _turned(spec: Spec) -> Spec:
    return Spec(tuple(spec.shape[axis] for axis in _to_last(len(spec.shape))), spec.dtype)


class _Rewriter:
    def __init__(self, fixed: set[fx.Node], target: Target) -> None:
        self._fixed, self._target = fixed, target
        self._last: dict[fx.Node, fx.Node] = {}  # Nodes that are a permutation of one of these.

    def visit(self, node: fx.Node) -> None:
        edit = Editor(node)
        if self._over_space(node, edit) or self._is_last_inside(node):
            return
        takers = [node] if isinstance(node.meta["spec"], Spec) else first_result(node)
        if not takers or not calls(node, node.target) or "stream" in node.meta:
            return
        spec = takers[0].meta["spec"]
        if not isinstance(spec, Spec) or len(spec.shape) < 3 or 0 in spec.shape:
            return
        result = self._rewritten(node, edit, _turned(spec))
        if result is not None:
            restored = edit.permute(result, _to_first(len(spec.shape)))
            self._last[restored] = result
            for taker in takers:
                taker.replace_all_uses_with(restored)

    def _over_space(self, node: fx.Node, edit: Editor) -> bool:
        """Rewrite a reduction of all of space, as in batch norm, whose result needs no layout."""
        given = named(node) if calls(node, *_REDUCTIONS, aten.var_mean.correction) else {}
        if (x := self._last.get(given.pop("self", None))) is None or not given["dim"]:
            return False
        rank, spec = len(shape(x)), node.meta["spec"]
        kept = sorted(set(range(rank)) - {dim % rank for dim in given["dim"]})
        if max(kept, default=0) > 1:
            return False
        given |= {"dim": [_to_first(rank)[dim] for dim in given["dim"]], "keepdim": False}
        sizes = tuple(shape(x)[-axis] for axis in kept)
        if isinstance(spec, Spec):
            pairs = [(node, edit.add(node.target, Spec(sizes, spec.dtype), x, **given))]
        else:
            both = edit.add(node.target, [Spec(sizes, one.dtype) for one in spec], x, **given)
            pairs = [
                (user, edit.add(user.target, Spec(sizes, dtype(user)), both, user.args[1]))
                for user in node.users
            ]
        for old, new in pairs:
            old.replace_all_uses_with(edit.reshape(new, shape(old)))
        return True

    def _is_last_inside(self, node: fx.Node) -> bool:
        """Take up the layout after an operator whose rule computes in it. The transposes cancel."""
        if calls(node, aten.convolution.default) and node.args[6]:
            takers = [node]
        elif calls(node, aten.convolution_backward.default):
            takers = [user for user in node.users if user.args[1] == 0]
        else:
            return False
        for taker in takers:
            users, rank, edit = list(taker.users), len(shape(taker)), Editor(taker.next, node)
            result = edit.permute(taker, _to_last(rank))
            restored = edit.permute(result, _to_first(rank))
            self._last[restored] = result
            for user in users:
                user.replace_input_with(taker, restored)
        return True

    def _operand(self, edit: Editor, node: fx.Node, rank: int) -> fx.Node:
        if not shape(node):
            return node
        if node in self._last and len(shape(node)) == rank:
            return self._last[node]
        full = edit.reshape(node, [1] * (rank - len(shape(node))) + list(shape(node)))
        return edit.permute(full, _to_last(rank))

    def _rewritten(self, node: fx.Node, edit: Editor, spec: Spec) -> fx.Node | None:
        rank = len(spec.shape)
        args: Any = node.args
        if calls(node, aten.convolution.default) and not args[6] and 0 not in shape(args[0]):
            places, is_native = math.prod(spec.shape[:-1]), self._target.is_native(spec.dtype)
            is_free = is_native or args[1] in self._fixed  # To rearrange the kernel.
            if not is_free and keeps_kernel(shape(args[1]), places, args[8]):
                return None
            given: Any = spec, self._operand(edit, args[0], rank), *args[1:]
            if is_native:
                return convolve_natively(edit, args[1] in self._fixed, *given)
            return convolve(edit, *given)
        if not any(n in self._last and len(shape(n)) == rank for n in node.all_input_nodes):
            return None
        if is_pointwise(node):
            args, kwargs = fx.map_arg((args, node.kwargs), lambda n: self._operand(edit, n, rank))
            return edit.add(node.target, spec, *args, **kwargs)
        position = _to_first(rank)
        if calls(node, aten.cat.default) and all(len(shape(n)) == rank for n in args[0]):
            parts = [self._operand(edit, part, rank) for part in args[0]]
            return edit.add(node.target, spec, parts, position[args[1]])
        if not isinstance(args[0], fx.Node) or (x := self._last.get(args[0])) is None:
            return None
        if calls(node, aten.slice.Tensor):
            return edit.add(node.target, spec, x, position[args[1]], *args[2:])
        if calls(node, *_REDUCTIONS) and args[1] and args[2]:
            return edit.add(
                node.target, spec, x, [position[d] for d in args[1]], True, **node.kwargs
            )
        if calls(node, aten.constant_pad_nd.default) and len(args[1]) <= 2 * (rank - 2):
            return edit.add(node.target, spec, x, [0, 0, *args[1]], args[2])
        if calls(node, aten.native_group_norm.default):
            return edit.add(group_norm, spec, x, args[1], args[2], args[6], args[7])
        if calls(node, aten.max_pool2d_with_indices.default) and rank == 4 and not args[5]:
            window = [per_axis(v, 2) for v in (args[1], args[2] or args[1], *args[3:5])]
            if dtype(x).is_floating_point and math.prod(window[0]) <= FEW_TAPS:
                return edit.add(max_pool, spec, x, *window)
        if calls(node, *_PER_CHANNEL) and rank == 4 and dtype(x).is_floating_point:
            results = 1 if isinstance(node.meta["spec"], Spec) else 2
            return edit.add(per_channel, spec, x, node.target, list(args[1:]), results)
        return None


def channels_last(graph: fx.Graph, weights: Container[Any], target: Target) -> fx.Graph:
    """Keeps images channels-last from one convolution to the next."""
    rewriter = _Rewriter(fixed_nodes(graph, weights), target)
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target is not operator.getitem:
            rewriter.visit(node)
    return pruned(graph)
