"""Programs that meet a fault of XLA's give the right value, whoever compiles them."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fuzz import judge
from fuzz.program import Program
from helpers import Lambda, agree, grads, pair, same
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_bridge.mends import mended
from torch_bridge.mends.marks import Mark, mark_p
from torch_bridge.targets import PORTABLE, Fault

_slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# A fault's inputs, and the lines that meet it. The last line makes the output.
CASES = {
    "squared_lengths": ({"w0": (3, 3), "x1": (40_000, 3)}, "v0 = (w0 @ x1.T).square().sum(0)"),
    "seven_axes": (
        {"w0": (2, 2, 1, 8, 8, 12, 16), "x1": (2, 2, 9, 1, 1, 12, 16)},
        "v0 = (w0 * x1).sum(1)",
    ),
    "shift": ({"w0": (12, 16)}, "v1 = w0 + 1; v1[1:] = v1[:-1].clone(); v0 = v1.unsqueeze(0)"),
    "masked_softmax": (
        {"w0": (8, 16), "x1": (8, 1)},
        "v0 = ((w0 - 3e38 * (x1 > 0)) * 24**-0.5).softmax(-1)",
    ),
    "computed_maximum": (
        {"w0": (24,), "w1": (24,), "x2": (2000, 24), "x3": (2000, 24)},
        "v0 = (x2 * w0 + x3 * w1).amax(-1)",
    ),
    "equal_to_its_maximum": (
        {"w0": (24,), "w1": (24,), "x2": (2000, 24), "x3": (2000, 24)},
        "v1 = x2 * w0 + x3 * w1; v0 = v1 * (v1 - v1.amax(-1, True) >= 0)",
    ),
}


@pytest.mark.parametrize("driver", ["call", "pure", _slow("step"), _slow("export")])
@pytest.mark.parametrize("name", CASES)
def test_a_program_with_a_known_fault_is_right(name, driver):
    inputs, line = CASES[name]
    gradients = driver == "step" or (driver != "export" and "maximum" in name)
    program = Program(0, driver, torch.float32, False, gradients, None, inputs, (line,), ("v0",))
    assert judge.difference(program) is None


@pytest.mark.parametrize("driver", ["call", "pure"])
def test_windows_along_a_split_axis_have_their_own_padding(driver):
    lines = (
        "v0 = w0.cumsum(0) + w0.cummax(0)[0] + w0.cummin(0)[0]",
        "v1 = F.pad(w0, (0, 0, 2, 2), value=1) * F.pad(w0, (0, 0, 2, 2), value=2)",
    )
    program = Program(0, driver, torch.float32, False, False, (1, 4), {"w0": (64, 1023)}, lines)
    assert judge.difference(program.but(outputs=("v0", "v1"))) is None


@pytest.mark.parametrize("driver", ["call", "pure"])
def test_a_convolution_along_a_split_axis(driver):
    inputs, line = {"w0": (3, 3, 32), "w1": (4, 3, 3)}, "v0 = F.conv1d(w0 + 1, w1, padding=1)"
    program = Program(0, driver, torch.float32, False, True, (2, 2), inputs, (line,), ("v0",))
    assert judge.difference(program) is None


@pytest.mark.parametrize("front", [(), (1,), (3,)])
def test_a_masked_transposition_times_a_matrix_in_bfloat16(front):
    module = Lambda(lambda self, w, x, hidden: w.mT.masked_fill(hidden, 0) @ x)
    w, x = (torch.randint(4, (*front, 20, n)).bfloat16() for n in (8, 3))
    agree(*pair(module), w, x, torch.arange(20) > 12)


def test_gaps_along_a_split_axis():
    lines = ("v0 = w5.diagonal(0, 1, 0)", "v1 = F.gelu(w5)")
    program = Program(278, "call", torch.float32, False, True, (1, 4), {"w5": (4, 4)}, lines)
    assert judge.difference(program.but(outputs=("v0", "v1"))) is None


SPLIT = {
    "a wide margin": ({"x0": (32, 4, 4)}, "x0.diagonal(0, 0, -1).add_(1); v0 = x0"),
    "a lone stride": ({"x0": (4, 2)}, "v0 = x0[1::5] + 1"),
    "only padding": ({"x0": (4, 2)}, "v0 = F.pad(x0, (0, 0, 0, 40))[43:] + x0"),
    "a long stride": ({"x0": (4, 2)}, "v0 = F.max_pool1d(x0.T, 4, 5, 1).T + x0"),
    "groups": ({"x0": (8, 8, 11), "w1": (6, 4, 3)}, "v0 = F.conv1d(x0, w1, groups=2)"),
}


@pytest.mark.parametrize("mesh", [(2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_batch(name, mesh):
    inputs, line = SPLIT[name]
    program = Program(0, "call", torch.float32, True, "w1" in inputs, mesh, inputs, (line,))
    assert judge.difference(program.but(outputs=("v0",))) is None


@pytest.mark.parametrize("seed", [0, *map(_slow, range(1, 6))])
def test_a_convolution_in_any_layout(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))

    def laid_out(x):
        parts = draw.sample(["data", "model", None, None], 3)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*parts)))

    def convolve(x, kernel, place):
        return [
            place(lax.conv_general_dilated(place(x), place(kernel), [1], "VALID", **groups))
            for groups in [{}, {"batch_group_count": 4}] * 4
        ]

    x, kernel = (numbers.integers(-3, 3, (8, 8, n)).astype(np.float32) for n in (11, 4))
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    jaxpr = jax.make_jaxpr(functools.partial(convolve, place=laid_out))(x, kernel)
    got = jax.jit(jaxpr_as_fun(mended(jaxpr, PORTABLE.faults)))(x, kernel)
    assert all(map(np.array_equal, got, convolve(x, kernel, lambda x: x)))


@pytest.mark.parametrize("groups", [4, _slow(32)])
def test_a_grouped_convolution_of_width_one_under_fsdp(groups):
    model = torch.nn.Sequential(*(torch.nn.Conv1d(32, 32, 1, groups=groups) for _ in range(2)))
    fast, reference = pair(model, mesh=jax.make_mesh((2,), ("data",)), sharding="fsdp")
    for result in (module(torch.ones(3, 32, 5).cumsum(1) / 32) for module in (fast, reference)):
        result.square().mean().backward()
    same(grads(model), grads(reference))


def test_a_running_product_neither_overflows_nor_drifts():
    factors = torch.cat([torch.tensor([1e-30, 1, 1e30, 1e30]), 1 + torch.randn(40_000) / 40_000])
    agree(*pair(Lambda(lambda _, x: x.cumprod(0))), factors)


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x, y: x.int() & y.int(),
        lambda _, x, y: x.short().long()[:, None] | y.short().long().flip(0),
        lambda _, x, y: x.float().short() | y.short(),
        lambda _, x, y: x.int() & torch.arange(8, dtype=torch.int32),
    ],
)
def test_bits_of_two_narrowed_integers(body):
    agree(*pair(Lambda(body)), *torch.randint(2**14, (2, 8)))


@pytest.mark.parametrize("dtype", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_float8_casts_out_of_range(dtype):
    dtype = getattr(torch, f"float8_{dtype}")

    def squeeze(_, x):
        written = torch.empty_like(x, dtype=dtype).copy_(x)
        casts = [y.to(dtype) for y in (x, x.bfloat16(), x[:4].int())]
        return [y.float() for y in (*casts, written)]

    x = torch.tensor([0.3, 447.0, 470.0, -900.0, 7e4, torch.inf, -torch.inf, torch.nan])
    agree(*pair(Lambda(squeeze)), x)


def _marks(function, *args):
    jaxpr = mended(jax.make_jaxpr(function)(*args), PORTABLE.faults)
    found = [e.params["how"] for e in jaxpr.eqns if e.primitive is mark_p]
    return [how for how in found if how is not Mark.UNFUSED]


def test_usual_layers_are_left_as_they_are():
    x = np.ones((4, 4), np.float32)
    assert _marks(lambda q, mask: jax.nn.softmax(q @ q.T * 0.3 + mask), x, x) == []
    assert _marks(lambda q: jax.nn.softmax(q @ q.T * 0.3), x) == [Mark.ROUNDED]
    assert _marks(lambda q: (lambda y: y == y.max(0))(q @ q + q), x) == []

    def decode(cache, new, at):
        old = lax.dynamic_slice(cache, (at, at), (1, 4), allow_negative_indices=False)
        new = jnp.where(at < 4, new, old)
        return lax.dynamic_update_slice(cache, new, (at, at), allow_negative_indices=False)

    assert _marks(decode, x, x[:1], 1) == []


def test_the_body_of_a_loop_is_mended():
    def shift(_, x):
        return lax.dynamic_update_slice(x + 1, (x + 1)[:-1], (1, 0))

    jaxpr = jax.make_jaxpr(lambda x: lax.fori_loop(0, 3, shift, x))(np.ones((4, 4), np.float32))
    assert mark_p.name in str(mended(jaxpr, [Fault.WRITE_READS_ITSELF]))
    assert mark_p.name not in str(mended(jaxpr, []))
