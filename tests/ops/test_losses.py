"""Losses, bags and distances equal eager PyTorch, and raise where it does."""

import pytest
import torch
import torch.nn.functional as F
from helpers import agree, pair, same_state
from with_gradients import compiled, matches

from torch_bridge import BridgeError


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(6,), (2, 3, 2)])
def test_cross_entropy(shape, reduction):
    weight, target = torch.rand(4), torch.randint(4, shape)
    target[0] = -100
    x = torch.randn(shape[0], 4, *shape[1:])
    matches(lambda x, target: F.cross_entropy(x, target, weight, reduction=reduction), x, target)


def test_all_targets_ignored():
    matches(F.nll_loss, torch.randn(3, 4), torch.full((3,), -100))


@pytest.mark.parametrize("culprit", [4, -1])
def test_class_out_of_range(culprit):
    with pytest.raises(IndexError, match=f"Target {culprit} is out of bounds"):
        compiled(F.cross_entropy)(torch.randn(2, 4), torch.tensor([0, culprit]))


def test_binary_cross_entropy_saturates_and_checks():
    target = torch.tensor([0.0, 1, 1, 0.3])
    matches(lambda p: F.binary_cross_entropy(p, target), torch.tensor([0.0, 1, 0, 0.6]))
    with pytest.raises(BridgeError, match="between 0 and 1"):
        compiled(F.binary_cross_entropy)(target + 1, target)


def test_margin_losses():
    x = torch.randn(2, 4)
    matches(lambda x, target: F.multi_margin_loss(x, target, p=2), x, torch.tensor([3, 1]))
    matches(F.multilabel_margin_loss, x, torch.tensor([[3, 0, -1, 1], [2, 2, 1, 0]]))


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_lengths_are_data(concatenated):
    def loss(x, labels, frames, lengths):
        return F.ctc_loss(x, labels, frames, lengths, zero_infinity=True)

    x, fast = torch.randn(7, 3, 5).log_softmax(2), compiled(loss)
    labels = torch.randint(1, 5, (6,) if concatenated else (3, 4))
    for frames, lengths in [([7, 5, 6], [3, 1, 2]), ([2, 7, 4], [4, 2, 0])]:
        matches(loss, x, labels, torch.tensor(frames), torch.tensor(lengths), fast=fast)
    assert fast.stats.traces == 1


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_empty_bags_and_padding(mode):
    bag = torch.nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2)
    indices, offsets = torch.tensor([1, 2, 4, 2, 5, 5, 0]), torch.tensor([0, 3, 3, 4])
    scales = [torch.rand(7)] if mode == "sum" else []
    fast = matches(bag, indices, offsets, *scales)
    with pytest.raises(IndexError):
        fast(indices + 1, offsets, *scales)


def test_max_norm_rescales_the_rows_that_are_read():
    fast, reference = pair(torch.nn.Embedding(5, 3, max_norm=1.0), strict=True)
    with torch.no_grad():
        agree(fast, reference, torch.tensor([[1, 3], [3, 0]]))
    same_state(fast, reference)


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, torch.inf])
def test_distances_of_equal_points(p):
    x = torch.randn(4, 3)
    x[1] = x[0]
    matches(lambda x, y: (torch.cdist(x, y, p), F.pdist(x, p)), x, torch.stack([x, x + 1]))


def test_weight_norm():
    layer = torch.nn.Conv1d(2, 3, 4)
    matches(torch.nn.utils.parametrizations.weight_norm(layer, dim=2), torch.randn(1, 2, 6))
