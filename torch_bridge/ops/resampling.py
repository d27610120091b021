"""Sampling on a grid, patches, and padding with an image's own pixels."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.upsampling import cubic_filter
from torch_bridge.ops.windows import Window, pad_for, per_axis, pull_back, take

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _fold_in(at: Array, size: int, padding: int, align_corners: bool) -> Array:
    """A position moved into the image as the padding mode says."""
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        phase = jnp.abs(at - low) % (2 * max(span, 1))
        at = jnp.where(phase < span, phase, 2 * span - phase) + low
    # Not a clip, whose gradient on the border itself would be a half where torch's is zero.
    return jnp.where(at > 0, jnp.where(at < size - 1, at, size - 1), 0)


def _grid_taps(
    coordinate: Array, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Array, Any]]:
    """The pixels that a coordinate reads along one axis, each with its weight."""
    shifted = coordinate + 1
    at = shifted * ((size - 1) / 2) if align_corners else shifted * (size / 2) - 0.5
    fold = functools.partial(_fold_in, size=size, padding=padding, align_corners=align_corners)
    if mode == _BICUBIC:
        left = jnp.floor(at)
        distances = (at - left + 1, at - left, left + 1 - at, left + 2 - at)
        weights = (cubic_filter(distance, where=jnp.where) for distance in distances)
        return [(fold(left + offset), weight) for offset, weight in enumerate(weights, -1)]
    at = fold(at)
    if mode == _NEAREST:
        return [(jnp.round(at), 1)]
    left = jnp.floor(at)
    return [(left, left + 1 - at), (left + 1, at - left)]


def _grid_sample(x: Array, grid: Array, *options: Any) -> Array:
    batch, channels, *plane = x.shape
    # With the channels last, each tap copies one contiguous row.
    rows = jnp.moveaxis(x, 1, -1).reshape(batch, math.prod(plane), channels)
    axes = [_grid_taps(grid[..., -1 - i], size, *options) for i, size in enumerate(plane)]
    terms = []
    for corner in itertools.product(*axes):
        index: Any = 0
        inside: Any = True
        for (at, _), size in zip(corner, plane):
            inside &= (at >= 0) & (at < size)
            index = index * size + at.astype(np.int32)
        values = jax.vmap(lambda image, at: take(image, at, 0))(rows, jnp.where(inside, index, 0))
        weight = jnp.asarray(math.prod(weight for _, weight in corner), x.dtype)
        terms.append(jnp.where(inside[..., None], values, 0) * weight[..., None])
    return jnp.moveaxis(functools.reduce(operator.add, terms), -1, 1)


@rule("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def _grid_sampler(ctx: Context, x: Array, grid: Array, *options: Any) -> Array:
    return _grid_sample(widen(x), widen(grid), *options)


@rule(
    "grid_sampler_2d_backward", "grid_sampler_3d_backward", "_grid_sampler_2d_cpu_fallback_backward"
)
def _grid_sampler_backward(ctx: Context, grad: Array, x: Array, grid: Array, *options: Any) -> Any:
    _, backward = jax.vjp(
        lambda x, grid: _grid_sample(x, grid, *options[:3]), widen(x), widen(grid)
    )
    return backward(widen(grad))


def _patches(x: Array, *geometry: Any) -> Array:
    windows = []
    kernels, dilations, paddings, strides = (per_axis(values, 2) for values in geometry)
    for axis, kernel, dilation, padding, stride in zip(
        (-2, -1), kernels, dilations, paddings, strides
    ):
        count = (x.shape[axis] + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        windows.append(Window(axis, x.shape[axis], count, kernel, stride, padding, dilation))
    patches = pad_for(x, windows, 0)
    for window in windows:
        patches = jnp.stack(window.slices(patches), -3)
    columns = math.prod(window.count for window in windows)
    return patches.reshape(*x.shape[:-3], x.shape[-3] * math.prod(kernels), columns)


@rule("im2col")
def _im2col(ctx: Context, x: Array, *geometry: Any) -> Array:
    return _patches(x, *geometry)


@rule("col2im")
def _col2im(ctx: Context, columns: Array, _size: Any, *geometry: Any) -> Array:
    image = jnp.zeros(ctx.shape, np.float32 if ctx.dtype == bool else ctx.dtype)
    return pull_back(lambda x: _patches(x, *geometry), image, columns)


def _pad_with_self(reflect: bool, x: Array, padding: Sequence[int]) -> Array:
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2]), 1):
        axis, size = x.ndim - back, x.shape[-back]
        part = functools.partial(lax.slice_in_dim, x, axis=axis)
        if min(before, after) < 0:
            at = np.arange(-before, size + after)
            at = size - 1 - abs(size - 1 - abs(at)) if reflect else at
            x = take(x, np.clip(at, 0, size - 1), axis)
        elif reflect:
            head, tail = part(1, before + 1), part(size - 1 - after, size - 1)
            x = jnp.concatenate([jnp.flip(head, axis), x, jnp.flip(tail, axis)], axis)
        else:
            head, tail = part(0, 1), part(size - 1, size)
            x = jnp.concatenate([head.repeat(before, axis), x, tail.repeat(after, axis)], axis)
    return x


def _pad(reflect: bool, ctx: Context, x: Array, padding: Sequence[int]) -> Array:
    return _pad_with_self(reflect, x, padding)


def _pad_backward(reflect: bool, ctx: Context, grad: Array, x: Array, padding: Any) -> Array:
    return pull_back(lambda x: _pad_with_self(reflect, x, padding), x, grad)


for _name, _reflect in (("reflection", True), ("replication", False)):
    for _rank in (1, 2, 3):
        rule(f"{_name}_pad{_rank}d")(functools.partial(_pad, _reflect))
        rule(f"{_name}_pad{_rank}d_backward")(functools.partial(_pad_backward, _reflect))
