"""Maximum, average, adaptive and fractional pooling. The 1-d forms reach here as 2-d ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import extreme, maximum, widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.windows import (
    FEW_TAPS,
    Taps,
    Window,
    all_slices,
    along,
    per_axis,
    pull_back,
    take,
)
from torch_bridge.targets import Fault, Kernel

Ints = Sequence[int]


def _ranked(*patterns: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `function(rank, ctx, ...)` for the 2-d and 3-d forms of the operators."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for rank in (2, 3):
            rule(*(name.format(rank) for name in patterns))(functools.partial(function, rank))
        return function

    return register


def _windows(rank: int, shape: Ints, pooled: Ints, *geometry: Any) -> list[Window]:
    kernel, stride, *rest = geometry
    columns = [per_axis(values, rank) for values in (kernel, stride or kernel, *rest)]
    return [
        Window(axis, shape[axis], pooled[axis], *(column[axis] for column in columns))
        for axis in range(-rank, 0)
    ]


def _flat(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _by_slices(ctx: Context, windows: Sequence[Window]) -> bool:
    return ctx.has(Kernel.POOLING_BY_SLICES) and math.prod(w.kernel for w in windows) <= FEW_TAPS


def _reduce(ctx: Context, x: Array, windows: Sequence[Window], fill: Any, combine: Any) -> Array:
    if _by_slices(ctx, windows):
        return functools.reduce(combine, all_slices(x, windows, fill))
    kernel, stride, dilation = ([1] * x.ndim for _ in range(3))
    margins = [(0, 0)] * x.ndim
    for w in windows:
        kernel[w.axis], stride[w.axis], dilation[w.axis] = w.kernel, w.stride, w.dilation
        margins[w.axis] = w.margins
    start = np.array(fill, x.dtype)
    return lax.reduce_window(x, start, combine, kernel, stride, margins, window_dilation=dilation)


def _winner(taps: Array, positions: Any, axes: tuple[int, ...]) -> Array:
    """The position of the first maximum along `axes`, or of the last NaN, as torch chooses."""
    best = taps.max(axes, keepdims=True)
    first = jnp.where(taps == best, positions, np.iinfo(np.int32).max).min(axes)
    last_nan = jnp.where(jnp.isnan(taps), positions, -1).max(axes)
    return jnp.where(last_nan < 0, first, last_nan)


def _gathered_winner(x: Array, tables: Sequence[np.ndarray]) -> Array:
    """`_winner` over windows given by one (count, kernel) table of positions for each axis."""
    rank = len(tables)
    positions = np.zeros((), np.int32)
    for table, size in zip(tables, x.shape[-rank:]):
        positions = np.add.outer(positions * size, table).astype(np.int32)
    return _winner(take(_flat(x, rank), positions, -1), positions, tuple(range(1 - 2 * rank, 0, 2)))


def _window_winner(x: Array, windows: Sequence[Window]) -> Array:
    if math.prod(w.kernel for w in windows) > FEW_TAPS:
        # A tap in the padding stands on the nearest real tap of its window, which changes nothing.
        tables = []
        for w in windows:
            at = w.positions()
            first = np.where(at >= 0, at, w.size - 1).min(1, keepdims=True)
            last = np.where(at < w.size, at, 0).max(1, keepdims=True)
            tables.append(np.clip(at, first, last))
        return _gathered_winner(x, tables)
    plane = x.shape[-len(windows) :]
    positions = all_slices(jnp.arange(math.prod(plane), dtype=np.int32).reshape(plane), windows, -1)
    taps = all_slices(x, windows, extreme(x.dtype, largest=False))
    best, index = taps[0], jnp.broadcast_to(positions[0], taps[0].shape)
    for tap, position in zip(taps[1:], positions[1:]):
        better = (tap > best) | jnp.isnan(tap) | (index < 0)
        best, index = jnp.where(better, tap, best), jnp.where(better, position, index)
    return index


def _pick(x: Array, index: Array, rank: int) -> Array:
    """The elements of each plane of `x` at flat positions."""
    picked = jnp.take_along_axis(_flat(x, rank), _flat(index, rank), -1, mode="clip")
    return picked.reshape(index.shape)


@_ranked("max_pool{}d_with_indices")
def _max_pool(rank: int, ctx: Context, x: Array, *geometry: Any) -> tuple[Array, Array]:
    windows = _windows(rank, x.shape, ctx.shape, *geometry[:4])
    larger = maximum if Fault.MAX_DROPS_NAN in ctx.target.faults else lax.max

    # The values do not read the indices, which are dead code in inference. The derivative does:
    # torch gives a tie's whole gradient to one element, where JAX would share it out.
    @jax.custom_jvp
    def pool(x: Array) -> Array:
        return _reduce(ctx, x, windows, extreme(x.dtype, largest=False), larger)

    pool.defjvps(lambda tangent, _, x: _pick(tangent, _window_winner(x, windows), rank))
    return pool(x), _window_winner(lax.stop_gradient(x), windows)


def _adaptive_bounds(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each window and the one after its last, as columns."""
    at = np.arange(count)[:, None]
    return at * size // max(count, 1), -(-(at + 1) * size // max(count, 1))


def _adaptive_table(size: int, count: int) -> np.ndarray:
    start, stop = _adaptive_bounds(size, count)
    return np.minimum(start + np.arange((stop - start).max(initial=1)), stop - 1)


@_ranked("adaptive_max_pool{}d")
def _adaptive_max_pool(rank: int, ctx: Context, x: Array, _size: Ints) -> tuple[Array, Array]:
    tables = [_adaptive_table(x.shape[axis], ctx.shape[axis]) for axis in range(-rank, 0)]
    index = _gathered_winner(lax.stop_gradient(x), tables)
    return _pick(x, index, rank), index


@_ranked("fractional_max_pool{}d")
def _fractional_max_pool(
    rank: int, ctx: Context, x: Array, kernel: Ints, _size: Ints, samples: Array
) -> tuple[Array, Array]:
    planes, kernel = x.shape[:-rank], per_axis(kernel, rank)
    samples = samples[: planes[0] if len(planes) == 2 else 1].reshape(*planes, rank)
    samples = samples[..., ::-1] if rank == 2 else samples  # The 2-d operator draws width first.
    positions = jnp.zeros(planes, np.int32)
    for done, axis in enumerate(range(-rank, 0)):
        room, count = x.shape[axis] - kernel[axis], ctx.shape[axis]
        step, sample = np.array(room / max(count - 1, 1), x.dtype), samples[..., done, None]
        start = ((np.arange(count).astype(x.dtype) + sample) * step).astype(np.int32)
        start = (start - (sample * step).astype(np.int32)).at[..., -1].set(room)
        table = start[..., None] + np.arange(kernel[axis], dtype=np.int32)
        table = table.reshape(*planes, *(1,) * (2 * done), count, kernel[axis])
        positions = positions[..., None, None] * x.shape[axis] + table
    taps = jnp.take_along_axis(_flat(x, rank), _flat(positions, 2 * rank), -1, mode="clip")
    index = _winner(taps.reshape(positions.shape), positions, tuple(range(1 - 2 * rank, 0, 2)))
    return _pick(x, index, rank), index


def _scatter(values: Array, index: Array, shape: Ints, rank: int, method: str) -> Array:
    """Zeros of `shape`, with `values` set or added at flat positions of each plane."""

    def plane(values: Array, index: Array) -> Array:
        zeros = jnp.zeros(math.prod(shape[-rank:]), values.dtype)
        return getattr(zeros.at[index], method)(values, mode="drop", wrap_negative_indices=False)

    for _ in shape[:-rank]:
        plane = jax.vmap(plane)
    return plane(_flat(values, rank), _flat(index, rank).astype(np.int32)).reshape(shape)


@_ranked(
    "max_pool{}d_with_indices_backward",
    "adaptive_max_pool{}d_backward",
    "fractional_max_pool{}d_backward",
)
def _max_pool_backward(rank: int, ctx: Context, grad: Array, x: Array, *rest: Any) -> Array:
    return _scatter(widen(grad), rest[-1], x.shape, rank, "add")


@_ranked("max_unpool{}d")
def _max_unpool(rank: int, ctx: Context, x: Array, index: Array, *_: Any) -> Array:
    size = math.prod(ctx.shape[-rank:])
    ctx.check((index >= 0) & (index < size), "max_unpool found an index outside its output")
    return _scatter(x, index, ctx.shape, rank, "set")


def _average(
    ctx: Context, x: Array, windows: Sequence[Window], with_padding: bool, divisor: Any
) -> Array:
    if divisor is None:
        divisor = np.ones((), int)
        for w in windows:
            margin, at = w.padding * with_padding, w.positions()
            divisor = divisor * along(((at >= -margin) & (at < w.size + margin)).sum(1), w.axis)
    total = _reduce(ctx, widen(x), windows, 0, lax.add)
    divisor = np.maximum(divisor, 1) if np.ndim(divisor) else divisor
    return lax.div(total, jnp.broadcast_to(jnp.asarray(divisor, total.dtype), total.shape))


@_ranked("avg_pool{}d")
def _avg_pool(rank: int, ctx: Context, x: Array, *options: Any) -> Array:
    return _average(ctx, x, _windows(rank, x.shape, ctx.shape, *options[:3]), *options[4:])


@_ranked("avg_pool{}d_backward")
def _avg_pool_backward(rank: int, ctx: Context, grad: Array, x: Array, *options: Any) -> Array:
    windows = _windows(rank, x.shape, grad.shape, *options[:3])
    return pull_back(lambda x: _average(ctx, x, windows, *options[4:]), x, grad)


def _adaptive_average(x: Array, counts: Ints) -> Array:
    for axis, count in enumerate(counts, -len(counts)):
        size = x.shape[axis]
        if count and size % count == 0:
            at = x.ndim + axis
            x = x.reshape(*x.shape[:at], count, size // count, *x.shape[at + 1 :]).mean(axis)
        else:
            start, stop = _adaptive_bounds(size, count)
            at = start + np.arange((stop - start).max(initial=1))
            x = Taps(np.minimum(at, size - 1), (at < stop) / (stop - start), at < stop).apply(
                x, axis
            )
    return x


@_ranked("_adaptive_avg_pool{}d")
def _adaptive_avg_pool(rank: int, ctx: Context, x: Array, _size: Ints) -> Array:
    return _adaptive_average(widen(x), ctx.shape[-rank:])


@_ranked("_adaptive_avg_pool{}d_backward")
def _adaptive_avg_pool_backward(rank: int, ctx: Context, grad: Array, x: Array) -> Array:
    return pull_back(lambda x: _adaptive_average(x, grad.shape[-rank:]), x, grad)
