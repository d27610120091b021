"""torch.cond and torch.while_loop become control flow of one program."""

import pytest
import torch
from torch import nn
from with_gradients import compiled, matches

from torch_bridge import BridgeError

YES, NO = torch.tensor(True), torch.tensor(False)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, use_left):
        hidden = x.sin()
        square = hidden * hidden

        def left(x):
            return self.left(x) * hidden + square

        def right(x):
            return self.right(x.abs().sqrt()) * x.detach()

        return torch.cond(use_left, left, right, (x,)) + hidden


def test_cond_has_the_gradient_of_the_branch_that_ran():
    model = Gate()
    fast, x = compiled(model), torch.tensor([0.0, 1, 2], requires_grad=True)
    fast(x, YES)  # Eager torch.cond has to work after a capture.
    matches(model, x, YES, fast=fast)  # The other branch's gradient would be NaN.
    matches(model, torch.randn(3), NO, fast=fast)
    assert fast.stats.traces == 1


def test_only_the_branch_that_runs_is_checked():
    fast = compiled(lambda x, at, go: torch.cond(go, lambda: x[at] + 1, lambda: x[:1] * 2))
    x, at = torch.arange(1.0, 4), torch.tensor([7])
    assert fast(x, at, NO) == 2
    with pytest.raises(IndexError, match="7"):
        fast(x, at, YES)


def test_branches_of_different_shapes():
    fast = compiled(lambda x, go: torch.cond(go, lambda: x[:1] + 1, lambda: x * 2), strict=False)
    for go in (YES, NO, YES):
        matches(lambda x, go: x[:1] + 1 if go else x * 2, torch.randn(3), go, fast=fast)


def test_a_branch_cannot_change_outer_tensors():
    with pytest.raises(BridgeError, match="in place"):
        compiled(lambda x, go: torch.cond(go, lambda: x.add_(1) * 2, x.sin))(torch.ones(2), NO)


def collatz(n):
    def step(n, count):
        return torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return torch.while_loop(lambda n, count: n > 1, step, (n, torch.tensor(0)))[1]


def test_a_loop_around_a_branch():
    fast = compiled(collatz)
    assert [int(fast(torch.tensor(n))) for n in (1, 6, 27)] == [0, 8, 111]
    assert fast.stats.traces == 1


def test_a_failed_check_ends_the_loop():
    def search(x):
        return torch.while_loop(
            lambda i: x[i[None]].sum() > 0, lambda i: (i + 1,), (torch.tensor(0),)
        )

    fast = compiled(search)
    assert fast(torch.tensor([1.0, 2, -1]))[0] == 2
    with pytest.raises(IndexError):
        fast(torch.ones(3))


def test_a_loop_with_a_gradient():
    def plain(x):
        while x.sum() < 10:
            x = x * x + 1
        return (x,)

    def looped(x):
        return torch.while_loop(lambda x: x.sum() < 10, lambda x: (x * x + 1,), (x,))

    fast = compiled(looped, strict=False)
    for start in (0.5, 3.0):
        matches(plain, torch.full((2,), start), fast=fast)
