"""The elementwise work and the sums that end a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from native_cases import check, heads_in, normal, seeds

from torch_bridge import native
from torch_bridge.native.graph import fusion
from torch_bridge.xla.jaxprs import rewritten

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, 3e38, -3e38, 88.7, 88.8, -87.3])


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lax.exp, np.exp),
        (lax.tanh, np.tanh),
        (lax.erf, scipy.special.erf),
        (lax.logistic, scipy.special.expit),
        (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    ],
    ids=lambda function: function.__name__,
)
def test_a_function_is_right_to_the_last_bits(function, exact, monkeypatch):
    ranges = [np.linspace(-reach, reach, 10_001, dtype=np.float32) for reach in (0.01, 10, 87)]
    x = np.concatenate([*ranges, SPECIAL])
    monkeypatch.setattr(fusion, "_CHEAP_COPY", x.size)
    lowered = jax.jit(rewritten(function, native.with_kernels)).lower(x)
    assert heads_in(lowered) == ["rows"]
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64)).astype(np.float32)
    got = np.asarray(lowered.compile()(x))
    np.testing.assert_allclose(got, want, rtol=4e-7, atol=0)
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.parametrize("columns", [8, 13, 1100])
def test_a_rows_maximum_and_sum_keep_nans_and_infinities(columns):
    x = normal(np.random.default_rng(0), 6, columns)
    x[0, 0], x[1, -1], x[2, 3], x[3], x[4, :2] = np.nan, np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    found = jax.jit(rewritten(lambda x: (x.max(1), x.sum(1)), native.with_kernels))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, (x.max(1), x.sum(1)), atol=1e-4)


@pytest.mark.parametrize("shape", [(2**18, 16), (16, 2**18)])
def test_a_long_sum_keeps_its_digits(shape):
    total = rewritten(lambda x: x.sum(np.argmax(shape)), native.with_kernels)
    np.testing.assert_allclose(jax.jit(total)(np.full(shape, 0.1, np.float32)), 2**18 / 10, 1e-5)


def test_a_users_shard_map_is_left_to_xla():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    split = {"mesh": mesh, "in_specs": jax.P("data"), "out_specs": jax.P("data")}
    square = jax.shard_map(lambda x: jnp.sin(x @ x) + x, **split)
    assert not check(square, normal(np.random.default_rng(0), 20, 20))


def _step(random, values, given):
    """A new value of the others' shape. Some steps fuse, and others have to end a tail."""
    x, y = (values[-1 - min(int(random.geometric(0.5)) - 1, len(values) - 1)] for _ in range(2))
    weight, mask, column = given
    steps = [
        lambda: x + y,
        lambda: x * jnp.tanh(y),
        lambda: jnp.where(x > 0.1, x, y * 0.5),
        lambda: jnp.where(mask, x, 1.5),
        lambda: jnp.where(mask[:, :, :1] & (y < 1), -x, column),
        lambda: jnp.maximum(x, column) - jnp.minimum(y, 0.25),
        lambda: x * (y >= 0.2).astype(x.dtype),
        lambda: x @ weight,
        lambda: (x @ weight.T + column) * lax.logistic(y),
        lambda: jax.nn.softmax(x) * 4,
        lambda: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1),
        lambda: x - y.mean((0, 1)),
        lambda: x + (y * x).mean(1, keepdims=True),
        lambda: x - y.max(-1, keepdims=True),
        lambda: jnp.sin(x) + y,
        lambda: x[:, ::-1] + y[:1],
        lambda: jnp.abs(x.reshape(-1, x.shape[-1])).reshape(x.shape),
        lambda: x.swapaxes(0, 1).reshape(x.shape) + y,
        lambda: jnp.concatenate([x[..., 3:] * 0.5, lax.erf(y[..., :3])], -1),
        lambda: lax.cond(column[0] > 0, lambda: x @ weight + y, lambda: x - y),
        lambda: lax.fori_loop(0, 2, lambda _, z: jnp.tanh(z @ weight + y), x),
    ]
    return steps[random.integers(len(steps))]()


@pytest.mark.parametrize("seed", seeds(8, 400))
def test_a_random_program(seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice(x)) for x in ([1, 2, 3], [1, 5, 18, 40], [8, 19, 32, 150])]

    def program(x, y, *given):
        choices, values = np.random.default_rng(seed), [x, y]
        for _ in range(14):
            values.append(_step(choices, values, given))
        return values[-1], values[choices.integers(2, 15)], values[choices.integers(2, 15)].sum(-1)

    weight = normal(random, shape[2], shape[2]) / shape[2] ** 0.5
    given = weight, random.random(shape) < 0.7, normal(random, shape[2])
    assert check(program, normal(random, *shape), normal(random, *shape), *given, tolerance=1e-4)
