"""Random numbers are fresh on each call and follow torch's seed."""

import torch
from helpers import Lambda, same
from torch import nn

from torch_bridge import JittableModule


def test_the_seed_decides_the_first_call_and_later_ones_alike():
    fast, x = JittableModule(nn.Dropout(0.25)), torch.ones(20_000)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    same(first, (first != 0) / 0.75)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    same([fast(x), fast(x)], [first, second])


def test_two_draws_in_one_call_differ():
    first, second = JittableModule(Lambda(lambda self: (torch.rand(9), torch.rand(9))))()
    assert not torch.equal(first, second)


def test_a_model_that_draws_nothing_leaves_the_generator_alone():
    state = torch.get_rng_state()
    JittableModule(nn.Dropout().eval())(torch.ones(3))
    assert torch.equal(state, torch.get_rng_state())


def test_a_branch_on_a_random_number_is_fair():
    fast = JittableModule(Lambda(lambda self, x: x + 1 if torch.rand(()) < 0.25 else x * 0))
    taken = sum(fast(torch.zeros(())) for _ in range(400))
    assert 70 < taken < 130
    assert (fast.stats.compiles, fast.stats.eager_calls) == (2, 0)
