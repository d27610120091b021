"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator, is_complex, is_float, jax_dtype
from torch_bridge.ops.arrays import cast, divide, full, select, widen
from torch_bridge.ops.axes import at_least_1d, axes, axis, is_empty, unreduce
from torch_bridge.ops.registry import Context, rule

Dims = int | Sequence[int] | None
Reduce = Callable[[Array, tuple[int, ...]], Array]


def _count(x: Array, dims: Sequence[int]) -> Any:
    return math.prod(x.shape[dim] for dim in dims)


def _sum(x: Array, dims: tuple[int, ...]) -> Array:
    return lax.reduce_or(x, dims) if x.dtype == bool else lax.reduce_sum(x, dims)


def _prod(x: Array, dims: tuple[int, ...]) -> Array:
    return lax.reduce_and(x, dims) if x.dtype == bool else lax.reduce_prod(x, dims)


def _mean(x: Array, dims: tuple[int, ...]) -> Array:
    return divide(lax.reduce_sum(x, dims), cast(_count(x, dims), x.dtype))


def _keeping_nan(result: Array, x: Array, dims: tuple[int, ...]) -> Array:
    """XLA's kernels for large maxima and minima on the CPU skip NaN."""
    if not is_float(x.dtype):
        return result
    return select(lax.reduce_or(lax.ne(x, x), dims), np.nan, result, x.dtype)


def _require_entries(x: Array, dims: tuple[int, ...]) -> None:
    if is_empty([x.shape[dim] for dim in dims]):
        raise ValueError("there is no maximum or minimum of nothing")


def _max(x: Array, dims: tuple[int, ...]) -> Array:
    _require_entries(x, dims)
    return _keeping_nan((lax.reduce_or if x.dtype == bool else lax.reduce_max)(x, dims), x, dims)


def _min(x: Array, dims: tuple[int, ...]) -> Array:
    _require_entries(x, dims)
    return _keeping_nan((lax.reduce_and if x.dtype == bool else lax.reduce_min)(x, dims), x, dims)


def _logsumexp(x: Array, dims: tuple[int, ...]) -> Array:
    if is_empty(x.shape):
        return lax.log(lax.reduce_sum(x, dims))
    peak = lax.stop_gradient(lax.reduce_max(jnp.real(x), dims))
    peak = select(lax.is_finite(peak), peak, 0, x.dtype)
    return lax.log(lax.reduce_sum(lax.exp(x - unreduce(peak, dims, x.shape)), dims)) + peak


# The input is cast to the result's dtype, and accumulated in float32 for the narrower floats.
_REDUCTIONS: dict[str, Reduce] = {
    "amax max.default prims::amax": _max,
    "amin min.default prims::amin": _min,
    "logsumexp.default": _logsumexp,
    "mean.default mean.dim": _mean,
    "nansum": lambda x, dims: _sum(select(x != x, 0, x, x.dtype), dims),
    "prod.default prod.dim_int prims::prod": _prod,
    "sum.default sum.dim_IntList prims::sum": _sum,
}


def _reduction(function: Reduce) -> Callable[..., Array]:
    def lower(ctx: Context, x: Array, dims: Dims = None, keep: bool = False, **dtype: Any) -> Array:
        return lax.reshape(function(widen(cast(x, ctx.dtype)), axes(x, dims)), ctx.shape)

    return lower


for _names, _function in _REDUCTIONS.items():
    rule(*_names.split())(_reduction(_function))


def _logical(function: Reduce) -> Callable[..., Array]:
    def lower(ctx: Context, x: Array, dims: Dims = None, keep: bool = False) -> Array:
        # Here alone, an empty list of dimensions means none.
        over = () if dims in ([], ()) else axes(x, dims)
        return lax.reshape(function(cast(x, bool), over), ctx.shape)

    return lower


rule("all.default", "all.dim", "all.dims", "_is_all_true")(_logical(lax.reduce_and))
rule("any.default", "any.dim", "any.dims", "_is_any_true")(_logical(lax.reduce_or))


@rule("count_nonzero")
def _count_nonzero(ctx: Context, x: Array, dims: Dims) -> Array:
    return lax.reduce_sum(cast(cast(x, bool), ctx.dtype), axes(x, dims))


@rule("aminmax")
def _aminmax(ctx: Context, x: Array, *, dim: int | None, keepdim: bool) -> tuple[Array, ...]:
    return tuple(lax.reshape(pick(x, axes(x, dim)), ctx.shape) for pick in (_min, _max))


def _position(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(ctx: Context, x: Array, dim: int | None, keep: bool) -> Array:
        x, dim = (jnp.ravel(x), 0) if dim is None else (at_least_1d(x), axis(x, dim))
        large = isinstance(x.shape[dim], int) and x.shape[dim] >= 2**31
        return lax.reshape(function(x, dim, np.int64 if large else np.int32), ctx.shape)

    return lower


def _with_position(value: Reduce, position: Callable[..., Array]) -> Callable[..., Any]:
    def lower(ctx: Context, x: Array, dim: int, keep: bool) -> tuple[Array, Array]:
        return lax.reshape(value(x, axes(x, dim)), ctx.shape), position(ctx, x, dim, keep)

    return lower


rule("argmax")(_position(lax.argmax))
rule("argmin")(_position(lax.argmin))
rule("max.dim")(_with_position(_max, _position(lax.argmax)))
rule("min.dim")(_with_position(_min, _position(lax.argmin)))


def _squared(x: Array) -> Array:
    return lax.real(x * lax.conj(x)) if is_complex(x.dtype) else lax.mul(x, x)


@rule("var_mean.correction")
def _var_mean(
    ctx: Context, x: Array, dims: Dims, correction: Any = None, **options: Any
) -> tuple[Array, Array]:
    x, over = widen(x), axes(x, dims)
    mean = _mean(x, over)
    squares = lax.reduce_sum(_squared(x - unreduce(mean, over, x.shape)), over)
    spent = cast(1 if correction is None else correction, squares.dtype)
    freedom = lax.max(cast(_count(x, over), squares.dtype) - spent, cast(0, squares.dtype))
    return lax.reshape(squares / freedom, ctx.shape), lax.reshape(mean, ctx.shape)


@rule("std_mean.correction")
def _std_mean(ctx: Context, *args: Any, **options: Any) -> tuple[Array, Array]:
    variance, mean = _var_mean(ctx, *args, **options)
    return lax.sqrt(variance), mean


rule("var.correction", "prims::var")(lambda *args, **options: _var_mean(*args, **options)[0])
rule("std.correction")(lambda *args, **options: _std_mean(*args, **options)[0])


@rule("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
@rule("norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def _norm(
    ctx: Context, x: Array, order: Any, dims: Dims = None, keep: bool = False, **dtype: Any
) -> Array:
    over = axes(x, dims)
    size = cast(lax.abs(x) if is_complex(x.dtype) else x, accumulator(ctx.dtype))
    if order is None or order == 2:
        norm = lax.sqrt(lax.reduce_sum(lax.mul(size, size), over))
    elif order == 0:
        norm = lax.reduce_sum(cast(size != 0, size.dtype), over)
    elif order == 1:
        norm = lax.reduce_sum(lax.abs(size), over)
    elif abs(order) == math.inf:
        norm = (_max if order > 0 else _min)(lax.abs(size), over)
    else:
        norm = lax.reduce_sum(lax.abs(size) ** float(order), over) ** (1 / order)
    return lax.reshape(norm, ctx.shape)


def _scan(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(ctx: Context, x: Array, dim: int, **dtype: Any) -> Array:
        x = widen(cast(x, ctx.dtype))
        return function(x, axis(x, dim)) if x.ndim and not is_empty(x.shape) else x

    return lower


rule("cumsum.default")(_scan(lax.cumsum))
rule("logcumsumexp.default", "_logcumsumexp", supports=lambda x, dim: not x.is_complex())(
    _scan(lax.cumlogsumexp)
)


@rule("cumprod.default")
def _cumprod(ctx: Context, x: Array, dim: int, **dtype: Any) -> Array:
    """In float64, as eager's on a CPU. XLA multiplies runs first, which can overflow and drift."""
    wide = jax_dtype(torch.float64) if ctx.target.float_bits == 64 else np.float32

    def product(x: Array, dim: int) -> Array:
        return lax.cumprod(cast(x, wide) if x.dtype == np.float32 else x, dim)

    return _scan(product)(ctx, x, dim)


def _running(function: Callable[..., Array]) -> Callable[..., Any]:
    def lower(ctx: Context, x: Array, dim: int) -> tuple[Array, Array]:
        if not x.ndim or is_empty(x.shape):
            return x, full(x.shape, 0, np.int32)
        x, dim = cast(x, np.uint8) if x.dtype == bool else x, axis(x, dim)
        values = function(x, dim)
        # The index is that of the latest entry to equal the extreme so far; NaN beats everything.
        index = lax.broadcasted_iota(np.int32, x.shape, dim)
        return values, lax.cummax(select((x == values) | (x != x), index, 0, np.int32), dim)

    return lower


rule("cummax.default")(_running(lax.cummax))
rule("cummin.default")(_running(lax.cummin))
