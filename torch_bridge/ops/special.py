"""Special functions: the gamma and error families, and orthogonal polynomials."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops.registry import Context, rule


def register_real(name: str, function: Callable[..., Array]) -> None:
    """Register an elementwise function, given operands of one shape and one wide float type."""

    @rule(*name.split())
    def lower(ctx: Context, *operands: Any) -> Array:
        dtype = accumulator(ctx.dtype)
        return function(*(jnp.broadcast_to(jnp.asarray(x, dtype), ctx.shape) for x in operands))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(np.inf, -x), lax.digamma(x))


def _trigamma(x: Array) -> Array:
    mirrored = x < 0.5
    tail = _zeta(jnp.full_like(x, 2), jnp.where(mirrored, 1 - x, x))
    return jnp.where(mirrored, (np.pi / jnp.sin(np.pi * x)) ** 2 - tail, tail)


def _zeta(x: Array, q: Array) -> Array:
    # XLA's series is only valid for a positive q, so the terms before that are summed here.
    pole = (q <= 0) & (q == jnp.floor(q))
    steps = lax.stop_gradient(jnp.where((q < 0) & ~pole, jnp.ceil(-q), 0))

    def add_term(k: Array, total: Array) -> Array:
        return total + jnp.where(k < steps, (plain_q + k.astype(q.dtype)) ** -plain_x, 0)

    plain_x, plain_q = lax.stop_gradient((x, q))
    head = lax.fori_loop(0, steps.max(initial=0).astype(np.int32), add_term, jnp.zeros_like(q))
    value = jnp.where(pole, np.inf, head + special.zeta(x, q + steps))
    value = jnp.where((q == np.inf) & (x > 1), 0, value)
    return jnp.where(x == 1, np.inf, jnp.where(x < 1, np.nan, value))


@rule("polygamma")
def _polygamma(ctx: Context, n: int, x: Array) -> Array:
    x = x.astype(accumulator(ctx.dtype))
    if n < 2:
        return _trigamma(x) if n else _digamma(x)
    factorial = jnp.exp(jnp.asarray(math.lgamma(n + 1), x.dtype))
    return (-1) ** (n + 1) * factorial * _zeta(jnp.full_like(x, n + 1), x)


def _incomplete_gamma(upper: bool, a: Array, x: Array) -> Array:
    value = (lax.igammac if upper else lax.igamma)(a, x)
    nothing, everything = (x == 0) | jnp.isinf(a), (a == 0) | jnp.isinf(x)
    value = jnp.where(nothing, float(upper), jnp.where(everything, float(not upper), value))
    undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & nothing)
    return jnp.where(undefined, np.nan, value)


def _grown(scaled: Callable[[Array], Array], x: Array) -> Array:
    return scaled(x) * jnp.exp(jnp.abs(x))


def _spherical_j0(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, jnp.where(x == 0, 1, jnp.sin(x) / jnp.where(x == 0, 1, x)))


def _erfcx(x: Array) -> Array:
    # JAX's own gives zero in float32 near 9.3, where erfc has underflowed.
    near, far = jnp.minimum(x, 6), jnp.maximum(x, 6)
    fraction = far
    for k in range(16, 0, -1):
        fraction = far + (k / 2) / fraction
    return jnp.where(
        x > 6, 1 / (math.sqrt(np.pi) * fraction), jnp.exp(near * near) * lax.erfc(near)
    )


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    low, high = jnp.minimum(t, -0.5), jnp.where(x < -1, 0, t)
    tail = jnp.log(_erfcx(-low) / 2) - low * low
    return jnp.where(x < -1, tail, jnp.log1p(-lax.erfc(high) / 2))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "erfinv": lax.erf_inv,
    "special_erfcx": _erfcx,
    "special_ndtri": lambda p: jnp.where((p < 0) | (p > 1), np.nan, special.ndtri(p)),
    "special_log_ndtr": _log_ndtr,
    "special_entr": special.entr,
    "lgamma": lax.lgamma,
    "digamma": _digamma,
    "special_zeta": _zeta,
    "igamma": functools.partial(_incomplete_gamma, False),
    "igammac": functools.partial(_incomplete_gamma, True),
    "i0 special_modified_bessel_i0": functools.partial(_grown, lax.bessel_i0e),
    "special_i1 special_modified_bessel_i1": functools.partial(_grown, lax.bessel_i1e),
    "special_i0e": lax.bessel_i0e,
    "special_i1e": lax.bessel_i1e,
    "special_spherical_bessel_j0": _spherical_j0,
}
for _name, _function in _FUNCTIONS.items():
    register_real(_name, _function)


def _recurrence(first: Any, following: Any, x: Array, degree: Array) -> Array:
    """The polynomial of each degree, from that of degree one and a three-term recurrence."""
    x, degree = lax.stop_gradient(x), lax.stop_gradient(degree).astype(np.int32)

    def advance(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        older, newer = pair
        return newer, jnp.where(k < degree, following(k.astype(x.dtype), x, newer, older), newer)

    _, value = lax.fori_loop(1, degree.max(initial=0), advance, (jnp.ones_like(x), first(x)))
    return jnp.where(degree < 0, 0, jnp.where(degree == 0, 1, value))


def _chebyshev(slope: int, offset: int, shifted: bool, x: Array, degree: Array) -> Array:
    x = 2 * x - 1 if shifted else x
    return _recurrence(lambda x: slope * x + offset, lambda k, x, p, q: 2 * x * p - q, x, degree)


def _hermite(scale: int, x: Array, degree: Array) -> Array:
    limit = 512 if x.dtype == np.float64 else 128  # Above it, torch gives NaN.
    capped = jnp.minimum(degree, limit)
    value = _recurrence(lambda x: scale * x, lambda k, x, p, q: scale * (x * p - k * q), x, capped)
    return jnp.where(degree >= limit + 1, np.nan, value)


_POLYNOMIALS: dict[str, Callable[..., Array]] = {
    "hermite_polynomial_h": functools.partial(_hermite, 2),
    "hermite_polynomial_he": functools.partial(_hermite, 1),
    "laguerre_polynomial_l": functools.partial(
        _recurrence, lambda x: 1 - x, lambda k, x, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1)
    ),
    "legendre_polynomial_p": functools.partial(
        _recurrence, lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _prefix in ("", "shifted_"):
        _function = functools.partial(_chebyshev, *_line, bool(_prefix))
        _POLYNOMIALS[f"{_prefix}chebyshev_polynomial_{_kind}"] = _function
for _name, _function in _POLYNOMIALS.items():
    register_real(f"special_{_name}", _function)
