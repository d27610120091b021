"""Reductions, scans, sorts and searches: NaN, ties, empty inputs and accumulation."""

import pytest
import torch
from rule_cases import INF, NAN, both_raise, cases, floats, matches

t = torch.tensor
ROWS = t([[1.0, NAN, 3.0, -NAN], [2.0, 2.0, -INF, 2.0], [0.0, -0.0, INF, 1.0], [-INF] * 4])
ALONG = (
    "amax amin argmax argmin cummax cummin logcumsumexp logsumexp max median min nanmedian nansum"
)


@pytest.mark.parametrize("name", ALONG.split())
def test_nan_and_ties(name):
    matches(lambda x: getattr(torch, name)(x, 1), ROWS)


@cases(
    stable_sort=(lambda x: [x.sort(stable=True, descending=way) for way in (False, True)], ROWS),
    topk=(lambda x: [x.topk(3, largest=way).values for way in (False, True)], ROWS),
    integer_topk=(lambda x: x.topk(2, largest=False), t([-(2**63), 5, 2**63 - 1])),
    searches=(
        lambda x, y: [torch.searchsorted(x, y, right=way) for way in (False, True)],
        t([-INF, 0.0, 2.0, 2.0, INF]),
        ROWS,
    ),
    large_isin=(torch.isin, torch.arange(3000) * 3, torch.arange(2000).flip(0) * 2),
    mode=(lambda x: x.mode().values, t([[3, 1, 3, 1], [5, 7, 7, 6]])),
    empty=(lambda x: (x.sum(0), x.prod(), x.mean(0), x.all(), x.logsumexp(0)), floats(0, 2)),
    zero_dimensional=(lambda x: (x.sum(0), x.max(0), x.cumsum(0), x.sort(), x.argmax()), t(2.0)),
    no_dimensions=(lambda x: (x.any(dim=()), x.sum(dim=())), t([[0, 2]])),
    narrow_integers=(lambda x: (x.sum(), x.cumsum(0), x.any()), t([200, 200], dtype=torch.uint8)),
    half_sums=(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.norm()), torch.ones(4096).bfloat16()),
    mean_of_ones=(lambda x: x.mean(1), torch.ones(3, 41)),
)
def test_exact_results(function, args):
    matches(function, *args, exact=True)


def test_large_extremes_keep_nan():
    x = floats(100, 100)
    x[3, 3] = NAN
    matches(lambda x: (x.max(), x.amin(0), x.max(1), x.norm(INF), x.softmax(1), x.logsumexp(1)), x)


def test_variance_of_a_large_mean():
    x = 1e6 + floats(3, 50, dtype=torch.float64)
    matches(lambda x: (x.var(1), x.std(correction=0), torch.var_mean(x, 0)), x)


@pytest.mark.parametrize("reduce", [torch.max, torch.min])
def test_no_extreme_of_nothing(reduce):
    both_raise(reduce, torch.ones(0, 2))
