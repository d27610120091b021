"""Convolutions and pooling. Past its true end, an axis looks like the operator's own margin."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torch_bridge.compat.torch_symbolic import FloorDiv
from torch_bridge.ir.graph import Spec
from torch_bridge.ops.windows import per_axis
from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic, plain
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import extreme, masks, wide
from torch_bridge.passes.padding.rules.reductions import require_entries
from torch_bridge.passes.padding.values import Axis, Padded, joined, size_of

aten = torch.ops.aten


def _space(p: Builder, x: Padded, rank: int) -> range:
    """The last axes of a window's input. They and those of its result are not empty."""
    dims, out = range(-rank, 0), p.out[0] if isinstance(p.out, list) else p.out
    require_entries(p, x, dims)
    if out is not None and not all(p.decide(out.shape[dim] > 0) for dim in dims):
        raise Unmaskable
    return dims


def _not_batch(named: dict[str, Any]) -> list[Size]:
    operands = (x for x in named.values() if isinstance(x, Padded))
    return [size for x in operands for size in x.shape[1:]]


@masks("convolution", along=_not_batch)
def _convolution(p: Builder, x: Padded, weight: Padded, bias: Any, *settings: Any) -> Tensor:
    if weight.varies(*range(weight.ndim)):
        raise Unmaskable(*weight.shape)
    filled = p.filled(x, 0, _space(p, x, x.ndim - 2))
    return aten.convolution(filled, weight.tensor, bias and bias.tensor, *settings)


@masks("convolution_backward", along=_not_batch)
def _convolution_backward(p: Builder, grad: Padded, x: Padded, weight: Padded, *rest: Any) -> Any:
    with p.tracer.paused():
        room = aten.convolution(x.tensor, weight.tensor, None, *rest[1:-1]).shape
    return p.same(p.fit(p.filled(grad, 0), room), p.filled(x, 0), weight, *rest)


def _patches(x: Padded | Spec, *geometry: Any) -> Axis:
    """The last axis of `im2col` of an image: a row of patches has its padding."""
    columns = zip(x.shape[-2:], *(per_axis(values, 2) for values in geometry))
    return tuple(
        plain(FloorDiv(size + 2 * margin - spread * (taps - 1) - 1, step) + 1)
        for size, taps, spread, margin, step in columns
    )


@masks("im2col")
def _im2col(p: Builder, x: Padded, *geometry: Any) -> Padded:
    columns, counts = aten.im2col(p.filled(x, 0), *geometry), _patches(x, *geometry)
    if x.varies(-3) or not all(p.decide(count > 0) for count in counts):
        raise Unmaskable
    rooms = _patches(Spec(tuple(x.tensor.shape), x.dtype), *geometry)
    if rooms != tuple(map(p.room, counts)):
        raise Unmaskable
    return Padded(columns, (*p.axes_for(p.out.shape[:-1]), joined(counts)))


@masks("col2im")
def _col2im(p: Builder, columns: Padded, size: Any, *geometry: Any) -> Tensor:
    counts = _patches(p.out, *geometry)
    if columns.varies(-2) or not p.decide(sympy.Eq(size_of(counts), columns.shape[-1])):
        raise Unmaskable
    return aten.col2im(p.filled(p.relaid(columns, -1, joined(counts)), 0), p.shape[-2:], *geometry)


def _renumbered(index: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
    """Flat places in a plane of some sizes, as those in a plane of others."""
    found, step = 0, 1
    for before, after in zip(old[:0:-1], new[:0:-1]):
        found, index, step = found + index % before * step, index // before, step * after
    return found + index * step


def _planes(p: Builder, x: Padded, rank: int) -> tuple[Any, Any] | None:
    """A plane's true sizes and those with padding, if flat places differ between the two."""
    if not x.varies(*range(1 - rank, 0)):
        return None
    return list(map(p.size, x.shape[-rank:])), x.tensor.shape[-rank:]


def _max_pool(rank: int, p: Builder, x: Padded, *geometry: Any) -> Any:
    filled = p.filled(x, extreme(x.dtype, False), _space(p, x, rank))
    values, index = p.node.target(filled, *geometry)
    planes = _planes(p, x, rank)
    return values, _renumbered(index, *planes[::-1]) if planes else index


def _max_pool_backward(rank: int, p: Builder, grad: Padded, x: Padded, *rest: Any) -> Tensor:
    """It serves the adaptive kind too: both rules read nothing but the indices."""
    index, planes = p.filled(rest[-1], 0), _planes(p, x, rank)
    index = _renumbered(index, *planes) if planes else index
    return p.same(p.filled(grad, 0), x, *rest[:-1], index)


def _divisor(p: Builder, x: Padded, pooled: Sequence[int], rank: int, *options: Any) -> Any:
    """How many entries each window averages."""
    kernel, stride, margin, _, counts_margin, given = options
    if given is not None:
        return given
    divisor: Any = 1
    columns = (per_axis(values, rank) for values in (kernel, stride or kernel, margin))
    for dim, taps, step, edge in zip(range(-rank, 0), *columns):
        starts, counted = torch.arange(pooled[dim]) * step - edge, edge * counts_margin
        ends = (starts + taps).clamp(max=p.size(x.shape[dim]) + counted)
        divisor = divisor * p.along((ends - starts.clamp(min=-counted)).clamp(min=1), dim, rank)
    return divisor


def _avg_pool(rank: int, p: Builder, x: Padded, *options: Any) -> Tensor:
    if not x.varies(*(dims := _space(p, x, rank))):
        return p.same(x, *options)
    sums = p.node.target(p.filled(x, 0, dims).to(wide(x.dtype)), *options[:-1], 1)
    divisor = _divisor(p, x, sums.shape, rank, *options)
    return torch.div(sums, divisor, rounding_mode=None if sums.is_floating_point() else "trunc")


def _avg_pool_backward(rank: int, p: Builder, grad: Padded, x: Padded, *options: Any) -> Tensor:
    if not x.varies(*range(-rank, 0)):
        return p.same(grad, x, *options)
    with p.tracer.paused():
        room = getattr(aten, f"avg_pool{rank}d")(x.tensor, *options).shape
    shares = p.fit(p.filled(grad, 0), room) / _divisor(p, x, room, rank, *options)
    return p.same(shares, x, *options[:-1], 1)


def _adaptive_windows(p: Builder, x: Padded, dim: int, count: Size) -> tuple[Tensor, Tensor]:
    """For each window a row that is true outside it, and its length as a column."""
    if is_symbolic(count):
        raise Unmaskable(count)
    size, places = p.size(x.shape[dim]), torch.arange(x.tensor.shape[dim])
    at = torch.arange(count)[:, None]
    starts, ends = at * size // count, ((at + 1) * size + count - 1) // count
    return (places < starts) | (places >= ends), ends - starts


def _adaptive_avg_pool(rank: int, p: Builder, x: Padded, counts: Any) -> Tensor:
    if not x.varies(*(dims := _space(p, x, rank))):
        return p.same(x, counts)
    y = x.tensor.to(wide(x.dtype))
    for dim in dims:
        outside, lengths = _adaptive_windows(p, x, dim, p.out.shape[dim])
        sums = torch.where(outside, 0, y.movedim(dim, -1).unsqueeze(-2)).sum(-1)
        y = (sums / lengths[:, 0]).movedim(-1, dim)
    return y


def _adaptive_avg_pool_backward(rank: int, p: Builder, grad: Padded, x: Padded) -> Tensor:
    if not x.varies(*(dims := range(-rank, 0))):
        return p.same(grad, x)
    y = grad.tensor.to(wide(grad.dtype))
    for dim in dims:
        outside, lengths = _adaptive_windows(p, x, dim, grad.shape[dim])
        y = torch.where(outside, 0, y.movedim(dim, -1).unsqueeze(-1) / lengths).sum(-2)
        y = y.movedim(-1, dim)
    return y


def _adaptive_max_pool(rank: int, p: Builder, x: Padded, counts: Any) -> Any:
    """The last axis goes first, so that a tie is won as in torch."""
    if not x.varies(*(dims := _space(p, x, rank))):
        return p.same(x, counts)
    y, index, step = x.tensor, torch.zeros_like(x.tensor, dtype=torch.long), 1
    for dim in reversed(dims):
        outside, _ = _adaptive_windows(p, x, dim, p.out[0].shape[dim])
        lowest = extreme(x.dtype, False)
        y, best = torch.where(outside, lowest, y.movedim(dim, -1).unsqueeze(-2)).max(-1)
        best = best.maximum(outside.int().argmin(-1))  # A window may hold nothing but -inf.
        index = (index.movedim(dim, -1).gather(-1, best) + best * step).movedim(-1, dim)
        y, step = y.movedim(-1, dim), step * p.size(x.shape[dim])
    return y, index


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _rank in (2, 3):
    for _name, _rule in _POOLS.items():
        masks(_name.format(_rank), along=range(-_rank, 0))(functools.partial(_rule, _rank))
