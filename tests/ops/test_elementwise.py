"""Elementwise rules where JAX's conventions are not torch's."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from rule_cases import INF, NAN, both_raise, cases, few_examples, floats, matches

t = torch.tensor
SPECIAL = t([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 100.0, -100.0])
SIGNED = t([-7, -6, -1, 1, 6, 7])
BYTES = t([1, 44, 255], dtype=torch.uint8)
UNARY = """
    abs acos acosh angle asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
    isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg reciprocal round rsqrt
    sigmoid sign signbit sin sinh sqrt tan tanh trunc
"""
BINARY = """
    add atan2 copysign div eq floor_divide fmax fmin fmod ge heaviside hypot logaddexp logical_xor
    maximum minimum mul ne pow remainder sub xlogy
"""
ACTIVATIONS = "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 silu softplus"
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float64]


def _each(namespace, names):
    return lambda *args: {name: getattr(namespace, name)(*args) for name in names.split()}


@cases(
    unary=(_each(torch, UNARY), SPECIAL),
    whole_vectors=(_each(torch, UNARY), torch.linspace(-3, 3, 400)),
    binary=(_each(torch, BINARY), SPECIAL[:, None], SPECIAL),
    activations=(_each(F, ACTIVATIONS), SPECIAL),
    powers=(lambda x: [x**y for y in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5)], SPECIAL),
    clamp=(lambda x: (x.clamp(1, -1), x.clamp(x.flip(0), x.roll(1))), SPECIAL),
    softmax=(lambda x: (x.softmax(1), x.log_softmax(1)), t([[-INF, -INF], [NAN, 0], [-INF, 0]])),
    safe_softmax=(lambda x: torch._safe_softmax(x, 1), t([[-INF, -INF], [NAN, 0], [-INF, 0]])),
)
def test_special_values(function, args):
    matches(function, *args)


@cases(
    integer_division=(
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")),
        SIGNED[:, None],
        SIGNED,
    ),
    whole_quotients=(lambda x, y: ((x / 41).long(), (x / y).long()), torch.arange(99) * 41, t(41)),
    whole_logarithms=(lambda x: (x.exp2(), x.exp2().log2()), torch.arange(-30.0, 30)),
    whole_decades=(torch.log10, 10.0 ** torch.arange(10)),
    scalars_wrap=(lambda x: (x + 300, x * 300, x < 300, x == -1, x - 2), BYTES),
    wide_integers=(lambda x: (x * 6364136223846793005 + 1, x**5, x << 40), t([3, 2**40, -9])),
    integer_powers=(lambda x, y: x**y, SIGNED[:, None], t([-3, -2, 0, 1, 5, 70])),
    shifts=(lambda x, y: (x << y, x >> y), SIGNED[:, None], t([0, 3, 63, 64])),
    unsigned_shift=(lambda x: x >> 1, BYTES),
    bool_arithmetic=(lambda x, y: (x + y, x * y, x > y), t([[True], [False]]), t([True, False])),
    casts=(lambda x: (x.to(torch.uint8), x.long(), x.bool()), t([-1.5, 0.0, 0.9, 255.9, 257.0])),
    half_factor=(lambda x, y: (x * 0.1, x * y, x / 3.3), floats(64).bfloat16(), t(0.1)),
    half_comparison=(lambda x: x == 0.1, t([0.1, 0.2]).bfloat16()),
    lerp_ends=(torch.lerp, t([1e8, 1e8]), t([0.1, 0.1]), t([0.0, 1.0])),
    round_to_even=(lambda x: (x.round(), x.round(decimals=1)), t([0.5, 1.5, -2.5, 0.25, 4.7])),
)
def test_exact_results(function, args):
    matches(function, *args, exact=True)


def test_nan_survives_fusion_into_a_large_reduction():
    x = floats(100, 100)
    x[3, 3] = NAN
    matches(lambda x: [y.sum(1).isnan() for y in (x.relu(), x.clamp(0, 1), x.maximum(-x))], x)


@pytest.mark.parametrize("function", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(function):
    both_raise(function, SIGNED, t(0))


def test_complex_arithmetic():
    def function(x):
        z = torch.view_as_complex(x)
        return z * z.conj() + 1j, z.abs(), z.angle(), z.sgn(), z.imag, torch.polar(z.abs(), z.real)

    matches(function, floats(5, 2))


_tensors = st.builds(
    lambda shape, dtype: torch.full(shape, 3).to(dtype),
    st.sampled_from([(), (0,), (1,), (2, 1)]),
    st.sampled_from(DTYPES),
)


@few_examples
@hypothesis.given(_tensors, _tensors | st.sampled_from([True, 2, 2.5]))
def test_promotion(left, right):
    matches(lambda x, y: (x + y, x * y, x / y, x < y, torch.where(x > 0, x, y)), left, right)


@cases(
    rounding_by_addition=(lambda x: x + 2.0**23 - 2.0**23, t([1.25, 7.75])),
    round_trip_through_exp=(lambda x: x.exp().log(), t([100.0, -200.0])),
    masked_infinity=(lambda x, mask: x * mask, t([INF, 1.0]), t([False, True])),
)
def test_floats_are_not_taken_for_real_numbers(function, args):
    matches(function, *args, exact=True)


@pytest.mark.xfail(reason="XLA flushes subnormals to zero, and joins products of exponentials")
@cases(
    subnormals=(lambda x: x > 0, t([1e-40, 1.0])),
    overflow_on_the_way=(lambda x, y: x.exp() * y.exp(), t([100.0]), t([-100.0])),
)
def test_known_differences(function, args):
    matches(function, *args, exact=True)
