"""What accumulation has to know of an operator."""

import operator
from typing import Any, Self

import torch
from torch import fx

from torch_bridge.capture.values import concrete
from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import Spec, constant, subgraphs
from torch_bridge.ir.schemas import schema_of
from torch_bridge.passes.editing import is_pointwise

SUM, MEAN, MAX, MIN = "sum", "mean", "max", "min"
WEIGHTED = ("nll_loss_forward", "nll_loss2d_forward")  # Their mean is over the labels that count.
_COMBINATIONS = {
    **dict.fromkeys(["sum", "nansum", "count_nonzero", "dot", "mv", "mm", "bmm"], SUM),
    **dict.fromkeys(["any", "amax", "max"], MAX),
    **dict.fromkeys(["all", "amin", "min"], MIN),
    "mean": MEAN,
}
_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill")
_INDEXED = ("index", "gather", "scatter", "take", "masked_select", "repeat_interleave")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Indivisible(Exception):
    """The whole batch's step cannot be had from its parts. It says what the loss does."""

    @classmethod
    def at(cls, node: fx.Node, action: str = "combines examples") -> Self:
        """The error for one operation."""
        return cls(f"{name(node)} at {node.meta.get('where')} {action}")


def name(node: fx.Node) -> str:
    """The operator's name, without its overload."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def named(node: fx.Node) -> dict[str, Any]:
    is_overload = isinstance(node.target, torch_private.Overload)
    return schema_of(node.target).bind(node.args, node.kwargs) if is_overload else {}


def result(node: fx.Node) -> Spec:
    """The form of a node's result, or of the first of them."""
    spec = node.meta["spec"]
    return spec if isinstance(spec, Spec) else next(item for item in spec if item)


def combination(node: fx.Node) -> str | None:
    """How the results of a reduction over each part give that over the whole."""
    if not isinstance(node.meta["spec"], Spec) and name(node) not in WEIGHTED:
        return None
    return _COMBINATIONS.get(name(node)) or {1: MEAN, 2: SUM}.get(named(node).get("reduction", 0))


def is_transparent(node: fx.Node) -> bool:
    """Whether it only rearranges a value. Which of these a call makes depends on its sizes."""
    copies = node.target is operator.getitem or name(node) in ("clone", "_unsafe_view")
    return copies or node.op == "placeholder" or getattr(node.target, "is_view", False)


def numbers(node: fx.Node) -> tuple[Any, ...]:
    """The Python numbers that it computes with, as opposed to sizes and axes."""
    if node.target is constant:
        with torch_private.no_dispatch_modes():
            return tuple(dict.fromkeys(node.args[0].flatten().tolist()))  # type: ignore[union-attr]
    kinds = (int, float) if is_pointwise(node) or name(node) in _FILLS else (float,)
    given = [*node.args, *(value for value in node.kwargs.values() if value != 1)]
    inner = (n for graph in subgraphs(node) for part in graph.nodes for n in numbers(part))
    return *(value for value in given if type(concrete(value)) in kinds), *inner


def takes_only_a_shape(node: fx.Node) -> bool:
    """Whether it makes a new tensor, with its input as a model."""
    return name(node).endswith("_like") or name(node).startswith("new_")


def values(node: fx.Node) -> list[fx.Node]:
    """The inputs that it computes with, as opposed to indices and to models for a shape."""
    inputs = node.all_input_nodes
    if takes_only_a_shape(node):
        return []
    if is_pointwise(node) or is_transparent(node) or not result(node).dtype.is_floating_point:
        return inputs
    indices = (
        (torch.int64, torch.int32) if name(node) not in ("cat", "stack", "sum", "mean") else ()
    )
    return [given for given in inputs if result(given).dtype not in indices]


def takes_indices(node: fx.Node) -> bool:
    """Whether a tensor says where its elements come from, or go."""
    return name(node).removeprefix("_unsafe_").startswith(_INDEXED)


def batch_axes(node: Any, twin: Any) -> list[int]:
    """The axes of a result that change with the batch's size."""
    mine, theirs = result(node).shape, result(twin).shape
    same_rank = len(mine) == len(theirs)
    return [axis for axis in range(len(mine)) if same_rank and mine[axis] != theirs[axis]]


def mixed_axes(node: fx.Node) -> dict[int, set[int]]:
    """For its arguments by position, the axes along which one result takes several elements."""
    first, given, kind = next(iter(node.args), None), named(node), name(node)
    if not isinstance(first, fx.Node) or not (rank := len(result(first).shape)):
        return {}
    if "attention" in kind and "key" in given:
        return {1: {len(result(given["key"]).shape) - 2}}
    if kind in _RECURRENT and "batch_first" in given:
        return {0: {int(given["batch_first"])}}
    if kind in ("convolution", "native_group_norm"):
        return {0: set(range(1 if kind == "native_group_norm" else 2, rank))}
    if "pool" in kind or "upsample" in kind:
        return {0: {rank - 2, rank - 1} - {0}}
    is_whole = kind == "slice_scatter" and result(given["src"]).shape == result(first).shape
    if is_whole or takes_indices(node) or not given.keys() & {"dim", "dims"}:
        return {}
    axes = given.get("dims", given.get("dim"))
    return {0: {axis % rank for axis in ([axes] if type(axes) is int else axes or range(rank))}}
