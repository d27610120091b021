"""The opt-in lower precisions are near eager, and are really used."""

import jax
import numpy as np
import pytest
import torch
from helpers import grads, pair, same, same_state
from torch import nn

from torch_bridge import BridgeError, JittableModule

# Shares of the output's scale: a few roundings to 8 bits of mantissa, or to 255 steps.
BOUNDS = {"bfloat16": 1e-2, "int8": 2e-2}
IN_PROGRAM = {"bfloat16": "xbf16>", "int8": "xi8>"}


def network():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).eval()


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return float((got - want).abs().max() / want.abs().max())


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("rows", [1, 5])
@torch.no_grad()
def test_results_are_near_and_follow_the_weights(precision, rows):
    fast, reference = pair(network(), precision=precision)
    x = torch.randn(rows, 128)
    assert IN_PROGRAM[precision] in fast.lower(x).as_text()
    for _ in range(2):
        assert 1e-5 < error(fast(x), reference(x)) < BOUNDS[precision]
        same_state(fast, reference)
        for module in (fast, reference):
            module.get_parameter("0.weight").mul_(-2)
    assert {array.dtype for array in fast.params.values()} == {np.dtype("float32")}


@torch.no_grad()
def test_int8_keeps_small_inputs_beside_an_outlier_and_keeps_nan():
    layer = nn.Linear(256, 128)
    layer.weight[:, 0] = layer.weight[3] = 0
    fast, reference = pair(layer, precision="int8")
    x = torch.randn(3, 256)
    x[0, 0], x[1], x[2, 5] = 300, 0, torch.nan
    got, want = fast(x), reference(x)
    assert error(got[:2], want[:2]) < BOUNDS["int8"]
    assert got[2].isnan().all()


@pytest.mark.parametrize("precision", BOUNDS)
def test_gradients_are_near(precision):
    fast, reference = pair(network().train(), precision=precision)
    x = torch.randn(4, 128)
    for module in (fast, reference):
        module(x).square().sum().backward()
    for got, want in zip(grads(fast).values(), grads(reference).values()):
        assert error(got, want) < 2 * BOUNDS[precision]


@torch.no_grad()
def test_convolutions_in_bfloat16():
    model = nn.Sequential(
        nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 4, 1)
    )
    x = torch.randn(2, 16, 9, 9)
    assert (
        1e-5 < error(JittableModule(model, precision="bfloat16")(x), model(x)) < BOUNDS["bfloat16"]
    )


@pytest.mark.parametrize("precision", BOUNDS)
@torch.no_grad()
def test_float64_stays_exact(precision):
    model, x = network().double(), torch.randn(2, 128, dtype=torch.float64)
    same(JittableModule(model, precision=precision)(x), model(x))


def test_int8_on_a_mesh_is_refused():
    with pytest.raises(BridgeError, match="needs one device"):
        JittableModule(network(), mesh=jax.make_mesh((2,), ("data",)), precision="int8")
