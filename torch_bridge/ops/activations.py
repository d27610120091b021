"""Activations and softmax, with the backward operators that autograd names for them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops.arrays import cast, maximum, minimum, select, widen
from torch_bridge.ops.axes import axes, is_empty, unreduce
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_LONG_AXIS, _FOLDS = 2**13, 8


def _scale(x: Array, factor: float) -> Array:
    return lax.mul(x, cast(factor, x.dtype))


def _shift(x: Array, offset: float) -> Array:
    return lax.add(x, cast(offset, x.dtype))


def _gelu_gate(x: Array, approximate: str) -> Array:
    """Twice the normal distribution function, less one."""
    if approximate == "tanh":
        cubic = lax.add(x, _scale(lax.integer_pow(x, 3), _GELU_CUBIC))
        return lax.tanh(_scale(cubic, _GELU_SCALE))
    return lax.erf(_scale(x, math.sqrt(0.5)))


def _gelu(x: Array, *, approximate: str) -> Array:
    return lax.mul(_scale(x, 0.5), _shift(_gelu_gate(x, approximate), 1))


def _gelu_backward(grad: Array, x: Array, *, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        slope = lax.exp(-0.5 * x * x)
    return grad * 0.5 * (1 + gate + _GELU_SCALE * x * slope)


def _silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    # The minimum keeps the branch not taken finite, for jax.grad.
    return lax.select(
        x > 0, x * scale, lax.expm1(jnp.minimum(x, 0) * input_scale) * (alpha * scale)
    )


def _softplus(x: Array, beta: float = 1, threshold: float = math.inf) -> Array:
    return lax.select(x * beta > threshold, x, jnp.logaddexp(x * beta, 0) / beta)


def _hardsigmoid(x: Array) -> Array:
    return minimum(maximum(_shift(x, 3), cast(0, x.dtype)), cast(6, x.dtype)) / 6


# Computed in float32 for the narrower floats.
_SMOOTH: dict[str, Callable[..., Array]] = {
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "elu": _elu,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu": lambda x, slope: lax.select(x > 0, x, _scale(x, slope)),
    "mish": lambda x: x * lax.tanh(_softplus(x)),
    "sigmoid_backward": lambda grad, y: grad * jnp.conj((1 - y) * y),
    "silu": lambda x: lax.mul(x, lax.logistic(x)),
    "silu_backward": _silu_backward,
    "softplus": _softplus,
    "tanh_backward": lambda grad, y: grad * jnp.conj(1 - y * y),
}


def _widened(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(ctx: Context, *args: Any, **kwargs: Any) -> Array:
        dtype = accumulator(ctx.dtype)
        return function(*(cast(x, dtype) if hasattr(x, "shape") else x for x in args), **kwargs)

    return lower


for _name, _function in _SMOOTH.items():
    rule(_name)(_widened(_function))


@rule("relu")
def _relu(ctx: Context, x: Array) -> Array:
    return select(lax.le(x, np.zeros((), x.dtype)), 0, x, x.dtype)


@rule("threshold")
def _threshold(ctx: Context, x: Array, threshold: Any, value: Any) -> Array:
    return select(x <= cast(threshold, accumulator(x.dtype)), value, x, ctx.dtype)


@rule("threshold_backward")
def _threshold_backward(ctx: Context, grad: Array, x: Array, threshold: Any) -> Array:
    return select(x <= cast(threshold, accumulator(x.dtype)), 0, grad, ctx.dtype)


def _total(x: Array, dim: int) -> Array:
    return unreduce(lax.reduce_sum(x, axes(x, dim)), axes(x, dim), x.shape)


def _folded(ctx: Context, x: Array, dim: int, join: Any = lax.add) -> Array:
    """A long axis cut into parts that are joined. XLA stores a reduction's input, and is slow."""
    if not (x.ndim and ctx.has(Kernel.FOLDED_SUMS) and x.shape[dim] >= _LONG_AXIS):
        return x
    length = x.shape[dim] // _FOLDS
    *parts, rest = jnp.split(x, [length * (n + 1) for n in range(_FOLDS)], dim)
    return jnp.concatenate([functools.reduce(join, parts), rest], dim)


def _peak(x: Array, dim: int) -> Array:
    peak = lax.stop_gradient(lax.reduce_max(x, axes(x, dim)))
    return unreduce(peak, axes(x, dim), x.shape)


@rule("_softmax")
def _softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    if is_empty(x.shape):
        return x
    x = widen(x)
    weights = lax.exp(lax.sub(x, _peak(x, dim)))
    return lax.div(weights, _total(weights, dim))


@rule("_safe_softmax")
def _safe_softmax(ctx: Context, x: Array, dim: int, dtype: Any) -> Array:
    if is_empty(x.shape):
        return x
    x = widen(cast(x, ctx.dtype))
    peak = _peak(x, dim)
    masked = peak == -np.inf  # A row with nothing to attend to gives zeros.
    weights = lax.exp(lax.sub(x, select(masked, 0, peak, x.dtype)))
    return lax.div(weights, select(masked, 1, _total(weights, dim), x.dtype))


@rule("_log_softmax")
def _log_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    if is_empty(x.shape):
        return x
    x, dims = widen(x), axes(x, dim)
    peak = lax.stop_gradient(lax.reduce_max(_folded(ctx, x, dim, lax.max), dims))
    shifted = lax.sub(x, unreduce(peak, dims, x.shape))
    return lax.sub(
        shifted, unreduce(lax.log(lax.reduce_sum(lax.exp(shifted), dims)), dims, x.shape)
    )


@rule("_softmax_backward_data")
def _softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad, y = widen(grad), widen(y)
    return y * (grad - _total(grad * y, dim))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad, y = widen(grad), widen(y)
    return grad - lax.exp(y) * _folded(ctx, grad, dim).sum(axes(grad, dim), keepdims=True)
