"""Convolutions, computed channels-last."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops.arrays import cast, operands, widen
from torch_bridge.ops.axes import is_empty
from torch_bridge.ops.matmul import contract, same_dtypes
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.windows import Window, all_slices, per_axis
from torch_bridge.targets import Kernel

_MOST_TAPS = 49  # Each tap is a slice in the program.


def keeps_kernel(kernel: Sequence[int], places: int, groups: int) -> bool:
    """Whether the CPU does better to rearrange the input than a kernel [out, in, *space]."""
    return groups == 1 and 1 < math.prod(kernel[2:]) <= 9 and places <= kernel[0]


def windows_of(x: Array, kernel: Sequence[int], *geometry: Sequence[int]) -> list[Window]:
    """The windows over [batch, *space, channels], for a stride, a padding and a dilation."""
    windows = []
    for axis, (taps, stride, padding, dilation) in enumerate(zip(kernel, *geometry), 1):
        count = (x.shape[axis] + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        windows.append(Window(axis - x.ndim, x.shape[axis], count, taps, stride, padding, dilation))
    return windows


def _times(ctx: Context, x: Array, matrix: Array, axis: int) -> Array:
    ctx = ctx.at(ctx.target.convolution_precision)
    return contract(ctx, x, matrix, (((x.ndim - 1,), (axis,)), ((), ())))


def _by_slices(ctx: Context, x: Array, kernel: Array, geometry: Any, groups: int) -> Array | None:
    """The convolution in a form that needs no convolution of XLA's, if there is one."""
    *sizes, _, outputs = kernel.shape
    windows = windows_of(x, sizes, *geometry)
    if groups == math.prod(sizes) == 1:
        return _times(ctx, all_slices(x, windows, 0)[0], kernel.reshape(-1, outputs), 0)
    if groups == x.shape[-1] == outputs and math.prod(sizes) <= _MOST_TAPS:
        factors = widen(kernel).reshape(-1, *[1] * (x.ndim - 1), outputs)
        terms = map(lax.mul, all_slices(widen(x), windows, 0), jnp.unstack(factors))
        return functools.reduce(lax.add, terms)
    return None


def convolve(
    ctx: Context, x: Array, kernel: Array, stride: Sequence[int], padding: Sequence[Any],
    dilation: Sequence[int], groups: int, spread: Sequence[int] | None = None,
) -> Array:  # fmt: skip
    """[batch, *space, channels] with a kernel [*space, in, out]. `spread` dilates the input."""
    is_native = ctx.target.is_native(x.dtype) and (groups == 1 or x.ndim <= 4)
    if ctx.has(Kernel.CONVOLUTION_BY_SLICES) and spread is None and not is_native:
        geometry = stride, [low for low, _ in padding], dilation
        if (result := _by_slices(ctx, x, kernel, geometry, groups)) is not None:
            return result
    precision = ctx.at(ctx.target.convolution_precision).precision_for(kernel.dtype)
    if kernel.dtype.name not in ctx.target.narrow_convolutions:
        x, kernel = widen(x), widen(kernel)
    space = "DHW"[2 - x.ndim :]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(
        x, kernel, stride, padding, spread, dilation, layouts, groups, precision=precision
    )


@rule("convolution", supports=same_dtypes)
def _convolution(
    ctx: Context, x: Array, weight: Array, bias: Array | None, stride: Any, padding: Any,
    dilation: Any, transposed: bool, output_padding: Any, groups: int,
) -> Array:  # fmt: skip
    rank = weight.ndim - 2
    if is_empty(x.shape):
        return jnp.zeros(ctx.shape, ctx.dtype)
    stride, padding, dilation = (per_axis(values, rank) for values in (stride, padding, dilation))
    space = tuple(range(2, rank + 2))
    x = lax.transpose(x, (0, *space, 1))
    slices = ctx.has(Kernel.CONVOLUTION_BY_SLICES) and ctx.target.mesh is None
    slices = slices and not ctx.target.is_native(x.dtype)
    windows = windows_of(x, weight.shape[2:], stride, padding, dilation) if slices else []
    places = x.shape[0] * math.prod(window.count for window in windows)
    if transposed:
        # The same as a plain convolution of the dilated input with the flipped kernel.
        kernel = lax.rev(weight, space).reshape(groups, -1, *weight.shape[1:])
        kernel = lax.transpose(kernel, (*(axis + 1 for axis in space), 1, 0, 2))
        kernel = kernel.reshape(*kernel.shape[: rank + 1], -1)
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding)]
        edges = [(low, low + more) for low, more in zip(reach, per_axis(output_padding, rank))]
        y = convolve(ctx, x, kernel, [1] * rank, edges, dilation, groups, stride)
    elif slices and keeps_kernel(weight.shape, places, groups):
        patches = jnp.stack(all_slices(x, windows, 0), -1)
        y = _times(ctx, lax.collapse(patches, rank + 1), lax.collapse(weight, 1), 1)
    else:
        kernel = lax.transpose(weight, (*space, 1, 0))
        y = convolve(ctx, x, kernel, stride, [(p, p) for p in padding], dilation, groups)
    if bias is not None:
        y = lax.add(*operands(accumulator(y.dtype), y, bias))
    return lax.transpose(y, (0, rank + 1, *range(1, rank + 1)))


@rule("convolution_backward")
def _convolution_backward(
    ctx: Context, grad: Array, x: Array, weight: Array, bias_sizes: Any, *settings: Any
) -> list[Any]:
    *geometry, wanted = settings
    wide = accumulator(x.dtype)
    if is_empty(x.shape):
        return [out and jnp.zeros(out.shape, out.dtype) for out in ctx.out]

    is_depthwise = ctx.target.is_native(x.dtype) and 1 < geometry[-1] == x.shape[1] == grad.shape[1]
    # The slices have a better gradient for such a weight than a convolution has.
    inner = (
        dataclasses.replace(ctx, target=ctx.target.without(Kernel.NATIVE)) if is_depthwise else ctx
    )
    result, pull_back = jax.vjp(
        lambda x, weight: _convolution(inner, x, weight, None, *geometry), x, weight
    )
    of_bias = lax.reduce_sum(cast(grad, wide), (0, *range(2, grad.ndim))) if wanted[2] else None
    found = [*pull_back(cast(grad, result.dtype)), of_bias]
    if is_depthwise and not geometry[3]:
        steps = [per_axis(values, x.ndim - 2) for values in geometry[:3]]
        left_over = [
            (size + 2 * padding - dilation * (taps - 1) - 1) % stride
            for size, taps, stride, padding, dilation in zip(x.shape[2:], weight.shape[2:], *steps)
        ]
        transposed: Any = *steps, True, left_over, geometry[-1]
        found[0] = _convolution(ctx, grad, weight, None, *transposed)
    return [
        out and (jnp.zeros(out.shape, out.dtype) if value is None else value)
        for value, out in zip(found, ctx.out)
    ]
