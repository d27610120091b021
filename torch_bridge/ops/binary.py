"""Elementwise operators of several tensors, any of which may be a Python scalar."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import SCALARS, accumulator, is_complex, is_exact
from torch_bridge.ops.arrays import cast, common, divide, maximum, minimum, operands, select
from torch_bridge.ops.axes import is_empty
from torch_bridge.ops.registry import Context, elementwise, namesakes, rule

Binary = Callable[[Any, Any], Any]


def _wide(ctx: Context, *values: Any) -> list[Any]:
    """Operands rounded to the result's dtype, in the dtype that torch computes in."""
    return operands(accumulator(ctx.dtype), *(cast(value, ctx.dtype) for value in values))


def _scaling(ctx: Context, x: Any, y: Any) -> list[Any]:
    """Operands of a product or a quotient: torch does not round a scalar factor to half."""
    if getattr(y, "ndim", 0):
        return operands(ctx.dtype, x, y)
    return operands(accumulator(ctx.dtype), cast(x, ctx.dtype), y)


def _is_one(value: Any) -> bool:
    return isinstance(value, SCALARS) and value == 1


def plus(x: Any, y: Any) -> Array:
    """`lax.add`, extended to bool."""
    return lax.bitwise_or(x, y) if x.dtype == bool else lax.add(x, y)


def times(x: Any, y: Any) -> Array:
    """`lax.mul`, extended to bool."""
    return lax.bitwise_and(x, y) if x.dtype == bool else lax.mul(x, y)


def _combine(ctx: Context, function: Binary, x: Any, y: Any, alpha: Any) -> Array:
    if _is_one(alpha):
        return function(*operands(ctx.dtype, x, y))
    x, y, alpha = _wide(ctx, x, y, alpha)
    return function(x, times(y, alpha))


@rule("add", "prims::add")
def _add(ctx: Context, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _combine(ctx, plus, x, y, alpha)


@rule("sub", "prims::sub")
def _sub(ctx: Context, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _combine(ctx, lax.sub, x, y, alpha)


@rule("rsub")
def _rsub(ctx: Context, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _combine(ctx, lax.sub, y, x, alpha)


@rule("mul", "prims::mul")
def _mul(ctx: Context, x: Any, y: Any) -> Array:
    return times(*_scaling(ctx, x, y))


def _check_divisor(ctx: Context, y: Any) -> None:
    known = isinstance(y, np.ndarray) and y.all()
    if is_exact(y.dtype) and not known and not is_empty(ctx.shape):
        ctx.check(y != 0, "ZeroDivisionError: an integer is divided by zero")


def _rounds_down(remainder: Array, y: Any) -> Array:
    """Where truncating the quotient has rounded it up."""
    return (remainder != 0) & ((remainder < 0) != (y < 0))


def _floor_quotient(x: Any, y: Any) -> Array:
    remainder = lax.rem(x, y)
    correction = cast(_rounds_down(remainder, y), x.dtype)
    if is_exact(x.dtype):
        return lax.div(x, y) - correction
    quotient = lax.round(lax.div(x - remainder, y) - correction)
    plain = lax.div(x, y)
    return jnp.where(y == 0, plain, jnp.where(quotient == 0, jnp.copysign(0, plain), quotient))


@rule("div", "prims::div")
def _div(ctx: Context, x: Any, y: Any, *, rounding_mode: str | None = None) -> Array:
    x, y = _scaling(ctx, x, y)
    _check_divisor(ctx, y)
    if rounding_mode == "floor":
        return _floor_quotient(*operands(accumulator(x.dtype), x, y))
    quotient = divide(x, y)
    return jnp.trunc(quotient) if rounding_mode and not is_exact(x.dtype) else quotient


@rule("floor_divide")
def _floor_divide(ctx: Context, x: Any, y: Any) -> Array:
    return _div(ctx, x, y, rounding_mode="floor")


@rule("fmod", "prims::fmod")
def _fmod(ctx: Context, x: Any, y: Any) -> Array:
    x, y = _wide(ctx, x, y)
    _check_divisor(ctx, y)
    return lax.rem(x, y)


@rule("remainder", "prims::remainder")
def _remainder(ctx: Context, x: Any, y: Any) -> Array:
    remainder, y = _wide(ctx, _fmod(ctx, x, y), y)
    return lax.select(_rounds_down(remainder, y), remainder + y, remainder)


def _integer_power(x: Any, y: Any) -> Array:
    """By squaring, over every bit of the exponent, so that overflow wraps around as in torch."""

    def step(_: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, base, rest = state
        return jnp.where(rest & 1, result * base, result), base * base, rest >> 1

    x, y = jnp.broadcast_arrays(x, y)
    result = lax.fori_loop(0, 8 * x.dtype.itemsize, step, (jnp.ones_like(x), x, abs(y)))[0]
    return jnp.where((y < 0) & (abs(x) != 1), 0, result)


@rule("pow", "prims::pow")
def _pow(ctx: Context, x: Any, y: Any) -> Array:
    if ctx.dtype == bool:
        x, y = operands(bool, x, y)
        return x | ~y
    if isinstance(y, (int, float)):
        (x,) = _wide(ctx, x)
        if y in (0.5, -0.5):
            return lax.sqrt(x) if y > 0 else lax.rsqrt(x)
        if is_exact(x.dtype) or y in (-2, -1, 0, 1, 2, 3, 4):
            return lax.integer_pow(x, int(y))
    x, y = _wide(ctx, x, y)
    return _integer_power(x, y) if is_exact(x.dtype) else lax.pow(x, y)


def _xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & (y == y), 0, x * lax.log(y))


def _shift_right(x: Array, y: Array) -> Array:
    unsigned = x.dtype.kind == "u"
    return lax.shift_right_logical(x, y) if unsigned else lax.shift_right_arithmetic(x, y)


# Computed in the result's dtype.
_PLAIN: dict[str, Binary] = {
    **namesakes(jnp, "copysign fmax fmin gcd lcm"),
    **namesakes(lax, "bitwise_and bitwise_or bitwise_xor nextafter shift_left"),
    "__lshift__": lax.shift_left,
    "__rshift__": _shift_right,
    "bitwise_left_shift": lax.shift_left,
    "bitwise_right_shift": _shift_right,
    "clamp_max": minimum,
    "clamp_min": maximum,
    "heaviside": lambda x, y: select(x == 0, y, x > 0, x.dtype),
    "logical_and": lax.bitwise_and,
    "logical_or": lax.bitwise_or,
    "logical_xor": lax.bitwise_xor,
    "maximum": maximum,
    "minimum": minimum,
    "shift_right_arithmetic": _shift_right,
}

# Computed in float32 for the narrower floats.
_WIDE: dict[str, Binary] = {"atan2": lax.atan2, "hypot": jnp.hypot, "xlogy": _xlogy}


def _widened(function: Binary, ctx: Context, x: Any, y: Any) -> Array:
    return function(*_wide(ctx, x, y))


elementwise(_PLAIN, lambda function, ctx, x, y: function(*operands(ctx.dtype, x, y)))
elementwise(_WIDE, _widened)
elementwise(namesakes(lax, "eq ge gt le lt ne"), lambda function, ctx, *xs: function(*common(*xs)))


def _real(*tensors: Any) -> bool:
    """JAX and torch choose different branches of the complex logarithm."""
    return not any(x.is_complex() for x in tensors)


elementwise(namesakes(jnp, "logaddexp logaddexp2"), _widened, supports=_real)


@rule("where.self", "prims::where")
def _where(ctx: Context, mask: Array, chosen: Any, other: Any) -> Array:
    return select(mask, chosen, other, ctx.dtype)


@rule("masked_fill")
def _masked_fill(ctx: Context, x: Array, mask: Array, value: Any) -> Array:
    return select(mask, value, x, ctx.dtype)


@rule("clamp", "hardtanh")
def _clamp(ctx: Context, x: Array, low: Any, high: Any) -> Array:
    if low is not None:
        x = maximum(*operands(ctx.dtype, x, low))
    return x if high is None else minimum(*operands(ctx.dtype, x, high))


@rule("lerp")
def _lerp(ctx: Context, start: Array, end: Array, weight: Any) -> Array:
    start, end, weight = operands(accumulator(ctx.dtype), start, end, weight)
    # Each half starts from its own end, so that both ends are hit exactly.
    near = abs(weight) < 0.5
    step = select(near, weight, weight - 1, start.dtype)
    return select(near, start, end, start.dtype) + step * (end - start)


@rule("addcmul")
def _addcmul(ctx: Context, x: Array, left: Array, right: Array, *, value: Any) -> Array:
    x, left, right, value = operands(accumulator(ctx.dtype), x, left, right, value)
    return plus(x, times(times(value, left), right))


@rule("addcdiv")
def _addcdiv(ctx: Context, x: Array, left: Array, right: Array, *, value: Any) -> Array:
    x, left, right, value = operands(accumulator(ctx.dtype), x, left, right, value)
    return x + lax.mul(value, left) / right


@rule("ldexp.Tensor")
def _ldexp(ctx: Context, x: Array, exponent: Array) -> Array:
    dtype = accumulator(ctx.dtype)
    if is_exact(exponent.dtype) and not is_complex(dtype):
        return jnp.ldexp(cast(x, dtype), cast(exponent, np.int32))
    return cast(x, dtype) * lax.pow(cast(2, dtype), cast(exponent, dtype))
