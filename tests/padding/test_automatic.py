"""Without an option: axes, numbers and counts that keep changing."""

import logging
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, agree, grads, pair, same, same_state
from torch import nn

from torch_bridge import BridgeWarning, JittableModule

pytestmark = pytest.mark.usefixtures("no_grad")


def follow(body, calls, **options):
    """The counters after some calls, each of which gave eager's result."""
    fast, reference = pair(body if isinstance(body, nn.Module) else Lambda(body), **options)
    for args in calls:
        agree(fast, reference, *args)
    return fast.stats


def rows(*lengths):
    return [(torch.randn(2, length),) for length in lengths]


def test_an_axis_is_padded_from_its_third_size():
    assert follow(lambda self, x: x.softmax(1), rows(3, 4, 3, 4)).compiles == 2
    assert follow(lambda self, x: x.softmax(1), rows(*range(3, 17), 1)).compiles == 3


def test_global_pooling_with_channels_last():
    calls = [(torch.randn(n, n + 1, 4),) for n in (5, 6, 7, 8)]
    assert follow(lambda self, x: F.adaptive_avg_pool1d(x.mT, 1), calls).compiles == 3


def test_it_can_be_turned_off():
    assert follow(lambda self, x: x.softmax(1), rows(3, 4, 5, 6), buckets=False).compiles == 4


def test_axes_that_matched_so_far_may_part():
    sizes = [(3, 3), (4, 4), (5, 5), (6, 6), (7, 5), (5, 9), (8, 8)]
    calls = [(torch.randn(2, n), torch.randn(2, m)) for n, m in sizes]
    assert follow(lambda self, x, y: x.mT @ y, calls).compiles == 3


def test_a_branch_on_a_size_is_a_guard(caplog):
    caplog.set_level(logging.INFO, "torch_bridge")
    stats = follow(lambda self, x: x * (2 if x.shape[1] < 9 else 3), rows(*range(3, 17)))
    assert stats.compiles == 4 and "needs axis 1 of" in caplog.text and "< 9" in caplog.text


def test_the_log_names_what_cannot_be_masked(caplog):
    caplog.set_level(logging.INFO, "torch_bridge")
    calls = [(torch.randn(rows, 6 + rows % 2 * 2),) for rows in (5, 6, 7, 8)]
    options = {"buckets": {"x": {0: [8], 1: "time"}}}
    fast, reference = pair(Lambda(lambda self, x: torch.fft.rfft(x).abs().sum(0)), **options)
    for (x,) in calls:
        agree(fast, reference, x=x)
    assert fast.stats.compiles == 2
    assert "exact in time: aten._fft_r2c.default at " in caplog.text and __file__ in caplog.text


def test_a_mistake_raises_as_in_eager_and_leaves_the_program_in_use():
    fast = JittableModule(Lambda(lambda self, x, at: x[:, at].sum() + x[:, 4]))
    for length in (6, 7, 8):
        fast(torch.randn(2, length), torch.tensor([-1, 5]))
    with pytest.raises(IndexError, match="index 9 is out of range"):
        fast(torch.randn(2, 9), torch.tensor([0, 9]))
    with pytest.raises(IndexError, match="index 4 "):
        fast(torch.randn(2, 4), torch.tensor([0, 1]))
    fast(torch.randn(2, 10), torch.tensor([0, 9]))
    assert fast.stats.compiles == 3


@pytest.mark.parametrize(
    "read",
    [
        lambda n: 2 if isinstance(n, int) else 3,
        lambda n: 2 if type(n) is int else 3,
        lambda n: len(f"{n * 2}") + len(str(n * 2)),
        lambda n: {5: 1}.get(n, 2),
        lambda n: math.log(n) + float(np.sqrt(n)),
        lambda n: sum(range(n)) + n.bit_length(),
        lambda n: divmod(n, 4)[1] + round(n / 3) + max(n, 5) + (n > 4) + n**0.5,
    ],
)
def test_a_size_passes_for_an_int(read):
    follow(lambda self, x: (x * read(x.shape[1]), x.shape, x.numel() / 2), rows(2, 3, 4, 5, 6))


def test_results_that_share_memory_still_do():
    fast = JittableModule(Lambda(lambda self, x: (h := x + 1, h[:, -2:], x[:, 1 : x.shape[1] - 1])))
    for (x,) in rows(4, 5, 6, 7):
        whole, last, middle = fast(x)
        last.zero_(), middle.zero_()
        assert not whole[:, -2:].any() and whole[:, :-2].all() and not x[:, 1:-1].any()


def test_a_written_argument_keeps_its_exact_size():
    fast = JittableModule(Lambda(lambda self, x: x.mul_(2).mean(1)))
    for (x,) in rows(2, 3, 4, 5):
        before = x.clone()
        same(fast(x), 2 * before.mean(1))
        same(x, 2 * before)


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, t: (x / t).softmax(-1),
        lambda self, x, t: torch.add(x, x, alpha=1 - t).clamp(max=t) * (x > t),
        lambda self, x, t: x.bfloat16() * t + torch.tensor([t]) + torch.full((3,), t),
        lambda self, x, t: (x * (t if isinstance(t, float) else 0), t * 2),
    ],
)
def test_a_float_becomes_an_input(body):
    assert follow(body, [(torch.randn(2, 3), 0.3 + n / 7) for n in range(6)]).compiles == 2


def test_an_int_and_a_float_in_one_place_do_not_share_a_program():
    calls = [(torch.arange(3), number) for number in (1, 1.0, 2, 2.5, 3, 3.5)]
    assert follow(lambda self, x, number: x * number, calls).compiles == 4


def test_floats_that_no_symbol_stands_for():
    numbers = [0.5, 0.25, math.inf, math.nan, -0.0, 1e300]
    follow(lambda self, x, t: 1 / (x * t), [(torch.randn(3), t) for t in numbers])
    fast = JittableModule(Lambda(lambda self, x, t: x * (1 / t)))
    fast(torch.ones(2), 2.0), fast(torch.ones(2), 4.0)
    with pytest.raises(ZeroDivisionError):
        fast(torch.ones(2), 0.0)


def test_an_int_may_be_a_place_or_a_size():
    def body(self, x, options):
        return x[options.at] + x[: options.at].sum(0), x.topk(options.at, 0).values

    calls = [(torch.randn(12, 2), types.SimpleNamespace(at=at)) for at in range(1, 12)]
    assert follow(body, calls).compiles == 2


def test_a_number_that_the_code_branches_on_is_a_guard():
    calls = [(torch.randn(3), n / 10) for n in range(1, 10)]
    assert follow(lambda self, x, t: x * t if t < 0.55 else x - t, calls).compiles == 3


def test_a_counter_and_a_schedule_in_attributes():
    def body(self, x):
        self.steps += 1
        self.heat *= 0.9
        return x * min(self.steps / 4, 1.0) / self.heat

    fast, reference = pair(Lambda(body, steps=0, heat=2.0))
    for _ in range(20):
        agree(fast, reference, torch.randn(3))
    same((fast.steps, fast.heat), (reference.steps, reference.heat))
    assert fast.stats.compiles == 3


def test_a_cache_that_is_written_at_a_place_that_python_counts():
    def body(self, x, at):
        self.cache[:, at : at + 1] = x
        return self.cache[:, : at + 1].mean(1)

    model = Lambda(body)
    model.register_buffer("cache", torch.zeros(2, 16))
    fast, reference = pair(model)
    for at in range(15):
        agree(fast, reference, torch.randn(2, 1), at)
    same_state(fast, reference)
    assert fast.stats.compiles <= 3


def test_batch_norm_with_a_plain_average():
    fast, reference = pair(nn.BatchNorm1d(3, momentum=None), strict=True)
    for _ in range(5):
        agree(fast, reference, torch.randn(6, 3) + 1)
    same_state(fast, reference)
    assert fast.stats.compiles == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[x > 0].softmax(0),
        lambda x: (x.nonzero() * 2, (x > 0).nonzero()[:, 0].float().mean()),
        lambda x: torch.stack(torch.where(x > 0)).flip(1),
        lambda x: x.masked_select(x > 0).sort().values[-3:],
        lambda x: (x * 6).round().unique(return_inverse=True, return_counts=True),
        lambda x: (x > 0).unique_consecutive(return_counts=True),
        lambda x: (x.abs() * 3).long().flatten().bincount(),
        lambda x: x.repeat_interleave((x[:, 0].abs() * 2).long(), 0).cumsum(0),
        lambda x: (x[: (x[:, 0] > 0).sum()].mean(0), x[x[:, 1].argmax(), 1:]),
        lambda x: x.index_put([x > 0], x[x > 0].cumsum(0)),
        lambda x: (
            x[: (x[:, 0] > 0).sum().item()].sum(0),
            x.sum().gt(0).sum().add(x.argmax()).item(),
        ),
    ],
)
def test_sizes_that_depend_on_values_share_a_program(body):
    stats = follow(lambda self, x: body(x), [(x,) for x in torch.randn(8, 40, 2)])
    assert stats.compiles <= 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: F.interpolate(x[None], scale_factor=0.4), "greater than 0"),
        (lambda x: x.slice_scatter(torch.ones(2, 3), 1, 0, 3), "size equal to the slice"),
    ],
)
def test_a_size_that_only_a_kernel_refuses(body, message):
    fast, reference = pair(Lambda(lambda self, x: body(x)))
    for (x,) in rows(5, 6, 7):
        agree(fast, reference, x)
    with pytest.raises(RuntimeError, match=message):
        fast(torch.randn(2, 2))


@pytest.mark.slow
def test_a_count_may_be_zero_or_outgrow_its_room():
    calls = [((torch.arange(300) < n) * torch.rand(300),) for n in (3, 4, 0, 1, 300, 90, 0)]
    assert follow(lambda self, x: (x[x > 0].sum(), x[x > 0].mean()), calls).compiles == 3
    fast = JittableModule(Lambda(lambda self, x: x[x > 0].max()))
    for (x,) in calls[:2]:
        fast(x)
    with pytest.raises(RuntimeError, match="numel"):
        fast(calls[2][0])


class Experts(nn.Module):
    """Picks each expert's tokens by hand."""

    def __init__(self, splits):
        super().__init__()
        self.router, self.splits = nn.Linear(4, 4), splits
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        if self.splits:
            order, counts = chosen.flatten().argsort(stable=True), F.one_hot(chosen, 4).sum((0, 1))
            parts = x[order // 2].split(counts.tolist())
            outputs = torch.cat([expert(part) for expert, part in zip(self.experts, parts)])
            return result.index_add(0, order // 2, outputs * weights.flatten()[order, None])
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            result.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return result


@pytest.mark.slow
@pytest.mark.parametrize("splits", [False, True])
def test_experts_that_are_picked_by_hand(splits):
    fast, reference = pair(Experts(splits))
    with torch.enable_grad():
        for x in torch.randn(10, 6, 4) * 3:
            for model in (fast, reference):
                model(x).square().sum().backward()
    same(grads(fast), grads(reference), atol=1e-3)
    assert fast.stats.traces <= 3


def test_a_value_that_python_needs_still_ends_in_eager_pytorch():
    fast = JittableModule(Lambda(lambda self, x: x * math.exp(x.sum().item())), max_variants=2)
    with pytest.warns(BridgeWarning, match="max_variants"):
        for x in torch.randn(3, 2):
            same(fast(x), x * math.exp(x.sum().item()))
