"""Layer, group and batch normalisation. Batch norm in training mode is PyTorch's decomposition."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.ops.arrays import cast, operands, widen
from torch_bridge.ops.axes import is_empty, unreduce
from torch_bridge.ops.registry import Context, rule


def _standardized(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    """x with zero mean and unit variance over the axes, that mean, and 1 / that deviation."""
    x = widen(x)
    count = cast(math.prod(x.shape[axis] for axis in axes), x.dtype)
    mean = lax.div(lax.reduce_sum(x, axes), count)
    centred = lax.sub(x, unreduce(mean, axes, x.shape))
    variance = lax.div(lax.reduce_sum(lax.mul(centred, centred), axes), count)
    scale = lax.rsqrt(lax.add(variance, cast(eps, x.dtype)))
    return lax.mul(centred, unreduce(scale, axes, x.shape)), mean, scale


def affine(x: Array, weight: Any, bias: Any, trailing: int = 0) -> Array:
    """x * weight + bias, for vectors `trailing` axes before the last. Either may be None."""
    for combine, values in ((lax.mul, weight), (lax.add, bias)):
        if values is not None:
            values = lax.reshape(values, (*values.shape, *[1] * trailing)) if trailing else values
            x = combine(*operands(x.dtype, x, values))
    return x


@rule("native_layer_norm")
def _layer_norm(ctx: Context, x: Array, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale = _standardized(x, range(x.ndim - len(shape), x.ndim), eps)
    kept = ctx.out[1].shape
    return affine(y, weight, bias), lax.reshape(mean, kept), lax.reshape(scale, kept)


@rule("native_group_norm")
def _group_norm(
    ctx: Context, x: Array, weight: Any, bias: Any, batch: Any, channels: int, area: Any,
    groups: int, eps: float,
) -> Any:  # fmt: skip
    grouped = lax.reshape(x, (batch, groups, channels // groups * area))
    y, mean, scale = _standardized(grouped, (2,), eps)
    return affine(lax.reshape(y, x.shape), weight, bias, x.ndim - 2), mean, scale


def _in_eval_mode(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *_: Any
) -> bool:
    for given in (weight, bias, mean, var):
        if given is not None and given.numel() != x.shape[1]:
            raise RuntimeError(f"expected {given.numel()} channels, but the input has {x.shape[1]}")
    return not training


@rule("native_batch_norm", supports=_in_eval_mode)
def _batch_norm(
    ctx: Context, x: Array, weight: Any, bias: Any, mean: Array, variance: Array, training: bool,
    momentum: float, eps: float,
) -> Any:  # fmt: skip
    x = widen(x)
    mean = cast(mean, x.dtype)
    inverse = lax.rsqrt(lax.add(*operands(x.dtype, variance, eps)))
    scale = affine(inverse, weight, None)
    shift = affine(lax.neg(mean), scale, bias)
    saved = [
        jnp.zeros(out.shape, out.dtype) if is_empty(out.shape) else value
        for value, out in zip((mean, inverse), ctx.out[1:])
    ]
    return affine(x, scale, shift, x.ndim - 2), *saved
