"""Random programs and random histories, against eager PyTorch."""

import copy

import pytest
import torch
from helpers import Lambda, agree, grads, pair, same, same_state
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

SEEDED = settings(derandomize=True, deadline=None, database=None)
DTYPES = [torch.float32, torch.float64, torch.int64, torch.int16]

# Each step takes two of the 4x4 tensors so far, or parts of them, and returns another.
STEPS = {
    "transpose": lambda a, b: a.t(),
    "view": lambda a, b: a.unsqueeze(0).permute(1, 2, 0)[..., 0],
    "reshape": lambda a, b: a.reshape(2, 8).reshape(4, 4),
    "contiguous": lambda a, b: a.contiguous(),
    "cast": lambda a, b: a.to(b.dtype),
    "add": lambda a, b: a + b,
    "0-d": lambda a, b: a - b[1, 2],
    "where": lambda a, b: torch.where(a > b, a, 2),
    "scale_": lambda a, b: a.mul_(-1),
    "rows_": lambda a, b: (a[1:3].copy_(b[::2].clone()), a)[1],
    "column_": lambda a, b: (a[:, 2].add_(1), b)[1],
    "diagonal_": lambda a, b: (a.diagonal(1).zero_(), a)[1],
    "mask_": lambda a, b: a.masked_fill_(b > 0, 3),
    "index_": lambda a, b: a.index_copy_(1, torch.tensor([3]), b[:, :1].to(a.dtype, copy=True)),
    "chunk_": lambda a, b: (a.chunk(2, 1)[0].clamp_(-1, 1), a)[1],
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), max_size=10
)


@settings(SEEDED, max_examples=60)
@given(PROGRAMS, st.lists(st.sampled_from(DTYPES), min_size=3, max_size=3), st.booleans())
def test_random_programs(program, dtypes, transposed):
    def forward(self, x, y):
        values = [x, y, self.state]
        for name, a, b in program:
            values.append(STEPS[name](values[a % len(values)], values[b % len(values)]))
        return [value.clone() for value in values]

    x, y, state = (torch.randint(-4, 5, (4, 4)).to(dtype) for dtype in dtypes)
    fast, reference = pair(Lambda(forward, state=nn.Buffer(state)), strict=True)
    arguments = x.t() if transposed else x, y
    twins = copy.deepcopy(arguments)
    for _ in range(2):
        same(fast(*arguments), reference(*twins))
        same(arguments, twins)
        same_state(fast, reference)


def network():
    return nn.Sequential(nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3), nn.LeakyReLU())


def descend(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


EVENTS = {
    "train": lambda model, inner, x: model.train(),
    "eval": lambda model, inner, x: model.eval(),
    "freeze norm": lambda model, inner, x: inner[1].eval(),
    "load": lambda model, inner, x: model.load_state_dict(network().state_dict()),
    "edit weight": lambda model, inner, x: inner[0].weight.data.mul_(0.9),
    "edit buffer": lambda model, inner, x: inner[1].running_mean.add_(0.5),
    "replace": lambda model, inner, x: setattr(inner[1], "bias", nn.Parameter(torch.randn(3))),
    "attribute": lambda model, inner, x: setattr(inner[2], "negative_slope", 0.5),
    "step": lambda model, inner, x: descend(model, x),
}


@pytest.mark.slow
@settings(SEEDED, max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(list(EVENTS)), st.booleans()), min_size=4, max_size=8))
def test_random_histories(history):
    module = network()
    fast, reference = pair(module, strict=True)
    for seed, (event, grad_mode) in enumerate(history):
        x = torch.randn(4, 2, 5)
        for model, inner in ((fast, module), (reference, reference)):
            torch.manual_seed(seed)
            EVENTS[event](model, inner, x)
        with torch.set_grad_enabled(grad_mode):
            agree(fast, reference, x)
        same_state(module, reference)
        same(grads(module), grads(reference))
