"""Comparisons with eager PyTorch, shared by the tests."""

import copy
import os
from collections.abc import Mapping

import jax
import numpy as np
import pytest
import torch
from torch import nn

from torch_bridge import JittableModule

# (rtol, atol): room for another order of operations, none for a narrower dtype.
TOLERANCES = {
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float64: (1e-10, 1e-12),
    torch.complex128: (1e-10, 1e-12),
}

needs_gpu = pytest.mark.skipif(
    not (os.environ.get("TORCH_BRIDGE_TEST_GPU") and torch.cuda.is_available()),
    reason="it needs a GPU that both torch and JAX can use",
)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this release of torch has no TorchScript"
)


class Lambda(nn.Module):
    """A module whose forward is `body(self, ...)`, with its members given by keyword."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, cotangent):
        x, weight = ctx.saved_tensors
        return cotangent * weight, cotangent * x


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def same(got, want, *, rtol=None, atol=None, where="result"):
    """Assert that two nests agree in types, order, shapes, dtypes and values."""
    if isinstance(want, torch.Tensor):
        assert type(got) in (torch.Tensor, nn.Parameter), f"{where} is a {type(got)}"
        default_rtol, default_atol = TOLERANCES.get(want.dtype, (0, 0))
        torch.testing.assert_close(
            got.detach(),
            want.detach(),
            rtol=default_rtol if rtol is None else rtol,
            atol=default_atol if atol is None else atol,
            equal_nan=True,
            msg=lambda details: f"{where}: {details}",
        )
        return
    assert type(got) is type(want), f"{where}: {type(got)}, not {type(want)}"
    if isinstance(want, (list, tuple)):
        got, want = dict(enumerate(got)), dict(enumerate(want))
    elif not isinstance(want, Mapping):
        if isinstance(want, type) or not hasattr(want, "__dict__"):
            assert got == want or (got != got and want != want), f"{where}: {got}, not {want}"
            return
        got, want = vars(got), vars(want)
    assert list(got) == list(want), f"{where}: keys {list(got)}, not {list(want)}"
    for key in want:
        same(got[key], want[key], rtol=rtol, atol=atol, where=f"{where}[{key!r}]")


def pair(module, **options):
    """The wrapped module, and an eager copy of it."""
    reference = copy.deepcopy(module)
    return JittableModule(module, **options), reference


def agree(wrapped, reference, *args, **kwargs):
    """Call both on equal arguments, assert the same result, and return the wrapper's."""
    reference_args, reference_kwargs = copy.deepcopy((args, kwargs))
    got = wrapped(*args, **kwargs)
    same(got, reference(*reference_args, **reference_kwargs))
    return got


def same_state(wrapped, reference):
    same(dict(wrapped.state_dict()), dict(reference.state_dict()), where="state_dict")


def grads(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def products_in_torch(call):
    """The profiler sees a capture's too, so make the call once before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return products_in(profile)


def products_in(profile):
    heavy = {"aten::mm", "aten::addmm", "aten::bmm", "aten::convolution"}
    return sum(event.name in heavy for event in profile.events())


def as_torch(array):
    assert isinstance(array, jax.Array), type(array)
    return torch.from_numpy(np.array(array))
