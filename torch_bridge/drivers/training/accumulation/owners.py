"""Follows which part each element of the whole batch's graph belongs to.

Shapes cannot tell `x[::2] - x[1::2]`, which stays within the parts, from the difference of the
batch's two halves. A node's owners are the numbers of the parts, in a tensor that broadcasts to the
node's shape and has at most one long axis. They are lost behind an index that depends on data.
"""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from torch_bridge.capture.values import Evaluator, concrete, depends_on_data
from torch_bridge.drivers.training.accumulation import operators
from torch_bridge.drivers.training.accumulation.operators import Indivisible, name, result
from torch_bridge.ir.graph import ancestors
from torch_bridge.passes.editing import is_pointwise

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "clone", "view_as_real", "view_as_complex")
_MOVES = (
    "alias", "detach", "expand", "narrow", "permute", "select", "slice", "split",
    "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze",
)  # fmt: skip


def _shape(node: Any) -> tuple[int, ...]:
    """In a graph with symbolic sizes, owners are followed at those of the captured call."""
    return tuple(map(concrete, result(node).shape))


def require_apart(
    loss: Collection[fx.Node], twins: Mapping[fx.Node, fx.Node], reductions: Collection[fx.Node],
    split: Collection[int], parts: int,
) -> None:  # fmt: skip
    """Raise if a node takes elements of several parts, or a reduction favours a part."""
    owners: dict[fx.Node, Any] = {}
    for node in sorted(ancestors(loss, lambda _: False)):
        known = {x: owners[x] for x in node.all_input_nodes if owners.get(x) is not None}
        if node.meta.get("source") in split:
            shape = _shape(node)
            owners[node] = _along(torch.arange(shape[0]) // (shape[0] // parts), 0, len(shape))
        elif known and not operators.takes_only_a_shape(node):
            if node in twins and not is_pointwise(node) and node not in reductions:
                _require_on_batch_axes(node, twins[node], known)
            if node not in reductions:
                owners[node] = _follow(node, twins.get(node), known)
                continue
            counts = (x.flatten().bincount(minlength=parts) for x in known.values())
            if any(len(count.unique()) > 1 for count in counts):
                raise Indivisible.at(node, "takes more from one part than from another")
            _require_equal(node, [x.flatten() for x in known.values()])


def _require_on_batch_axes(node: fx.Node, twin: fx.Node, known: Mapping[fx.Node, Any]) -> None:
    """An axis that keeps its size for a part may be mixed, so parts must not lie along it."""
    if len(node.all_input_nodes) == len(twin.all_input_nodes):
        for mine, theirs in zip(node.all_input_nodes, twin.all_input_nodes):
            axis = _long_axis(known[mine]) if mine in known else None
            if axis is not None and axis not in operators.batch_axes(mine, theirs):
                raise Indivisible.at(node)


def _require_equal(node: fx.Node, rows: Sequence[torch.Tensor]) -> None:
    longest = max(rows, key=len)
    if any(len(row) in (1, len(longest)) and (row != longest).any() for row in rows):
        raise Indivisible.at(node)


def _follow(node: fx.Node, twin: fx.Node | None, known: Mapping[fx.Node, Any]) -> Any:
    first: Any = node.args[0]
    shape, given = _shape(node), list(known.values())
    if node.target is operator.getitem:
        if isinstance(given[0], list):
            return given[0][node.args[1]]  # type: ignore[index]
        return given[0] if shape == _shape(first) else None
    if name(node) in _RESHAPES:
        return _reshaped(node, given[0])
    if name(node) in _MOVES:
        whole = given[0].expand(_shape(first))
        moved = node.target(whole, *map_aggregate(node.args[1:], concrete), **node.kwargs)  # type: ignore[operator]
        return _thin(moved) if isinstance(moved, torch.Tensor) else [*map(_thin, moved)]
    if name(node) in ("cat", "stack") and (joined := _joined(node, known)) is not None:
        return joined
    if is_pointwise(node):
        if any((x != given[0]).any() for x in given[1:]):
            raise Indivisible.at(node)
        widest = max(given, key=torch.numel)
        return widest.reshape((1,) * (len(shape) - widest.ndim) + widest.shape)
    if operators.takes_indices(node):
        row = _picked(node, known[first]) if first in known else None
    else:
        _require_equal(node, [x.flatten() for x in given])
        row = max(given, key=torch.numel).flatten()
    if row is None or len(row) == 1:
        return row if row is None else row.reshape([1] * len(shape))
    axes = operators.batch_axes(node, twin) if twin else []
    return _along(row, axes[0], len(shape)) if [shape[a] for a in axes] == [len(row)] else None


def _picked(node: fx.Node, owners: torch.Tensor) -> torch.Tensor | None:
    """The owners of what an index picks along their axis, if it is the same on every step."""
    axis, given, row = _long_axis(owners), operators.named(node), owners.flatten()
    if name(node) == "index" and axis is not None:
        indices = given["indices"]
        if any(x is not None and result(x).dtype is torch.bool for x in indices):
            return None
        index = indices[axis] if axis < len(indices) else None
    elif name(node) in ("index_select", "gather") and axis is not None:
        index = given["index"] if given["dim"] % owners.ndim == axis else None
    else:
        return None
    if index is None:
        return row
    return None if depends_on_data(index) else row[Evaluator(None, None)(index, "").cpu().flatten()]


def _long_axis(owners: torch.Tensor) -> int | None:
    return next((axis for axis, size in enumerate(owners.shape) if size > 1), None)


def _along(row: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    return _thin(row.reshape([-1 if n == axis else 1 for n in range(rank)]))


def _thin(owners: torch.Tensor) -> Any:
    """Without the axes along which nothing changes."""
    if not owners.numel():
        return None
    owners = owners[tuple(slice(None if stride else 1) for stride in owners.stride())]
    return owners if len(owners.unique()) > 1 else owners.flatten()[0].reshape([1] * owners.ndim)


def _reshaped(node: Any, owners: torch.Tensor) -> Any:
    row, old, new = owners.flatten(), _shape(node.args[0]), _shape(node)
    if len(row) == 1:
        return row.reshape([1] * len(new))
    if math.prod(old) != math.prod(new):
        return None
    stride, count = math.prod(old[owners.shape.index(len(row)) + 1 :]), len(row)
    run = math.gcd(count, *(row.diff().nonzero().flatten() + 1).tolist())
    periods = (n for n in range(run, count + 1, run) if count % n == 0)
    period = next(n for n in periods if (row.view(-1, n) == row[:n]).all())
    for axis, size in enumerate(new):
        step = math.prod(new[axis + 1 :])
        if stride * run % step == 0 and step * size % (stride * period) == 0:
            return _along(row[torch.arange(size) * step // stride % count], axis, len(new))
    raise Indivisible.at(node, "spreads the batch over two axes")


def _joined(node: Any, owners: Any) -> Any:
    """The owners of tensors that are put end to end along the axis of their parts."""
    rank, pieces = len(_shape(node)), []
    axis = operators.named(node)["dim"] % rank
    for given in node.args[0]:
        piece = owners.get(given)
        if piece is not None and name(node) == "stack":
            piece = piece.unsqueeze(axis)
        if piece is None or piece.ndim != rank or piece.numel() != piece.shape[axis]:
            return None
        length = _shape(given)[axis] if name(node) == "cat" else 1
        pieces.append(piece.flatten().expand(length))
    return _along(torch.cat(pieces), axis, rank)
