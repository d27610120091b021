"""Writes to inputs and through views, and who shares memory with whom afterwards."""

import pytest
import torch
from helpers import Lambda, agree, pair, same
from torch import nn

from torch_bridge import JittableModule

WRITES = {
    "slice": lambda x: x[1:, ::2].mul_(3),
    "transpose": lambda x: x.t()[0].add_(10),
    "diagonal": lambda x: x.diagonal().zero_(),
    "chunk": lambda x: x.chunk(2, 1)[1].neg_(),
    "unbind": lambda x: x.unbind(0)[2].fill_(1),
    "reshape": lambda x: x.reshape(-1)[3:7].relu_(),
    "contiguous": lambda x: x.contiguous().add_(1),
    "mask": lambda x: x.__setitem__(x > 0, 0.0),
    "index": lambda x: x.index_add_(0, torch.tensor([1, 1]), torch.ones(2, 4)),
    "out": lambda x: torch.add(x[0], x[1], out=x[2]),
    "detach": lambda x: x.detach().sub_(1),
    "unsqueeze_": lambda x: x[1].unsqueeze_(0).mul_(2),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_callers_tensor_and_earlier_views(write, transposed):
    def forward(self, x):
        earlier = x[:, 1]
        write(x)
        return earlier * 1

    fast, reference = pair(Lambda(forward))
    x = torch.randn(4, 4).t() if transposed else torch.randn(4, 4)
    twin = x.clone()
    for _ in range(2):
        same(fast(x), reference(twin))
        same(x, twin)


@pytest.mark.filterwarnings("ignore:.*overlaps another")
def test_a_write_to_one_argument_shows_in_another_that_overlaps_it():
    fast, reference = pair(Lambda(lambda self, a, b: (a.add_(1), b * 1)[1]))
    for split in (lambda x: (x[:3], x[3:]), lambda x: (x[:3], x[2:5]), lambda x: (x[:3],) * 2):
        x = torch.randn(6)
        twin = x.clone()
        same(fast(*split(x)), reference(*split(twin)))
        same(x, twin)
    assert fast.stats.eager_calls == 1


def test_results_alias_the_arguments_and_each_other_as_in_eager():
    def forward(self, x):
        y = x * 2
        return x, x[1:], x.clone(), y, y.view(2, 2), y, y.clone()

    x = torch.randn(4)
    twin, module = x.clone(), Lambda(forward)
    got, want = JittableModule(module)(x), module(twin)
    assert got[0] is x and got[3] is got[5]
    for results in (got, want):
        for number, result in enumerate(results):
            result.add_(number + 1)
    same(got, want)


def test_a_returned_buffer_does_not_change_later():
    module = Lambda(lambda self, x: self.total.add_(x), total=nn.Buffer(torch.zeros(2)))
    fast = JittableModule(module)
    results = [fast(torch.ones(2)) for _ in range(3)]
    same(torch.stack(results)[:, 0], torch.tensor([1.0, 2.0, 3.0]))
    results[-1].zero_()
    assert fast(torch.ones(2))[0] == 4


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(3, 8)[:, ::2],
        torch.randn(1, 4).expand(3, 4),
        torch.randn(0, 4),
        torch.tensor(2.5),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(3).bfloat16(),
        torch.tensor([2**60 + 1]),
        torch.tensor([True, False]),
    ],
    ids=["stepped", "expanded", "empty", "0-d", "conjugate", "bfloat16", "int64", "bool"],
)
def test_any_layout_and_dtype_crosses_the_boundary(x):
    agree(*pair(Lambda(lambda self, x: (x * 3, x.clone()))), x)


def test_arguments_can_still_be_resized():
    x = torch.randn(3)
    JittableModule(nn.Tanh())(x)
    assert len(x.resize_(100)) == 100
