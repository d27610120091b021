"""torch.compile(backend="jax") against eager PyTorch."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from helpers import Lambda, agree, grads, mlp, same, same_state
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge.xla.executable import Executable


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The programs that ran in JAX. Every test has to run one."""
    torch.compiler.reset()
    ran, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda *args: ran.append(args[0]) or run(*args))
    yield ran
    torch.compiler.reset()


def compiled_pair(model, **settings):
    reference = copy.deepcopy(model)
    return torch.compile(model, backend="jax", **settings), reference


def train_both(model, *inputs):
    fast, reference = compiled_pair(model)
    for x in inputs:
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        for module, given in ((fast, ours), (reference, theirs)):
            module(given).square().sum().backward()
        same(ours.grad, theirs.grad)
        same(grads(model), grads(reference))
        same_state(model, reference)


@torch.no_grad()
def test_one_program_serves_repeated_calls_and_follows_the_weights(runs):
    model = mlp()
    fast, reference = compiled_pair(model, fullgraph=True)
    for _ in range(3):
        agree(fast, reference, torch.randn(2, 4))
        model[0].weight.data.mul_(2), reference[0].weight.data.mul_(2)
    assert len(runs) == 3 and len(set(runs)) == 1


def test_graph_breaks_with_backward(runs):
    def body(self, x):
        hidden = self.first(x)
        torch._dynamo.graph_break()
        return self.second(hidden) if x.sum() > 0 else hidden.cos()

    model = Lambda(body, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    train_both(model, torch.rand(2, 4), -torch.rand(2, 4), torch.rand(2, 4))
    assert len(set(runs)) >= 4


def test_training_updates_running_statistics(runs):
    train_both(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), *torch.randn(3, 5, 4))
    assert runs


def test_an_argument_changed_in_place(runs):
    x = torch.ones(2, 3)
    result = torch.compile(lambda t: t[0].mul_(2), backend="jax")(x)
    result += 1
    same(x, torch.tensor([[3.0] * 3, [1.0] * 3]))
    assert runs


@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamic_shapes_and_numbers(dynamic, runs):
    def function(x, count, scale):
        return x.reshape(x.shape[0] * 2, -1)[:count] * scale + x.shape[0], x.shape[0] + 1

    fast = torch.compile(function, backend="jax", dynamic=dynamic)
    for rows in (2, 3, 5, 3):
        agree(fast, function, torch.randn(rows, 4), rows - 1, rows / 2)
    assert len(runs) == 4


def test_grad_mode_carries_across_a_graph_break(runs):
    def function(x):
        y = x.sin()
        torch.set_grad_enabled(False)
        return y, y.cos()

    fast = torch.compile(function, backend="jax")
    for _ in range(2):
        with torch.enable_grad():
            results = fast(torch.randn(3, requires_grad=True))
            assert not torch.is_grad_enabled()
        assert [result.requires_grad for result in results] == [True, False]
    assert runs


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def in_bfloat16(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x.round() @ x.round().T).float() + self.inner(x).sum().float() * 0


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: Reversed.apply(self.inner(x)),
        lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
        lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.inner(x),)),
        in_bfloat16,
    ],
    ids=["autograd function", "checkpoint", "cond", "autocast"],
)
def test_regions_that_dynamo_wraps(body, runs):
    train_both(Lambda(body, inner=mlp()), torch.rand(2, 4), -torch.rand(2, 4))
    assert runs


def test_an_index_error_names_the_line_of_the_user():
    fast = torch.compile(lambda x, at: x[at] + 1, backend="jax")
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(IndexError, match=f"test_backend.py:{line}"):
        fast(torch.ones(3), torch.tensor([3]))
    same(fast(torch.ones(3), torch.tensor([2])), torch.tensor([2.0]))


def test_options_reach_the_core(runs):
    x, at = torch.ones(3), torch.tensor([7])
    torch.compile(lambda: x[at], backend="jax", options={"checks": False})()
    assert not runs[0].conditions
    with pytest.raises(Exception, match=r"does not take the options \['epilogue_fusion'\]"):
        torch.compile(lambda: x + 1, backend="jax", options={"epilogue_fusion": True})()


@torch.no_grad()
def test_one_graph_serves_several_models_and_keeps_none_alive():
    models = [Lambda(lambda self, x: self.inner(x), inner=mlp()) for _ in range(2)]
    for model in models * 2:
        agree(torch.compile(model, backend="jax"), model, torch.randn(2, 4))
    weight = weakref.ref(model.inner[0].weight)
    del models, model
    gc.collect()
    assert weight() is None
