"""Pooling equals eager PyTorch in values, indices and gradients."""

import pytest
import torch
import torch.nn.functional as F
from with_gradients import matches

from torch_bridge import BridgeError

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max, dilated and ceiled": lambda x: F.max_pool2d(x, (2, 3), 2, 1, 2, True, True),
    "max, large": lambda x: F.max_pool2d(x, 7, 2, 3, return_indices=True),
    "max 1d": lambda x: F.max_pool1d(x[0], 2),
    "max 3d": lambda x: F.max_pool3d(x, 2, return_indices=True),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (4, 5), True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average without padding": lambda x: F.avg_pool2d(x, 7, 2, 3, count_include_pad=False),
    "average with a divisor": lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_with_ties_and_special_values(name):
    x = torch.randint(4, (2, 3, 9, 12)).float()
    fast = matches(POOLS[name], x)
    x[0, 0], x[1, 1, 2, 3:5], x[1, 2, 0, 0] = -torch.inf, torch.nan, torch.inf
    matches(POOLS[name], x, fast=fast)


@pytest.mark.parametrize("kernel", [2, 8])
def test_nan_survives_a_large_maximum(kernel):
    x = torch.randn(1, 8, 64, 64)
    x[0, 3, 17, 40] = torch.nan
    matches(lambda x: F.max_pool2d(x, kernel).sum((2, 3)), x, grad=False)


def test_fractional_pooling():
    samples = torch.rand(2, 3, 2)
    matches(
        lambda x: F.fractional_max_pool2d(x, 2, (5, 4), None, True, samples),
        torch.randn(2, 3, 11, 9),
    )


def test_unpooling_checks_its_indices():
    x, indices = F.max_pool2d(torch.randn(1, 2, 6, 6), 2, return_indices=True)
    fast = matches(lambda x, indices: F.max_unpool2d(x, indices, 2), x, indices)
    with pytest.raises(BridgeError, match="index"):
        fast(x, indices + 36)


def test_empty_batch():
    matches(lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2), torch.randn(0, 2, 8, 8))
