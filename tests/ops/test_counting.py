"""Results whose size depends on values are right on every call, not only on the first."""

import pytest
import torch
from rule_cases import NAN, both_raise, bridged, cases, matches

t = torch.tensor
CALLS = [t([3, 0, 3, 1]), t([1, 1, 0, 5]), t([0, 0, 0, 0]), t([0, 2, 0, 0]), t([4, 3, 2, 1])]
FUNCTIONS = {
    "nonzero": lambda x: x.view(2, 2).nonzero(),
    "mask": lambda x: x[x > 0],
    "mask_and_index": lambda x: x.expand(2, 4)[t([[0], [1]]), x > 0],
    "two_masks": lambda x: x.expand(4, 4)[x > 0, torch.arange(4) == x.argmax()],
    "masked_select": lambda x: x.masked_select(torch.stack([x > 0, x > 2])),
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: x.view(2, 2).unique(dim=0, return_inverse=True, return_counts=True),
    "consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: (x.bincount(minlength=3), x.bincount(x / 2)),
    "repeat_interleave": lambda x: torch.arange(4).repeat_interleave(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_follow_the_values(name):
    fast = bridged(FUNCTIONS[name], strict=False)
    for x in CALLS:
        matches(FUNCTIONS[name], x, exact=True, fast=fast)


def test_every_nan_is_unique():
    function = FUNCTIONS["consecutive"]
    matches(function, t([NAN, NAN, 0.0, -0.0]), fast=bridged(function, strict=False))


@cases(
    nonzero=(lambda x: [torch.nonzero_static(x, size=size) for size in (0, 1, 5)], t([[0, 2, 3]])),
    repeat_interleave=(lambda x: x.repeat_interleave(x, output_size=5), t([0, 2, 0, 3, 0])),
    histc=(lambda x: (x.histc(8, 0, 7), x.histc(3)), torch.arange(-1.0, 10)),
)
def test_static_forms(function, args):
    matches(function, *args, exact=True)


@cases(
    wrong_total=(lambda x: x.repeat_interleave(x, output_size=4), t([2, 3])),
    assertion=(lambda x: torch._assert_async(x.sum() > 9, "too {small}") or x, t([2, 3])),
)
def test_what_eager_refuses_raises(function, args):
    both_raise(function, *args)
