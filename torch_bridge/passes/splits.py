"""Follows a split of a tensor through the operators that need no exchange between devices."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.capture.values import concrete
from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import Spec
from torch_bridge.ir.schemas import schema_of

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
# Those that work element by element, and that torch does not tag so.
_ELEMENTWISE = {
    "_to_copy", "alias", "clone", "copy", "detach", "dropout", "empty_like", "expand", "bernoulli",
    "full_like", "masked_fill", "native_dropout", "ones_like", "rand_like", "zeros_like",
    "hardswish", "log_sigmoid_forward", "_prelu_kernel",
}  # fmt: skip
# Those that take packed features apart, or join them. The pieces change devices, and stay split.
_PIECES = {"slice", "split", "split_with_sizes", "cat", "glu"}
ATTENTION = ("scaled_dot_product_attention", "bmm", "baddbmm")
_OF_MATRICES = (*ATTENTION, "tril", "triu")  # They take all axes but the last two as a batch.


class Split(NamedTuple):
    """An axis that consists of `runs` equal runs, each of which is shared out among the devices."""

    axis: int
    runs: int = 1


def name_of(node: fx.Node) -> str:
    """The operator's name, without its overload."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """The shape of the result, or of the first of several. Reading it adds no guard."""
    spec = node.meta.get("spec")
    spec = spec[0] if isinstance(spec, list) and spec else spec
    return tuple(map(concrete, spec.shape)) if isinstance(spec, Spec) else ()


def carried(split: Split, source: fx.Node, node: fx.Node, shards: int) -> Split | None:
    """How `node` is split if its operand `source` is. None if it needs that operand whole."""
    before, after = shape_of(source), shape_of(node)
    if not (all(before) and all(after)):
        return None
    if name_of(node) in _RESHAPES:
        runs = math.prod(before[: split.axis]) * split.runs
        for axis, size in enumerate(after):
            if size % (runs * shards) == 0:
                return Split(axis, runs)
            if runs % size:
                return None
            runs //= size
        return None
    place = _place(split.axis, len(before), len(after), node)
    if place is None or not 0 <= place < len(after) or after[place] % (split.runs * shards):
        return None
    may_resize = name_of(node) in (*_PIECES, "getitem", *ATTENTION)  # Heads may share their keys.
    return Split(place, split.runs) if may_resize or after[place] == before[split.axis] else None


def _place(axis: int, before: int, after: int, node: fx.Node) -> int | None:
    """Where an axis of an operand is in the result, given the ranks of both."""
    name = name_of(node)
    if name == "getitem" or name in _PIECES:
        return axis
    if not isinstance(node.target, torch_private.Overload):
        return None
    if name in _ELEMENTWISE or torch.Tag.pointwise in node.target.tags:
        return axis + after - before
    given: dict[str, Any] = schema_of(node.target).bind(node.args, node.kwargs)
    if name in ("t", "transpose", "permute"):
        order = [dim % before for dim in given.get("dims", range(before))]
        if name != "permute":
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return order.index(axis)
    if mixed := 2 if name in _OF_MATRICES else len(given.get("normalized_shape", ())):
        return axis + after - before if axis < before - mixed else None
    if "indices" in given:  # A cache is written so.
        indices = given["indices"] if isinstance(given["indices"], (list, tuple)) else None
        is_free = indices is not None and (axis >= len(indices) or indices[axis] is None)
        return axis if is_free and before == after else None
    dims = given.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if not dims:
        return None
    dims = [dim % max(before, after) for dim in dims]
    if after > before:
        return axis + (dims[0] <= axis) if name == "stack" else None
    if axis in dims:
        return None
    return axis if after == before else axis - sum(dim < axis for dim in dims)
