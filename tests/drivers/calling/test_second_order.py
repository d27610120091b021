"""create_graph=True, around a wrapped call and inside it."""

import pytest
import torch
from helpers import Lambda, Product, grads, mlp, pair, same
from torch import nn
from torch.autograd import grad

from torch_bridge import BridgeError, JittableModule


@pytest.mark.slow
def test_a_loss_on_second_derivatives():
    fast, reference = pair(mlp(), strict=True)
    compiles = []
    for _ in range(3):
        x = torch.randn(5, 4, requires_grad=True)
        for module in (fast, reference):
            value = module(x)
            (slope,) = grad(value.sum(), x, create_graph=True)
            (curvature,) = grad(slope[:, 0].sum(), x, create_graph=True)
            (curvature.square().sum() + slope.sum() + value.sum()).backward()
        same(grads(fast), grads(reference))
        compiles.append(fast.stats.compiles)
    assert compiles[1] == compiles[2]


def test_an_argument_that_depends_on_the_parameters_counts_once():
    fast, reference = pair(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), strict=True)
    x = torch.randn(2, 4, requires_grad=True)
    for module in (fast, reference):
        found = grad(module(module(x)).sum(), [x, *module.parameters()], create_graph=True)
        sum(gradient.square().sum() for gradient in found).backward()
    same(grads(fast), grads(reference))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.BatchNorm1d(4), "changes state"),
        (nn.Dropout(), "random"),
        (
            Lambda(lambda self, x: Product.apply(x, self.w), w=nn.Parameter(torch.ones(2, 4))),
            "cannot be",
        ),
    ],
)
def test_a_call_that_cannot_be_repeated_is_refused(layer, reason):
    x = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(BridgeError, match=f"create_graph.*{reason}"):
        grad(JittableModule(layer)(x).sum(), x, create_graph=True)


def test_a_model_that_changed_since_is_refused():
    fast, x = JittableModule(mlp()), torch.ones(4, requires_grad=True)
    loss = fast(x).sum()
    fast.eval()
    with pytest.raises(BridgeError, match="changed since"):
        grad(loss, x, create_graph=True)


@pytest.mark.slow
def test_an_inner_gradient_through_a_recurrent_layer():
    def slope(self, x):
        x = x.detach().requires_grad_()
        return grad(self.gru(x)[0].sum(), x, create_graph=True)[0]

    fast, reference = pair(Lambda(slope, gru=nn.GRU(4, 3)), strict=True)
    x = torch.randn(3, 2, 4)
    fast(x).square().sum().backward()
    reference(x).square().sum().backward()
    same(grads(fast), grads(reference))


@pytest.mark.slow
def test_an_outer_gradient_through_a_recurrent_layer():
    fast, reference = pair(Lambda(lambda self, x: self.gru(x)[0], gru=nn.GRU(4, 3)), strict=True)
    x = torch.randn(2, 4, requires_grad=True)
    for module in (fast, reference):
        grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()
    same(grads(fast), grads(reference))
