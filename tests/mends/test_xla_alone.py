"""Each fault that we work around, in JAX alone.

They are expected to fail, but some depend on the processor, so a pass is reported and not an error.
When one passes on the oldest JAX that we support, its fault can leave the targets.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_bridge.targets import Fault


def shows(fault):
    return pytest.mark.xfail(reason=f"{fault}: {fault.value}", raises=AssertionError, strict=False)


def _random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@shows(Fault.LIBRARY_SUMS)
def test_squared_lengths():
    basis, points = _random(3, 3), _random(40_000, 3)
    got = jax.jit(lambda b, p: jnp.square(b @ p.T).sum(0))(basis, points)
    assert np.allclose(got, np.square(basis @ points.T).sum(0), rtol=1e-3)


@shows(Fault.WRITE_READS_ITSELF)
def test_a_shift():
    def delay(x):
        y = x + 1
        return lax.dynamic_update_slice(y, y[:-1], (1, 0))[None]

    x = _random(6, 8)
    assert np.array_equal(jax.jit(delay)(x)[0, 1:], x[:-1] + 1)


@shows(Fault.ROUNDS_TWICE)
def test_the_softmax_of_a_large_product():
    weights = jax.jit(lambda x: jax.nn.softmax(x * 24**-0.5))(np.full((8, 16), -3e38, np.float32))
    assert np.allclose(weights, 1 / 16)


@shows(Fault.SHARES_PADDING)
def test_two_paddings_of_a_split_array():
    def padded(x):
        return [jnp.pad(x, 2, constant_values=fill) for fill in (1, 2)]

    split = NamedSharding(Mesh(jax.devices()[:2], "data"), PartitionSpec("data"))
    x = _random(64)
    assert np.array_equal(jax.jit(padded)(jax.device_put(x, split)), padded(x))


@shows(Fault.MAX_DROPS_NAN)
def test_the_maximum_of_a_nan():
    x = np.ones((64, 4096), np.float32)
    x[:, 7] = np.nan
    assert np.isnan(jax.jit(lambda x: x.max(1))(x)).all()


@shows(Fault.SPLIT_WINDOWS)
def test_a_convolution_along_a_split_axis():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    x, kernel = _random(4, 4, 32), _random(4, 4, 3)
    layouts = (PartitionSpec(None, None, "model"), PartitionSpec("model"))
    split = [jax.device_put(a, NamedSharding(mesh, p)) for a, p in zip((x, kernel), layouts)]
    convolve = jax.jit(lambda x, kernel: lax.conv(x, kernel, (1,), "SAME"))
    assert np.allclose(convolve(*split), convolve(x, kernel), atol=1e-4)


@shows(Fault.SPLIT_WINDOWS)
def test_the_gradient_of_a_grouped_convolution_on_half_a_mesh():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    x, kernel = _random(8, 8, 11), _random(8, 4, 3)

    def total(kernel, x):
        return (lax.conv_general_dilated(x, kernel, [1], "VALID", feature_group_count=2) ** 2).sum()

    gradient = jax.jit(jax.grad(total))
    split = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
    assert np.allclose(gradient(kernel, split), gradient(kernel, x), rtol=1e-3, atol=1e-2)


@shows(Fault.SPLIT_WINDOWS)
def test_a_grouped_convolution_of_width_one_with_split_channels():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    x, kernel = _random(4, 32, 10), _random(32, 8, 1)

    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, [1], "VALID", feature_group_count=4)

    split = jax.jit(convolve, out_shardings=NamedSharding(mesh, PartitionSpec(None, "model")))
    assert np.allclose(split(x, kernel), convolve(x, kernel), atol=1e-3)


@shows(Fault.LONE_STRIDE)
def test_one_element_with_a_stride():
    split = NamedSharding(Mesh(jax.devices()[:4], "data"), PartitionSpec("data"))
    x = _random(4)
    assert jax.jit(lambda x: lax.slice(x, [1], [2], [5]))(jax.device_put(x, split)) == x[1]


def _survives(lines):
    start = """import jax, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
jax.config.update("jax_num_cpu_devices", 4)
"""
    return subprocess.run([sys.executable, "-c", start + "\n".join(lines)]).returncode == 0


@pytest.mark.slow
@shows(Fault.BITS_CRASH)
def test_bits_of_two_narrowed_integers():
    assert _survives([
        "x = jax.numpy.arange(8)",
        "jax.jit(lambda x, y: x.astype('int16') & y.astype('int16'))(x, x)",
    ])  # fmt: skip


@pytest.mark.slow
@shows(Fault.LATE_TRANSPOSE)
def test_a_masked_transposition_times_a_matrix():
    assert _survives([
        "x, where = jax.numpy.ones((20, 8), 'bfloat16'), jax.numpy.where",
        "masked = lambda x, n: where((jax.numpy.arange(20) >= n)[None], 0, x.T)",
        "product = lambda x, n: jax.lax.dot(masked(x, n), x, preferred_element_type='float32')",
        "jax.jit(product)(x, 3).block_until_ready()",
    ])  # fmt: skip


@pytest.mark.slow
@shows(Fault.SLICED_PADDING)
def test_a_slice_of_padding():
    assert _survives([
        "split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), 'data'), jax.P('data'))",
        "x = jax.device_put(jax.numpy.ones(4), split)",
        "jax.jit(lambda x: jax.lax.pad(x, 0.0, [(0, 40, 0)])[43:] + 1)(x)",
    ])  # fmt: skip
