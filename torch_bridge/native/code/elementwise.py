"""JAX's elementwise primitives on vectors of float32 and of bits.

Arithmetic is rounded after each step, as in eager PyTorch. The series are within 4e-7 of the
true value, relatively. Those of `erf` and `tanh` are rational fits for the least largest error.
"""

import math
import operator
from collections.abc import Callable, Sequence

from torch_bridge.native.code.values import FLOAT, Value

_ERF = (
    [1.1283791, 0.18789966, 0.05247996, 0.003674012, 0.0002856761, 2.1082592e-06],
    [1.0, 0.49985462, 0.113129765, 0.014785057, 0.0011455195, 3.873177e-05],
    3.85,
)
_TANH = (
    [1.0, 0.13381028, 0.0034955908, 2.0609124e-05, 1.3354714e-08],
    [1.0, 0.46714345, 0.025876993, 0.0003285639, 7.776581e-07],
    9.0,
)
SERIES = frozenset({"erf", "exp", "logistic", "tanh"})
_AS_IN_PYTHON = "add", "sub", "mul", "neg", "lt", "le", "gt", "ge"
_WHOLE = 1.5 * 2**23  # A sum with this is whole, and has the other term in its low bits.
_LN2_HIGH = 0.693359375  # With few bits, so that its multiples are exact.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fma", x, coefficient)
    return result


def _exp(x: Value) -> Value:
    x = x.at_least(-105).at_most(89)
    shifted = x.intrinsic("fma", 1 / math.log(2), _WHOLE)
    whole = shifted - _WHOLE
    rest = whole.intrinsic("fma", _LN2_HIGH - math.log(2), whole.intrinsic("fma", -_LN2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    power = shifted.to("bitcast", "i32") - x.like(_WHOLE).to("bitcast", "i32")
    for half in (power >> 1, power - (power >> 1)):  # The whole of it may be too large for a float.
        result *= ((half + 127) << 23).to("bitcast", FLOAT)
    return result


def _levelling(x: Value, above: Sequence[float], below: Sequence[float], reach: float) -> Value:
    """An odd function that is a ratio of polynomials up to `reach`, and 1 from there."""
    size = x.intrinsic("fabs")
    ratio = size * _polynomial(x * x, above) / _polynomial(x * x, below)
    return (size >= reach).choose(1, ratio.at_most(1)).intrinsic("copysign", x)


def larger(x: Value, y: Value) -> Value:
    """The maximum, which is a NaN if either is."""
    return ((y > x) | y.differs(y)).choose(y, x)


PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON},
    "abs": lambda x: x.intrinsic("fabs"),
    "add_any": operator.add,
    "and": operator.and_,
    "div": operator.truediv,
    "eq": Value.equals,
    "erf": lambda x: _levelling(x, *_ERF),
    "exp": _exp,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "max": lambda x, y: x.intrinsic("maximum", y),
    "min": lambda x, y: x.intrinsic("minimum", y),
    "ne": Value.differs,
    "not": lambda x: x ^ 1,
    "or": operator.or_,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "select_n": lambda which, no, yes: which.choose(yes, no),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "square": lambda x: x * x,
    "tanh": lambda x: _levelling(x, *_TANH),
    # These stand for `integer_pow` and `convert_element_type`.
    "cube": lambda x: x * x * x,
    "from_bits": lambda x: x.to("uitofp", FLOAT),
}
