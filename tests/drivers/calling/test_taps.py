"""The gradients of activations that a call returns, or that a forward hook keeps."""

import gc
import weakref

import pytest
import torch
from helpers import Lambda, grads, mlp, same
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule

X = torch.arange(8.0).view(2, 4).cos()


def hooked_model(keep):
    torch.manual_seed(0)
    model, kept = mlp(), {}
    for n in range(2):
        model[n].register_forward_hook(lambda _, __, out, n=n: keep(kept, n, out))
    return model, kept


def store(kept, n, output):
    kept[n] = output


@pytest.fixture(scope="module")
def both():
    """One wrapper for all the uses, which so share their programs."""
    ours, kept = hooked_model(store)
    return (JittableModule(ours, strict=True), kept), hooked_model(store)


def asked_for(model, loss, first, second):
    return torch.autograd.grad(loss, [first, second])


def asked_for_with_weights(model, loss, first, second):
    return torch.autograd.grad(loss + first.sin().sum(), [first, *model.parameters()])


def asked_for_twice(model, loss, first, second):
    found = [torch.autograd.grad(y, first, retain_graph=True) for y in (loss, second.sum(), loss)]
    loss.backward()
    return found


def asked_for_in_vain(model, loss, first, second):
    return torch.autograd.grad(first.sum(), second, allow_unused=True)


def named_as_inputs(model, loss, first, second):
    loss.backward(inputs=[first])
    return first.grad


def retained(model, loss, first, second):
    first.retain_grad(), second.retain_grad()
    (loss + second.square().sum()).backward()
    return first.grad, second.grad


def watched(model, loss, first, second):
    seen = []
    first.register_hook(seen.append), second.register_hook(seen.append)
    loss.backward()
    return seen


def clipped(model, loss, first, second):
    first.retain_grad()
    second.register_hook(lambda gradient: gradient.clamp_(-0.05, 0.05))
    (loss + second.square().sum()).backward()
    return first.grad


def blocked(model, loss, first, second):
    second.register_hook(torch.zeros_like)
    loss.backward()
    return next(model.parameters()).grad.count_nonzero()


@pytest.mark.parametrize(
    "use",
    [
        asked_for, asked_for_with_weights, asked_for_twice, asked_for_in_vain, named_as_inputs,
        retained, watched, clipped, blocked,
    ],
)  # fmt: skip
def test_kept_activations_have_their_gradients(both, use):
    found = []
    for model, kept in both:
        model.zero_grad()
        loss = model(X).square().sum()
        found.append((use(model, loss, kept.pop(0), kept.pop(1)), grads(model)))
    same(*found)


def test_a_hook_outlives_its_tensor(both):
    for model, kept in both:
        model.zero_grad()
        loss = model(X).sum()
        kept.pop(1).register_hook(lambda gradient: gradient * 2)
        kept.clear()
        loss.backward()
    same(*(grads(model) for model, _ in both))


def test_an_activation_that_nobody_looks_at_costs_no_program():
    model, kept = hooked_model(store)
    fast = JittableModule(model)
    fast(X).sum().backward()
    assert fast.stats.compiles <= 3  # Forward, forward with residuals, and backward.
    gc.disable()
    try:
        first = weakref.ref(kept.pop(0))
        kept.clear()
        assert first() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_an_activation_of_a_frozen_model_is_made_a_leaf():
    found = []
    for wrap in (JittableModule, lambda model: model):
        model, kept = hooked_model(lambda kept, n, out: store(kept, n, out.requires_grad_()))
        wrap(model.requires_grad_(False))(X).square().sum().backward()
        found.append(kept[0].grad)
    same(*found)


@pytest.mark.parametrize("retains", [False, True])
def test_a_gradient_that_the_forward_hook_keeps(retains):
    def keep(kept, n, output):
        kept[n] = output
        if retains:
            output.retain_grad()
        else:
            output.register_hook(lambda gradient: store(kept, n, gradient))

    (ours, got), (theirs, want) = hooked_model(keep), hooked_model(keep)
    with pytest.warns(BridgeWarning, match="break"):
        JittableModule(ours)(X).sum().backward()
    theirs(X).sum().backward()
    same(*([t.grad if retains else t for t in kept.values()] for kept in (got, want)))


def with_hidden(self, x):
    hidden = self.layer(x)
    if self.halves:
        hidden.register_hook(lambda gradient: gradient / 2)
    return hidden, hidden.sin().sum()


@pytest.mark.slow
def test_a_penalty_on_the_gradient_of_an_activation():
    model, found = Lambda(with_hidden, layer=nn.Linear(4, 2), halves=False), []
    for module in (JittableModule(model, strict=True), model):
        model.zero_grad()
        hidden, loss = module(X)
        torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum().backward()
        found.append(grads(model))
    same(*found)


@pytest.mark.slow
def test_a_hook_from_inside_forward():
    model = Lambda(with_hidden, layer=nn.Linear(4, 2), halves=True)
    fast = JittableModule(model, strict=True)
    same(*(torch.autograd.grad(*reversed(module(X))) for module in (fast, model)))
    hidden, loss = fast(X)
    hidden.retain_grad()
    with pytest.raises(BridgeError, match="hook from inside forward"):
        (loss + hidden.sum()).backward()
