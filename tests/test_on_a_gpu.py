"""Real CUDA tensors against eager PyTorch on the same card."""

import copy
import os
import subprocess
import sys

import jax.numpy as jnp
import kernel_cases
import optax
import pytest
import torch
from cuda_layers import AWKWARD, LAYERS, agree_with_gradients
from helpers import Lambda, agree, mlp, needs_gpu, pair, same, same_state
from mask_cases import mask_for, rising_ids
from torch import nn

from torch_bridge import BridgeError, JittableModule

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_eager_with_nothing_on_the_host(name):
    build, *shapes = LAYERS[name]
    inputs = [torch.randn(shape).cuda() for shape in shapes]
    agree_with_gradients(*pair(build().cuda(), strict=True), *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["attention", "lstm", "gru cell"])
def test_autocast_gives_eagers_dtypes(name, dtype, no_grad):
    build, shape = LAYERS[name]
    with torch.autocast("cuda", dtype):
        agree(*pair(build().cuda(), strict=True), torch.randn(shape).cuda())


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_tensor_crosses_as_an_argument_and_as_a_weight(name):
    x, weight = (AWKWARD[name](torch.randn(4, 6).cuda()) for _ in range(2))
    same(JittableModule(Lambda(lambda m, x: x * m.w, w=weight), strict=True)(x), x * weight)


def test_calls_keep_their_order_with_a_busy_stream(no_grad):
    fast, ballast = JittableModule(Lambda(lambda _, x: x + 1)), torch.randn(8192, 8192).cuda()
    x, sums = torch.zeros(2**20).cuda(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(4):
            ballast @ ballast
            y = fast(x.fill_(number))
            ballast @ ballast
            sums.append(y.mean())
    torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == [1, 2, 3, 4]


def test_the_device_of_an_argument_is_part_of_the_key():
    fast, reference = pair(Lambda(lambda _, x: x + x.is_cuda))
    for device in ("cuda", "cpu", "cuda"):
        agree(fast, reference, torch.ones(3, device=device))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize(("option", "card"), [(None, 1), ("cuda:0", 0)])
def test_a_model_on_the_second_card(option, card):
    fast, reference = pair(mlp().to("cuda:1"), device=option)
    agree_with_gradients(fast, reference, torch.randn(2, 4).to("cuda:1"))
    assert fast.params["0.bias"].device.local_hardware_id == card


def test_a_step_that_does_not_fit_loses_nothing():
    def loss(model, x):
        return (model(x) @ model(x).T).sort(-1).values.mean()

    model = nn.Linear(1, 1).cuda()
    wrappers = JittableModule(copy.deepcopy(model)), JittableModule(model)
    step, twin = (fast.train_step(loss, optax.adam(0.1)) for fast in wrappers)
    step(jnp.ones((4, 1))), twin(jnp.ones((4, 1)))
    with pytest.raises(BridgeError, match="out of memory"):
        step(jnp.ones((2**18, 1)))
    step(jnp.ones((4, 1))), twin(jnp.ones((4, 1)))
    same_state(*wrappers)


def test_wrapping_leaves_the_card_to_torch():
    script = """
import torch, torch_bridge
model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4).cuda()
before = torch.cuda.mem_get_info()[0]
torch_bridge.JittableModule(model)(x)
assert torch.cuda.mem_get_info()[0] > before - 2**31
"""
    environment = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["causal", "window", "packed", "lowest", "slopes"])
def test_the_attention_kernels(name, dtype):
    def attend(self, query, key, value, ids):
        with torch.device("cuda"):
            mask = mask_for(name, query, key, ids)
        mask = mask.to(dtype) if mask.is_floating_point() else mask
        return nn.functional.scaled_dot_product_attention(query, key, value, mask)

    inputs = [torch.randn(2, 2, 1100, 64).to("cuda", dtype).requires_grad_() for _ in "qkv"]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        kernel_cases.agree_with_gradients(Lambda(attend), *inputs, rising_ids(2, 1100).cuda())
