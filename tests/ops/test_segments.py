"""Segment reductions equal eager's, with empty segments and entries in none."""

import torch
from rule_cases import NAN, both_raise, floats, matches


def test_every_reduction():
    def function(x, lengths, offsets):
        ways = {"lengths": lengths}, {"offsets": offsets, "initial": 2}
        reductions = "max", "mean", "min", "prod", "sum"
        return [torch.segment_reduce(x, how, axis=1, **way) for how in reductions for way in ways]

    x = floats(2, 5, 3)
    x[0, 1, 0] = NAN
    matches(function, x, torch.tensor([[2, 0, 3], [0, 5, 0]]), torch.tensor([[1, 1, 4], [0, 2, 5]]))


def test_lengths_are_checked():
    for lengths in ([2, 2], [6, -1]):
        both_raise(
            lambda x, n: torch.segment_reduce(x, "sum", lengths=n), floats(5), torch.tensor(lengths)
        )
