"""Views and their inverses, and operators that join, repeat and pad tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype, is_complex
from torch_bridge.ops.arrays import broadcast, cast, full, widen
from torch_bridge.ops.axes import Shape, at_least_1d, axes, axis, is_empty, resized
from torch_bridge.ops.registry import Context, rule


def _views(*names: str) -> list[str]:
    """The views and their copying twins, which are the same thing on values."""
    twins = ("{}_copy{}{}".format(*name.partition(".")) for name in names)
    return [*names, *twins]


@rule(*_views("view.default", "squeeze", "unsqueeze", "_reshape_alias"))
@rule("_unsafe_view", "_reshape_copy")
@rule("prims::collapse", "prims::collapse_view", "prims::reshape")
@rule("prims::split_dim", "prims::squeeze")
def _reshape(ctx: Context, x: Array, *args: Any) -> Array:
    return lax.reshape(x, ctx.shape)


@rule(*_views("view_as_real"))
def _view_as_real(ctx: Context, x: Array) -> Array:
    return jnp.stack([lax.real(x), lax.imag(x)], -1)


@rule(*_views("view_as_complex"))
def _view_as_complex(ctx: Context, x: Array) -> Array:
    return lax.complex(*(lax.index_in_dim(x, part, -1, keepdims=False) for part in (0, 1)))


@rule(*_views("view.dtype"), "prims::view_of_dtype")
def _view_dtype(ctx: Context, x: Array, dtype: torch.dtype) -> Array:
    if is_complex(x.dtype):
        x = _view_as_real(ctx, x)
    if ctx.dtype != exact_dtype(dtype) or x.nbytes != math.prod(ctx.shape) * dtype.itemsize:
        raise BridgeError("This view needs all 64 bits. Call the model under jax.enable_x64().")
    return jnp.ravel(x).view(ctx.dtype).reshape(ctx.shape)


@rule(*_views("permute"), "prims::transpose")
def _permute(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return lax.transpose(x, [axis(x, dim) for dim in dims])


@rule(*_views("transpose.int", "t"))
def _transpose(ctx: Context, x: Array, first: int = 0, second: int = -1) -> Array:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return lax.transpose(x, order)


@rule(*_views("expand"))
def _expand(ctx: Context, x: Array, size: Shape, *, implicit: bool) -> Array:
    return broadcast(x, ctx.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(ctx: Context, x: Array, shape: Shape, dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, ctx.shape, dims)


def _start(start: Any, size: Any) -> Any:
    """Where a slice begins, after Python's rules. Its length is known from the traced shapes."""
    if start is None:
        return 0
    return start if start >= 0 else jax.core.max_dim(start + size, 0)


def _window(x: Array, dim: int, start: Any, length: Any, step: Any = 1) -> Array:
    if is_empty([length]):
        return full(resized(x.shape, dim, 0), 0, x.dtype)
    if length == x.shape[dim]:
        return x
    starts = resized([0] * x.ndim, dim, start)
    limits = resized(x.shape, dim, start + (length - 1) * step + 1)
    return lax.slice(x, starts, limits, None if step == 1 else resized([1] * x.ndim, dim, step))


def _spread(source: Array, size: Any, dim: int, start: Any, step: Any) -> Array:
    """The inverse of `_window`, with zeros around and between the entries."""
    if is_empty(source.shape):
        return full(resized(source.shape, dim, size), 0, source.dtype)
    step = 1 if source.shape[dim] == 1 else step
    after = size - start - (source.shape[dim] - 1) * step - 1
    padding = resized([(0, 0, 0)] * source.ndim, dim, (start, after, step - 1))
    return lax.pad(source, np.zeros((), source.dtype), padding)


def _overwrite(x: Array, source: Array, dim: int, start: Any, step: Any = 1) -> Array:
    source = cast(source, x.dtype)
    if is_empty(source.shape):
        return x
    if source.shape == x.shape:
        return source
    if step == 1 or source.shape[dim] == 1:
        starts = resized([np.int32(0)] * x.ndim, dim, cast(start, np.int32))
        return lax.dynamic_update_slice(x, source, starts, allow_negative_indices=False)
    written = _spread(full((source.shape[dim],), True, bool), x.shape[dim], 0, start, step)
    written = lax.broadcast_in_dim(written, x.shape, [dim])
    return lax.select(written, _spread(source, x.shape[dim], dim, start, step), x)


@rule(*_views("slice.Tensor"))
def _slice(ctx: Context, x: Array, dim: int, start: Any, end: Any, step: Any) -> Array:
    dim = axis(x, dim)
    return _window(x, dim, _start(start, x.shape[dim]), ctx.shape[dim], step)


@rule("slice_scatter")
def _slice_scatter(
    ctx: Context, x: Array, source: Array, dim: int, start: Any, end: Any, step: Any
) -> Array:
    return _overwrite(x, source, axis(x, dim), _start(start, x.shape[dim]), step)


@rule("slice_backward")
def _slice_backward(
    ctx: Context, grad: Array, sizes: Shape, dim: int, start: Any, end: Any, step: Any
) -> Array:
    size = ctx.shape[dim]
    return _spread(grad, size, axis(grad, dim), _start(start, size), step)


@rule(*_views("select.int"))
def _select(ctx: Context, x: Array, dim: int, index: Any) -> Array:
    dim = axis(x, dim)
    return lax.squeeze(_window(x, dim, _start(index, x.shape[dim]), 1), [dim])


@rule("select_scatter")
def _select_scatter(ctx: Context, x: Array, source: Array, dim: int, index: Any) -> Array:
    dim = axis(x, dim)
    return _overwrite(x, lax.expand_dims(source, [dim]), dim, _start(index, x.shape[dim]))


@rule("select_backward")
def _select_backward(ctx: Context, grad: Array, sizes: Shape, dim: int, index: Any) -> Array:
    dim, size = dim % len(sizes), ctx.shape[dim]
    return _spread(lax.expand_dims(grad, [dim]), size, dim, _start(index, size), 1)


@rule(*_views("split.Tensor", "split_with_sizes"), "unsafe_split", "unsafe_split_with_sizes")
def _split(ctx: Context, x: Array, sizes: Any, dim: int) -> list[Array]:
    lengths = [part.shape[dim] for part in ctx.out]
    starts = itertools.accumulate(lengths, initial=0)
    return [_window(x, axis(x, dim), start, length) for start, length in zip(starts, lengths)]


@rule(*_views("unbind.int"))
def _unbind(ctx: Context, x: Array, dim: int) -> list[Array]:
    return [_select(ctx, x, dim, index) for index in range(x.shape[dim])]


@rule("cat.default", "prims::cat")
def _cat(ctx: Context, tensors: Sequence[Array], dim: int) -> Array:
    # An empty vector may join tensors of any rank.
    parts = [cast(x, ctx.dtype) for x in tensors if not is_empty(x.shape)]
    return lax.concatenate(parts, axis(parts[0], dim)) if parts else full(ctx.shape, 0, ctx.dtype)


@rule("stack")
def _stack(ctx: Context, tensors: Sequence[Array], dim: int) -> Array:
    return _cat(ctx, [lax.expand_dims(x, [dim]) for x in tensors], dim)


@rule("flip", "prims::rev")
def _flip(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, axes(x, dims)) if dims else x


@rule("roll")
def _roll(ctx: Context, x: Array, shifts: Sequence[Any], dims: Sequence[int]) -> Array:
    if is_empty(x.shape) or not x.ndim:
        return x
    if not dims:
        return lax.reshape(_roll(ctx, jnp.ravel(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims):
        dim, size = axis(x, dim), x.shape[dim]
        if isinstance(size, int) and isinstance(shift, int):
            shift %= size
            parts = _window(x, dim, size - shift, shift), _window(x, dim, 0, size - shift)
            x = lax.concatenate(parts, dim)
        else:
            x = jnp.roll(x, cast(shift, np.int32), dim)
    return x


@rule("repeat")
def _repeat(ctx: Context, x: Array, repeats: Shape) -> Array:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    tiles = [size for pair in zip(repeats, sizes) for size in pair]
    kept = range(len(tiles) - 2 * x.ndim + 1, len(tiles), 2)
    return lax.reshape(lax.broadcast_in_dim(x, tiles, kept), ctx.shape)


@rule("constant_pad_nd")
def _constant_pad(ctx: Context, x: Array, pad: Sequence[Any], value: Any) -> Array:
    padding = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2])]
    padding += [(0, 0, 0)] * (x.ndim - len(padding))
    return lax.pad(x, cast(value, x.dtype), padding[::-1])


@rule(*_views("diagonal.default"))
def _diagonal(ctx: Context, x: Array, offset: int, first: int, second: int) -> Array:
    if is_empty(ctx.shape):
        return full(ctx.shape, 0, ctx.dtype)
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    columns = x.shape[-1]
    flat = lax.collapse(x, x.ndim - 2)
    start = offset if offset >= 0 else -offset * columns
    return _window(flat, flat.ndim - 1, start, ctx.shape[-1], columns + 1)


@rule("diagonal_scatter")
def _diagonal_scatter(
    ctx: Context, x: Array, source: Array, offset: int, first: int, second: int
) -> Array:
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    columns = x.shape[-1]
    start = offset if offset >= 0 else -offset * columns
    flat = _overwrite(lax.collapse(x, x.ndim - 2), source, x.ndim - 2, start, columns + 1)
    return jnp.moveaxis(lax.reshape(flat, x.shape), (-2, -1), (first, second))


@rule("diagonal_backward")
def _diagonal_backward(ctx: Context, grad: Array, sizes: Shape, *diagonal: int) -> Array:
    return _diagonal_scatter(ctx, full(ctx.shape, 0, ctx.dtype), grad, *diagonal)


def _frames(count: Any, size: int, step: int) -> Array:
    """The positions that `unfold` reads: a row for each frame."""
    frame, offset = (lax.broadcasted_iota(np.int32, (count, size), dim) for dim in (0, 1))
    return frame * step + offset


@rule(*_views("unfold"))
def _unfold(ctx: Context, x: Array, dim: int, size: int, step: int) -> Array:
    if is_empty(ctx.shape) or not x.ndim:
        return full(ctx.shape, 0, ctx.dtype) if x.ndim else broadcast(x, ctx.shape)
    dim, count = axis(x, dim), ctx.shape[axis(x, dim)]
    if size == step:
        shape = (*x.shape[:dim], count, size, *x.shape[dim + 1 :])
        frames = lax.reshape(_window(x, dim, 0, count * size), shape)
    else:
        frames = jnp.take(x, _frames(count, size, step), dim, mode="clip")
    return jnp.moveaxis(frames, dim + 1, -1)


@rule("unfold_backward")
def _unfold_backward(
    ctx: Context, grad: Array, sizes: Shape, dim: int, size: int, step: int
) -> Array:
    if not sizes:
        return jnp.sum(at_least_1d(grad))
    dim, grad = dim % len(sizes), widen(grad)
    index = (*[slice(None)] * dim, _frames(grad.shape[dim], size, step))
    return full(ctx.shape, 0, grad.dtype).at[index].add(jnp.moveaxis(grad, -1, dim + 1))
