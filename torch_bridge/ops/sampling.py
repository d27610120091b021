"""Random operators. They draw from torch's distributions, though not torch's very numbers."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax, random

from torch_bridge.ir.dtypes import accumulator, is_complex, is_float, jax_dtype
from torch_bridge.kernels import dropout
from torch_bridge.ops.arrays import cast, full, select, widen
from torch_bridge.ops.axes import is_empty
from torch_bridge.ops.registry import Context, decomposition, rule


def _draw(ctx: Context, distribution: Callable[..., Array]) -> Array:
    """Standard variates in the result's shape, at float32 or better."""
    inexact = is_float(ctx.dtype) or is_complex(ctx.dtype)
    return distribution(ctx.key(), ctx.shape, accumulator(ctx.dtype) if inexact else np.float32)


@rule("rand", "rand_like")
def _rand(ctx: Context, *args: Any, **options: Any) -> Array:
    return _uniform(ctx, None, 0.0, 1.0)


@rule("uniform")
def _uniform(ctx: Context, x: Any, low: float, high: float, **options: Any) -> Array:
    if is_complex(ctx.dtype):
        real = np.finfo(ctx.dtype).dtype
        return lax.complex(*random.uniform(ctx.key(), (2, *ctx.shape), real, low, high))
    draws = cast(low + (high - low) * _draw(ctx, random.uniform), ctx.dtype)
    # Rounding must not reach the open end of the interval.
    return select(draws == cast(high, ctx.dtype), low, draws, ctx.dtype)


@rule("randn", "randn_like")
def _randn(ctx: Context, *args: Any, **options: Any) -> Array:
    return _draw(ctx, random.normal)


@rule("normal")
def _normal(ctx: Context, mean: Any, std: Any, *size: Any, **options: Any) -> Array:
    draws = _draw(ctx, random.normal)
    if hasattr(std, "shape"):
        ctx.check(std >= 0, "normal expects all elements of std >= 0.0")
    return cast(mean, draws.dtype) + cast(std, draws.dtype) * draws


@rule("normal_functional")
def _normal_like(ctx: Context, x: Array, mean: float, std: float, **options: Any) -> Array:
    return _normal(ctx, mean, std)


@rule("log_normal")
def _log_normal(ctx: Context, x: Array, mean: float, std: float, **options: Any) -> Array:
    return lax.exp(_normal(ctx, mean, std))


@rule("cauchy")
def _cauchy(ctx: Context, x: Array, median: float, sigma: float, **options: Any) -> Array:
    return median + sigma * _draw(ctx, random.cauchy)


def _positive_exponential(ctx: Context) -> Array:
    """Never zero: callers divide by it, or take its logarithm."""
    draws = _draw(ctx, random.exponential)
    return jnp.maximum(draws, jnp.finfo(draws.dtype).eps / 2)


@rule("exponential")
def _exponential(ctx: Context, x: Array, rate: float, **options: Any) -> Array:
    return _positive_exponential(ctx) / rate


@rule("geometric")
def _geometric(ctx: Context, x: Array, p: float, **options: Any) -> Array:
    return lax.ceil(_positive_exponential(ctx) / -math.log1p(-p))


def _integers(ctx: Context, low: Any, high: Any) -> Array:
    small = all(isinstance(bound, int) and abs(bound) < 2**31 for bound in (low, high))
    dtype = np.int32 if small else jax_dtype(torch.int64)
    return random.randint(ctx.key(), ctx.shape, cast(low, dtype), cast(high, dtype), dtype)


@rule("randint")
def _randint(ctx: Context, *bounds_and_size: Any, **options: Any) -> Array:
    return _integers(ctx, *(0, *bounds_and_size)[-3:-1])


@rule("randint_like", "random.to")
def _randint_like(ctx: Context, x: Array, *bounds: Any, **options: Any) -> Array:
    return _integers(ctx, *(0, *bounds)[-2:])


@rule("random.default", "random.from")
def _random(ctx: Context, x: Array, low: int = 0, high: int | None = None, **options: Any) -> Array:
    if high is None and is_float(ctx.dtype):
        high = 2 ** (jnp.finfo(ctx.dtype).nmant + 1) + 1
    elif high is None:
        most = 1 if ctx.dtype == bool else np.iinfo(ctx.dtype).max
        high = most + (ctx.dtype.itemsize < 4)
    return _integers(ctx, low, high)


@rule("randperm")
def _randperm(ctx: Context, size: Any, **options: Any) -> Array:
    return random.permutation(ctx.key(), lax.iota(np.int32, size))


def _coins(ctx: Context, p: Any) -> Array:
    if dropout.is_hashed(ctx.shape, p):
        return dropout.coins(p, *dropout.words(ctx.key(), ctx.shape))
    return random.uniform(ctx.key(), ctx.shape, np.float32) < cast(p, np.float32)


@rule("bernoulli")
def _bernoulli(ctx: Context, x: Array, p: Any = None, **options: Any) -> Array:
    p = x if p is None else p
    if hasattr(p, "shape"):
        ctx.check((p >= 0) & (p <= 1), "bernoulli expects probabilities between 0 and 1")
    return _coins(ctx, p)


@rule("native_dropout")
def _dropout(ctx: Context, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, full(x.shape, True, bool)
    keep = _coins(ctx, 1 - p)
    return _dropout_backward(ctx, x, keep, 0.0 if p == 1 else 1 / (1 - p)), keep


@rule("native_dropout_backward")
def _dropout_backward(ctx: Context, grad: Array, keep: Array, scale: float) -> Array:
    grad = widen(grad)
    return grad * cast(keep, grad.dtype) * scale


@rule("multinomial")
def _multinomial(ctx: Context, weights: Array, n: Any, replacement: bool, **options: Any) -> Array:
    weights = widen(lax.stop_gradient(weights))
    valid = (weights >= 0) & lax.is_finite(weights)
    ctx.check(valid, "probability tensor contains either `inf`, `nan` or element < 0")
    ctx.check(jnp.sum(weights, -1) > 0, "invalid multinomial distribution (probabilities sum to 0)")
    if is_empty(ctx.shape):
        return full(ctx.shape, 0, ctx.dtype)
    if replacement and n != 1:
        bounds = jnp.cumsum(weights, -1)
        # A parallel sum can step where a weight is zero; such a class must stay impossible.
        bounds = lax.cummax(jnp.where(weights > 0, bounds, 0), weights.ndim - 1)
        draws = (1 - random.uniform(ctx.key(), ctx.shape, weights.dtype)) * bounds[..., -1:]
        return jnp.vectorize(jnp.searchsorted, signature="(c),(n)->(n)")(bounds, draws)
    # A race of exponential clocks: the order of arrival is a draw without replacement.
    scores = lax.log(weights) + random.gumbel(ctx.key(), weights.shape, weights.dtype)
    return jnp.argmax(scores, -1, keepdims=True) if n == 1 else lax.top_k(scores, n)[1]


@rule("poisson")
def _poisson(ctx: Context, rate: Array, generator: None) -> Array:
    ctx.check(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    return random.poisson(ctx.key(), jnp.where(rate >= 0, widen(rate), 0))


@rule("binomial")
def _binomial(ctx: Context, trials: Array, p: Array, generator: None) -> Array:
    dtype = jax_dtype(torch.float64) if ctx.target.float_bits == 64 else accumulator(ctx.dtype)
    return random.binomial(ctx.key(), cast(trials, dtype), cast(p, dtype), ctx.shape, dtype)


@rule("_standard_gamma")
def _gamma(ctx: Context, shape: Array, generator: None) -> Array:
    draws = random.gamma(ctx.key(), widen(shape), dtype=accumulator(ctx.dtype))
    return jnp.maximum(draws, float(jnp.finfo(ctx.dtype).tiny))


@rule("_sample_dirichlet")
def _dirichlet(ctx: Context, concentration: Array, generator: None) -> Array:
    draws = random.dirichlet(ctx.key(), widen(concentration), dtype=accumulator(ctx.dtype))
    limits = jnp.finfo(ctx.dtype)
    return jnp.clip(draws, float(limits.tiny), 1 - float(limits.epsneg))


@rule("rrelu_with_noise_functional")
def _rrelu(
    ctx: Context, x: Array, noise: Array, low: float, high: float, training: bool, generator: None
) -> tuple[Array, Array]:
    if not training:
        return select(x > 0, x, widen(x) * ((low + high) / 2), x.dtype), noise
    slopes = select(x <= 0, _uniform(ctx, x, low, high), 1, x.dtype)
    return x * slopes, slopes


@decomposition("rrelu_with_noise.default")
def _rrelu_writing_noise(x: torch.Tensor, noise: torch.Tensor, *options: Any) -> torch.Tensor:
    result, slopes = torch.ops.aten.rrelu_with_noise_functional(x, noise, *options)
    noise.copy_(slopes)
    return result
