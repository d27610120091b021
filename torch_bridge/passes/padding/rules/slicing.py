"""Operators that cut, join, pad and turn an axis, and so have to know where it truly ends."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torch_bridge.ir.graph import Spec
from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic, plain
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks, wide
from torch_bridge.passes.padding.values import Padded, dims_of

aten = torch.ops.aten


def _start(p: Builder, start: Size | None, size: Size) -> Size:
    """Where a slice that is not empty begins."""
    if start is None or p.decide(start >= 0):
        return start or 0
    return plain(sympy.Max(start + size, 0))


def _place(p: Builder, index: Size, size: Size) -> Size:
    """An index that is not negative. Out of range, there has to be another trace, which raises."""
    is_from_start = p.decide(index >= 0)
    if not p.decide(index < size if is_from_start else -index <= size):
        raise Unmaskable
    return index if is_from_start else plain(index + size)


def _window(p: Builder, x: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    room = p.room(length)
    if is_symbolic(start) or is_symbolic(step):
        return p.pick(x, dim, torch.arange(room) * p.size(step) + p.size(start))
    return p.fit_axis(aten.slice(x, dim, start, start + room * step, step), dim, room)


def _placed(
    p: Builder, base: Any, part: Padded, dim: int, start: Size, step: Size, room: int
) -> Any:
    """`base`, a tensor or a number, with the true entries of `part` from `start` on."""
    length, is_tensor = part.shape[dim], isinstance(base, Tensor)
    if length == 0:
        return base if is_tensor else p.fit_axis(part.tensor, dim, room, base)
    if is_tensor and not is_symbolic(length):
        if not (is_symbolic(start) or is_symbolic(step)):
            return aten.slice_scatter(base, part.tensor, dim, start, start + length * step, step)
        places = [None] * (dim % part.ndim) + [torch.arange(length) * p.size(step) + p.size(start)]
        spec = Spec(tuple(base.shape), base.dtype)
        return p.emit(aten._unsafe_index_put.default, spec, base, places, part)
    if is_symbolic(step):
        raise Unmaskable(step)
    offsets = torch.arange(room) - p.size(start)
    places = offsets if step == 1 else offsets // step
    outside = (offsets < 0) | (places >= p.size(length))
    outside = outside if step == 1 else outside | (offsets % step != 0)
    if is_symbolic(start) or step != 1 or start < 0:
        moved = p.pick(part.tensor, dim, places)
    else:
        front = [0, 0] * (part.ndim - 1 - dim % part.ndim) + [start, 0]
        moved = aten.constant_pad_nd(part.tensor, front, 0) if start else part.tensor
        moved = p.fit_axis(moved, dim, room)
    outside = p.along(outside, dim, part.ndim)
    return (
        torch.where(outside, base, moved.to(base.dtype))
        if is_tensor
        else moved.masked_fill(outside, base)
    )


def _with_axis(x: Padded, dim: int) -> Padded:
    dim %= x.ndim + 1
    return Padded(x.tensor.unsqueeze(dim), (*x.axes[:dim], (1,), *x.axes[dim:]))


@masks("slice.Tensor", "slice_copy.Tensor", along="dim")
def _slice(p: Builder, x: Padded, dim: int, start: Any, end: Any, step: Size) -> Tensor:
    return _window(p, x.tensor, dim, _start(p, start, x.shape[dim]), p.out.shape[dim], step)


@masks("slice_scatter", along="dim")
def _slice_scatter(
    p: Builder, x: Padded, part: Padded, dim: int, start: Any, _: Any, step: Size
) -> Any:
    if part.shape[dim] == x.shape[dim]:
        return part.tensor
    return _placed(p, x.tensor, part, dim, _start(p, start, x.shape[dim]), step, p.shape[dim])


@masks("slice_backward", along="dim")
def _slice_backward(
    p: Builder, grad: Padded, sizes: Any, dim: int, start: Any, end: Any, step: Size
) -> Any:
    if grad.shape[dim] == sizes[dim]:
        return grad.tensor
    if not any(map(is_symbolic, (grad.shape[dim], sizes[dim], start, end))):
        return p.same(grad, list(p.shape), dim, start, end, step)
    return _placed(p, 0, grad, dim, _start(p, start, sizes[dim]), step, p.shape[dim])


@masks("select.int", "select_copy.int", along="dim")
def _select(p: Builder, x: Padded, dim: int, index: Size) -> Tensor:
    if not is_symbolic(place := _place(p, index, x.shape[dim])):
        return p.same(x, dim, place)
    return _window(p, x.tensor, dim, place, 1).squeeze(dim)


@masks("select_scatter", along="dim")
def _select_scatter(p: Builder, x: Padded, part: Padded, dim: int, index: Size) -> Tensor:
    place = _place(p, index, x.shape[dim])
    return _placed(p, x.tensor, _with_axis(part, dim), dim, place, 1, p.shape[dim])


@masks("select_backward", along="dim")
def _select_backward(p: Builder, grad: Padded, sizes: Any, dim: int, index: Size) -> Tensor:
    if not is_symbolic(place := _place(p, index, sizes[dim])):
        return p.same(grad, list(p.shape), dim, place)
    return _placed(p, 0, _with_axis(grad, dim), dim, place, 1, p.shape[dim])


@masks("split.Tensor", "split_with_sizes", "split_copy", "split_with_sizes_copy", along="dim")
@masks("unsafe_split", "unsafe_split_with_sizes", along="dim")
def _split(p: Builder, x: Padded, sizes: Any, dim: int) -> Any:
    lengths = [part.shape[dim] for part in p.out]
    if not any(map(is_symbolic, (x.shape[dim], *lengths))):
        return p.instead(aten.split_with_sizes.default, x, lengths, dim)
    starts = map(plain, itertools.accumulate(lengths, initial=0))
    return [_window(p, x.tensor, dim, start, length) for start, length in zip(starts, lengths)]


@masks("unbind.int", "unbind_copy.int", along="dim")
def _unbind(p: Builder, x: Padded, dim: int) -> Any:
    return p.fit_axis(x.tensor, dim, len(p.out)).unbind(dim)


masks("stack", along=())(lambda p, parts, dim: torch.stack([x.tensor for x in parts], dim))


@masks("cat.default", "prims::cat", along="dim")
def _cat(p: Builder, parts: Sequence[Padded], dim: int) -> Tensor:
    # An empty vector may join tensors of any rank.
    parts = [x for x in parts if x.ndim == len(p.shape) and x.shape[dim] != 0] or parts
    joined = torch.cat([x.tensor for x in parts], dim)
    if not any(x.varies(dim) for x in parts[:-1]):
        return joined
    places = ranks = torch.arange(p.shape[dim])
    for x, end in zip(parts[:-1], itertools.accumulate(x.shape[dim] for x in parts)):
        if x.varies(dim):
            gap = p.size(plain(x.tensor.shape[dim] - x.shape[dim]))
            places = places + (ranks >= p.size(plain(end))) * gap
    return p.pick(joined, dim, places)


def _padded_dims(named: dict[str, Any]) -> list[Size]:
    x, margins = named["self"], named["pad"]
    pairs = zip(x.shape[::-1], margins[::2], margins[1::2])
    return [n for size, *both in pairs if both != [0, 0] for n in (size, plain(size + sum(both)))]


@masks("constant_pad_nd", along=_padded_dims)
def _constant_pad(p: Builder, x: Padded, margins: Sequence[Size], value: Any) -> Tensor:
    if is_symbolic(value):
        raise Unmaskable(value)
    pairs = list(zip(range(-1, -1 - x.ndim, -1), margins[::2], margins[1::2]))
    if not any(is_symbolic(n) for d, *both in pairs if both != [0, 0] for n in (x.shape[d], *both)):
        return p.same(x, margins, value)
    for dim, before, after in pairs:
        if (before, after) != (0, 0):
            x = Padded(_placed(p, value, x, dim, before, 1, p.shape[dim]), x.axes)
    return x.tensor


@masks("flip", "prims::rev", along="dims")
def _flip(p: Builder, x: Padded, dims: Sequence[int]) -> Tensor:
    tensor = x.tensor
    for dim in dims_of(x, dims) if dims else ():
        places = p.size(x.shape[dim] - 1) - torch.arange(tensor.shape[dim])
        tensor = p.pick(tensor, dim, places) if x.varies(dim) else tensor.flip(dim)
    return tensor


@masks("roll", along="dims")
def _roll(p: Builder, x: Padded, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if not dims and x.ndim != 1:
        raise Unmaskable
    tensor = p.in_order(x).tensor if not dims else x.tensor
    for shift, dim in zip(shifts, dims or [0]):
        if x.varies(dim) or is_symbolic(shift):
            size = p.size(plain(sympy.Max(x.shape[dim], 1)))
            tensor = p.pick(tensor, dim, (torch.arange(tensor.shape[dim]) - p.size(shift)) % size)
        else:
            tensor = tensor.roll(shift, dim)
    if not dims:
        p.layouts.clear()
    return tensor


Edge = Callable[[Tensor, Any], Tensor]  # From places around an axis and its last, those inside.


def _reflected(places: Tensor, last: Any) -> Tensor:
    return last - (last - places.abs()).abs()


def _repeated(places: Tensor, last: Any) -> Tensor:
    return places.clamp(min=0).clamp(max=last)


def _sources(p: Builder, edge: Edge, size: Size, before: Size, after: Size) -> Tensor:
    largest = size if edge is _reflected else sympy.oo
    if not all(
        p.decide(margin < largest) for margin in (before, after, 0) if is_symbolic(size - margin)
    ):
        raise Unmaskable
    places = torch.arange(p.room(plain(size + before + after))) - p.size(before)
    return edge(places, p.size(plain(size - 1)))


def _edge_pad(edge: Edge, p: Builder, x: Padded, margins: Sequence[Size]) -> Tensor:
    tensor = x.tensor
    for dim, before, after in zip(range(-1, -4, -1), margins[::2], margins[1::2]):
        tensor = p.pick(tensor, dim, _sources(p, edge, x.shape[dim], before, after))
    return tensor


def _edge_pad_backward(edge: Edge, p: Builder, grad: Padded, x: Padded, margins: Any) -> Tensor:
    tensor = p.filled(grad, 0).to(wide(grad.dtype))
    for dim, before, after in zip(range(-1, -4, -1), margins[::2], margins[1::2]):
        places = _sources(p, edge, x.shape[dim], before, after)
        tensor = summed_at(p, tensor, dim, places, x.tensor.shape[dim])
    return tensor


def summed_at(p: Builder, grad: Tensor, dim: int, places: Tensor, room: int) -> Tensor:
    """The gradient of `Builder.pick`, for a gradient whose padding is zero."""
    dim %= grad.ndim
    spec = Spec((*grad.shape[:dim], room, *grad.shape[dim + 1 :]), grad.dtype)
    put, zeros = aten._unsafe_index_put.default, grad.new_zeros(spec.shape)
    return p.emit(put, spec, zeros, [None] * dim + [places], grad, True)


for _name, _edge in (("reflection", _reflected), ("replication", _repeated)):
    for _rank in (1, 2, 3):
        masks(f"{_name}_pad{_rank}d")(functools.partial(_edge_pad, _edge))
        masks(f"{_name}_pad{_rank}d_backward")(functools.partial(_edge_pad_backward, _edge))
