"""Operators on [batch, *space, channels], which the layout pass puts in the place of torch's."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops.arrays import broadcast, cast, maximum, operands, widen
from torch_bridge.ops.axes import unreduce
from torch_bridge.ops.convolution import convolve, windows_of
from torch_bridge.ops.normalization import affine
from torch_bridge.ops.registry import Context, apply_rule, rule
from torch_bridge.ops.windows import all_slices, per_axis


def _operator(function: Any) -> Any:
    """A function that is both the operator in a graph and its own rule."""
    return rule(function)(function)


@_operator
def convolution(
    ctx: Context, x: Array, kernel: Array, bias: Array | None, stride: Any, padding: Any,
    dilation: Any, groups: int,
) -> Array:  # fmt: skip
    """The kernel is [*space, in, out]."""
    stride, padding, dilation = (per_axis(v, x.ndim - 2) for v in (stride, padding, dilation))
    y = convolve(ctx, x, kernel, stride, [(p, p) for p in padding], dilation, groups)
    return y if bias is None else lax.add(*operands(accumulator(y.dtype), y, bias))


@_operator
def patches(ctx: Context, x: Array, kernel: Any, *geometry: Any) -> Array:
    """A matrix with one row for each place of the kernel, in the order [*space, channels]."""
    taps = all_slices(x, windows_of(x, kernel, *geometry), 0)
    return lax.concatenate(taps, x.ndim - 1).reshape(ctx.shape)


@_operator
def sum_of_taps(
    ctx: Context, terms: Array, bias: Array | None, kernel: Any, padding: Any, dilation: Any
) -> Array:
    """A convolution of stride 1, from what each tap gives at each place: [..., taps * channels]."""
    total = [] if bias is None else [broadcast(cast(bias, terms.dtype), ctx.shape)]
    for term, tap in zip(jnp.split(terms, math.prod(kernel), -1), np.ndindex(*kernel)):
        shifts = [margin - at * step for at, margin, step in zip(tap, padding, dilation)]
        growth = [after - before for before, after in zip(term.shape[1:], ctx.shape[1:])]
        edges = [(0, 0, 0), *((n, more - n, 0) for n, more in zip(shifts, growth)), (0, 0, 0)]
        total.append(lax.pad(term, cast(0, term.dtype), edges))
    return functools.reduce(lax.add, total)


@_operator
def max_pool(ctx: Context, x: Array, kernel: Any, *geometry: Any) -> Array:
    """The geometry is a stride, a padding and a dilation."""
    return functools.reduce(maximum, all_slices(x, windows_of(x, kernel, *geometry), -np.inf))


@_operator
def group_norm(ctx: Context, x: Array, weight: Any, bias: Any, groups: int, eps: float) -> Array:
    """Sums run over space first, along whole rows of channels, and only then within groups."""
    x = widen(x)
    batch, channels = x.shape[0], x.shape[-1]
    space = tuple(range(1, x.ndim - 1))

    def group_mean(values: Array) -> Array:
        sums = lax.reduce_sum(values, space).reshape(batch, groups, -1).sum(-1, keepdims=True)
        means = sums * cast(batch * groups / x.size, x.dtype)
        return jnp.broadcast_to(means, (batch, groups, channels // groups)).reshape(batch, -1)

    centred = lax.sub(x, unreduce(group_mean(x), space, x.shape))
    scale = lax.rsqrt(group_mean(lax.mul(centred, centred)) + cast(eps, x.dtype))
    return affine(lax.mul(centred, unreduce(scale, space, x.shape)), weight, bias)


@_operator
def per_channel(ctx: Context, x: Array, operator: Any, args: Any, results: int) -> Array:
    """The first result of a 2-d operator that treats each channel alike, such as pooling."""
    batch, height, width, _ = ctx.shape
    dtypes = [ctx.dtype, jax.dtypes.canonicalize_dtype(np.int64)][:results]
    out = [jax.ShapeDtypeStruct((batch, 1, height, width), dtype) for dtype in dtypes]
    inner = dataclasses.replace(ctx, out=out if results > 1 else out[0])

    def one(channel: Array) -> Array:
        return jax.tree.leaves(apply_rule(operator, inner, (channel[:, None], *args), {}))[0][:, 0]

    return jax.vmap(one, in_axes=3, out_axes=3)(x)
