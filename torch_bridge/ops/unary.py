"""Elementwise operators of one tensor."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator, is_complex, is_exact
from torch_bridge.ops.arrays import cast, common, divide, operands, select, widen
from torch_bridge.ops.registry import Context, elementwise, namesakes, rule

Unary = Callable[[Any], Any]


def _round(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _reciprocal(x: Array) -> Array:
    return lax.div(np.ones((), x.dtype), x)


def _sign(x: Array) -> Array:
    if is_exact(x.dtype):
        return x if x.dtype == bool else lax.sign(x)
    if is_complex(x.dtype):
        return lax.sign(x)
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)  # Zero for NaN, unlike lax.sign.


def _angle(x: Array) -> Array:
    if is_complex(x.dtype):
        return lax.atan2(lax.imag(x), lax.real(x))
    # Releases of PyTorch disagree on the angle of -0.0.
    negative = jnp.signbit(x) if torch.tensor(-0.0, device="cpu").angle() else x < 0
    return jnp.where(x != x, x, jnp.where(negative, math.pi, 0))


def _exp2(x: Array) -> Array:
    # lax.exp2 goes through exp, and so misses the exact powers of two.
    return lax.pow(cast(2, x.dtype), x)


def _logarithm(base: int) -> Unary:
    def logarithm(x: Array) -> Array:
        result = lax.log(x) * (1 / math.log(base))
        if is_complex(x.dtype):
            return result
        # Whole powers have to come out whole: callers take the floor or the ceiling.
        whole = _round(result)
        exact = lax.pow(cast(base, x.dtype), whole) == x
        return result + lax.stop_gradient(
            jnp.where(exact & lax.is_finite(whole), whole - result, 0)
        )

    return logarithm


# Computed in floating point whatever the input is, and in float32 for the narrower floats.
_FLOATING: dict[str, Unary] = {
    **namesakes(lax, "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp expm1 log log1p"),
    **namesakes(lax, "rsqrt sin sinh sqrt tan tanh"),
    "deg2rad": lambda x: x * (math.pi / 180),
    "exp2": _exp2,
    "log10": _logarithm(10),
    "log2": _logarithm(2),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": _reciprocal,
    "sigmoid": lax.logistic,
}

# These leave integers as they are.
_ROUNDING = {"ceil": lax.ceil, "floor": lax.floor, "round.default": _round, "trunc": jnp.trunc}

# Computed in the input's own dtype.
_PLAIN: dict[str, Unary] = {
    **namesakes(jnp, "conj imag isfinite isinf isneginf isposinf real"),
    **namesakes(lax, "bitwise_not neg"),
    "_conj": jnp.conj,
    "_conj_physical": jnp.conj,
    "_neg_view": lax.neg,
    "abs": lambda x: x if x.dtype.kind in "bu" else lax.abs(x),
    "angle": _angle,
    "conj_physical": jnp.conj,
    "frac": lambda x: x - jnp.trunc(x),
    "isnan": lambda x: lax.ne(x, x),
    "logical_not": lambda x: lax.bitwise_not(cast(x, bool)),
    "sgn": _sign,
    "sign": _sign,
    "signbit": lambda x: x < 0 if is_exact(x.dtype) else jnp.signbit(widen(x)),
}


elementwise(_FLOATING, lambda function, ctx, x: function(cast(x, accumulator(ctx.dtype))))
elementwise(_ROUNDING, lambda function, ctx, x: x if is_exact(x.dtype) else function(x))
elementwise(_PLAIN, lambda function, ctx, x: function(x))


@rule("round.decimals")
def _round_decimals(ctx: Context, x: Array, *, decimals: int) -> Array:
    if is_exact(x.dtype):
        return x
    x, scale = operands(accumulator(x.dtype), x, 10.0 ** abs(decimals))
    return divide(_round(x * scale), scale) if decimals >= 0 else _round(divide(x, scale)) * scale


@rule("nan_to_num")
def _nan_to_num(ctx: Context, x: Array, nan: Any, posinf: Any, neginf: Any) -> Array:
    if is_exact(x.dtype):
        return x
    if is_complex(x.dtype):
        parts = (_nan_to_num(ctx, part, nan, posinf, neginf) for part in (x.real, x.imag))
        return lax.complex(*parts)
    most = float(jnp.finfo(x.dtype).max)
    result = select(x != x, nan or 0, x, x.dtype)
    result = select(x == np.inf, most if posinf is None else posinf, result, x.dtype)
    return select(x == -np.inf, -most if neginf is None else neginf, result, x.dtype)


@rule("frexp.Tensor", "prims::frexp")
def _frexp(ctx: Context, x: Array) -> tuple[Array, Array]:
    return jnp.frexp(widen(x))


@rule("complex")
def _complex(ctx: Context, real: Array, imag: Array) -> Array:
    return lax.complex(*common(real, imag))


@rule("polar")
def _polar(ctx: Context, length: Array, angle: Array) -> Array:
    length, angle = operands(length.dtype, length, angle)
    return lax.complex(length * lax.cos(angle), length * lax.sin(angle))
