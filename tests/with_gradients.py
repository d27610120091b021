"""Compares a function with eager PyTorch in its results and in its gradients."""

import torch
from helpers import Lambda
from torch.utils import _pytree as pytree

from torch_bridge import JittableModule


def compiled(function, **options):
    """The function or module as one program, with no fallback."""
    module = function
    if not isinstance(function, torch.nn.Module):
        module = Lambda(lambda _, *inputs: function(*inputs))
    return JittableModule(module, **{"strict": True} | options)


def _run(function, inputs, parameters, grad):
    inputs = [
        x.detach().requires_grad_(grad and (x.is_floating_point() or x.is_complex()))
        for x in inputs
    ]
    with torch.set_grad_enabled(grad):
        results = [x for x in pytree.tree_leaves(function(*inputs)) if x is not None]
    if not grad:
        return results
    outputs = [x for x in results if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    return results, torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)


def matches(function, *inputs, grad=True, fast=None, tolerance=2e-5):
    """Assert that the compiled function equals the eager one. Returns it, for further calls."""
    fast = fast or compiled(function)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    want, got = (_run(f, inputs, parameters, grad) for f in (function, fast))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert fast.stats.eager_calls == 0
    return fast
