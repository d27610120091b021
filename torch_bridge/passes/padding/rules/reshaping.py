"""Operators that rearrange axes and leave the entries where they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks
from torch_bridge.passes.padding.values import Axis, Padded, joined, quotient, size_of

_RESHAPES = """
    view.default view_copy.default _reshape_alias _reshape_alias_copy _unsafe_view _reshape_copy
    squeeze squeeze_copy unsqueeze unsqueeze_copy prims::collapse prims::collapse_view
    prims::reshape prims::split_dim prims::squeeze
"""


def _regrouped(p: Builder, axes: Sequence[Axis], shape: Sequence[Size]) -> list[Axis] | None:
    """Axes of another shape over the same places, if the factors can be dealt out so."""
    factors = list(joined(factor for axis in axes for factor in axis))
    found = []
    for size in shape:
        taken = []
        while size != 1:
            first = factors.pop(0) if factors else None
            if first is not None and (rest := quotient(size, first)) is not None:
                taken.append(first)
                size = rest
            elif first is not None and type(rest := quotient(first, size)) is int:
                taken.append(size)
                factors[:0], size = [rest], 1
            else:
                return None
        found.append(joined(taken))
    lengths = [p.length(tuple(n for axis in some for n in axis)) for some in (axes, found)]
    return found if lengths[0] == lengths[1] and size_of(tuple(factors)) == 1 else None


def reshaped(p: Builder, x: Padded, shape: Sequence[Size]) -> Padded:
    """A tensor in another true shape. Entries move only if padding is in their way."""
    shape = tuple(shape)
    if 0 in shape or 0 in x.shape:
        return Padded(x.tensor.new_zeros(list(map(p.room, shape))), tuple((n,) for n in shape))
    old, new = list(x.axes), list(shape)
    front: list[Axis] = []
    back: list[Axis] = []
    for end, kept in ((0, front), (-1, back)):
        while old and new and size_of(old[end]) == new[end]:
            kept.append(old.pop(end))
            new.pop(end)
    if (middle := _regrouped(p, old, new)) is None:
        middle, merged = [(size,) for size in new], (*front, joined(sum(old, ())), *back[::-1])
        x = Padded(x.tensor.reshape(list(map(p.length, merged))), merged)
        x = p.relaid(x, len(front), joined(new))
    axes = (*front, *middle, *back[::-1])
    return Padded(x.tensor.reshape(list(map(p.length, axes))), axes)


def flattened(p: Builder, x: Padded) -> Padded:
    """A tensor as one axis, which is in order."""
    return p.in_order(reshaped(p, x, [size_of(x.shape)]))


def _as_it_lies(p: Builder, x: Padded, *args: Any, **kwargs: Any) -> Any:
    return p.same(x, *args, **kwargs)


masks(*_RESHAPES.split(), along=())(lambda p, x, *args: reshaped(p, x, p.out.shape))
masks("permute", "permute_copy", "transpose.int", "transpose_copy.int", along=())(_as_it_lies)
masks("t", "t_copy", "prims::transpose", along=())(_as_it_lies)
masks("view_as_real", "view_as_complex", along=())(_as_it_lies)
masks("view_as_real_copy", "view_as_complex_copy", along=())(_as_it_lies)
masks("view.dtype", "view_copy.dtype", along=[-1])(_as_it_lies)


@masks("expand", "expand_copy", along=())
def _expand(p: Builder, x: Padded, size: Any, *, implicit: bool) -> Tensor:
    for size, wanted, length in zip(x.shape[::-1], p.out.shape[::-1], x.tensor.shape[::-1]):
        if length != 1 and p.bounds.hint(size) != p.bounds.hint(wanted):
            raise Unmaskable
    return x.tensor.expand(p.shape)


@masks("prims::broadcast_in_dim", along=())
def _broadcast_in_dim(p: Builder, x: Padded, shape: Any, dims: Sequence[int]) -> Tensor:
    lengths = dict(zip(dims, x.tensor.shape))
    return x.tensor.reshape([lengths.get(dim, 1) for dim in range(len(shape))]).expand(p.shape)


@masks("repeat", along=())
def _repeat(p: Builder, x: Padded, repeats: Sequence[Size]) -> Padded:
    """Each copy keeps its padding."""
    axes = ((1,),) * (len(repeats) - x.ndim) + x.axes
    tensor = x.tensor.repeat(list(map(p.room, repeats)))
    return Padded(tensor, tuple(joined((count, *axis)) for count, axis in zip(repeats, axes)))


@masks("diagonal.default", "diagonal_copy")
def _diagonal(p: Builder, x: Padded, offset: int, first: int, second: int) -> Tensor:
    return x.tensor.diagonal(_fixed(offset), first, second)


@masks("diagonal_scatter")
def _diagonal_scatter(p: Builder, x: Padded, source: Padded, *diagonal: int) -> Tensor:
    room = x.tensor.diagonal(*map(_fixed, diagonal)).shape
    return torch.diagonal_scatter(x.tensor, p.fit(source.tensor, room), *diagonal)


@masks("diagonal_backward")
def _diagonal_backward(p: Builder, grad: Padded, sizes: Any, *diagonal: int) -> Tensor:
    zeros = Padded(grad.tensor.new_zeros(p.shape), p.axes_for(sizes))
    return _diagonal_scatter(p, zeros, grad, *diagonal)


@masks("unfold", "unfold_copy")
def _unfold(p: Builder, x: Padded, dim: int, size: int, step: int) -> Tensor:
    return x.tensor.unfold(dim, _fixed(size), _fixed(step))


@masks("unfold_backward")
def _unfold_backward(p: Builder, grad: Padded, sizes: Any, dim: int, size: int, step: int) -> Any:
    dim %= len(sizes)
    frames = p.fit_axis(p.filled(grad, 0, [dim]), dim, (p.shape[dim] - size) // step + 1)
    return p.same(frames, list(p.shape), dim, size, step)


def _fixed(number: Size) -> int:
    if is_symbolic(number):
        raise Unmaskable(number)
    return number
