"""Where eager PyTorch raises, the wrapper raises, with the user's line, and stays usable."""

import pytest
import torch
from helpers import Lambda, agree, mlp, pair, same, same_state
from torch import nn

from torch_bridge import BridgeError, JittableModule

HERE = r"test_errors\.py:\d+"


def counting_lookup():
    def forward(self, ids):
        found = self.table(ids)
        self.calls.add_(1)
        self.log[self.calls] = found.sum()
        return found

    buffers = {"calls": nn.Buffer(torch.zeros(1).long()), "log": nn.Buffer(torch.zeros(16))}
    return Lambda(forward, table=nn.Embedding(5, 3), **buffers)


@pytest.mark.parametrize("write_back", [True, False])
@pytest.mark.parametrize("bad", [5, -1])
@torch.no_grad()
def test_a_bad_index_raises_and_changes_nothing(bad, write_back):
    fast, reference = pair(counting_lookup(), write_back=write_back)
    agree(fast, reference, torch.tensor([0, 4]))
    with pytest.raises(IndexError, match=f"{bad}.*{HERE}") as caught:
        fast(torch.tensor([0, bad]))
    assert isinstance(caught.value, BridgeError)
    same_state(fast, reference)
    agree(fast, reference, torch.tensor([1, 2]))
    same_state(fast, reference)


def test_a_bad_index_raises_even_if_its_result_is_unused():
    with pytest.raises(IndexError):
        JittableModule(Lambda(lambda self, x, i: (x[i], x + 1)[1]))(
            torch.ones(2), torch.tensor([2])
        )


def test_checks_can_be_dropped():
    module = nn.Embedding(5, 3)
    assert JittableModule(module, checks=False)(torch.tensor([9])).shape == (1, 3)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 4).double()], ids=["shape", "dtype"])
def test_a_wrong_input_names_the_line(x, strict):
    fast, reference = pair(Lambda(lambda self, x: self.net(x), net=mlp()), strict=strict)
    with pytest.raises(BridgeError, match=HERE):
        fast(x)
    agree(fast, reference, torch.ones(2, 4))


def test_the_models_own_error_passes_through():
    def forward(self, x):
        if x.ndim != 2:
            raise ValueError("a batch, please")
        assert (x > 0).all(), "positive, please"
        return x.log()

    fast = JittableModule(Lambda(forward))
    with pytest.raises(ValueError, match="a batch"):
        fast(torch.ones(2))
    same(fast(torch.ones(1, 2)), torch.zeros(1, 2))
    with pytest.raises(AssertionError, match="positive"):
        fast(-torch.ones(1, 2))


def test_a_narrowing_write_in_place_raises():
    with pytest.raises(RuntimeError, match="can't be cast"):
        JittableModule(Lambda(lambda self, x: x.clone().mul_(0.5)))(torch.ones(2).long())
