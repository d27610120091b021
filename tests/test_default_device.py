"""Calls on JAX's default device, which `./run test` makes the GPU in its second round."""

import os

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, agree, grads, mlp, pair, same

ON_GPU = bool(os.environ.get("TORCH_BRIDGE_TEST_GPU"))


@pytest.fixture(params=["cpu", "cuda"] if ON_GPU else ["cpu"])
def place(request):
    """Where torch keeps the model and the arguments."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return request.param


def test_a_train_step(place):
    fast, reference = pair(mlp().to(place))
    x = torch.randn(8, 4, device=place)
    step = fast.train_step(lambda model, x: model(x).square().mean(), optax.sgd(0.1))
    loss = reference(x).square().mean()
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    same(step(x), loss)
    assert fast.params["0.weight"].devices() == {jax.devices("cuda" if ON_GPU else "cpu")[0]}
    same(dict(fast.state_dict()), dict(reference.state_dict()))


def _attend(m, x):
    return F.scaled_dot_product_attention(*m.project(x).chunk(3, -1), is_causal=True)


def test_attention_and_its_gradients(place):
    fast, reference = pair(Lambda(_attend, project=torch.nn.Linear(16, 3 * 64)).to(place))
    x = torch.randn(2, 2, 600 if ON_GPU else 20, 16, device=place)  # Long enough for its kernels.
    agree(fast, reference, x).mean().backward()
    reference(x).mean().backward()
    same(grads(fast), grads(reference))
