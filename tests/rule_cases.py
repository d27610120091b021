"""Shorthands for tests of rules: a function of tensors has to give what eager PyTorch gives."""

import copy

import hypothesis
import pytest
import torch
from helpers import Lambda

import torch_bridge as tb

NAN, INF = float("nan"), float("inf")
few_examples = hypothesis.settings(max_examples=15, deadline=None, derandomize=True, database=None)


def floats(*shape, dtype=torch.float32):
    """Normal variates that depend on the shape alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def cases(**table):
    """Parametrize a test's `function` and `args` by name: `name=(function, *args)`."""
    rows = [pytest.param(row[0], row[1:], id=name) for name, row in table.items()]
    return pytest.mark.parametrize(("function", "args"), rows)


def bridged(function, strict=True):
    """The function on JAX. If `strict`, as one program with no fallback."""
    return tb.JittableModule(Lambda(lambda self, *args: function(*args)), strict=strict)


def matches(function, *args, exact=False, fast=None):
    """Assert that the bridge gives eager's shapes, dtypes and values, with no fallback."""
    fast = fast or bridged(function)
    want, got = function(*copy.deepcopy(args)), fast(*copy.deepcopy(args))
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    assert not fast.stats.host_operators
    assert not fast.stats.eager_calls


def both_raise(function, *args):
    """Assert that the bridge refuses what eager refuses, as the same kind of error."""
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*copy.deepcopy(args))
    with pytest.raises(tb.BridgeError) as ours:
        bridged(function)(*copy.deepcopy(args))
    assert isinstance(ours.value, eager.type)
