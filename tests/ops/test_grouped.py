"""Grouped matrix products equal eager PyTorch for any routing, with one program."""

import pytest
import torch
import torch.nn.functional as F
from with_gradients import compiled, matches

from torch_bridge import BridgeError

FORMS = {
    "rows": (lambda a, b, ends: F.grouped_mm(a, b, offs=ends), (48, 8), (4, 8, 12)),
    "transposed": (lambda a, b, ends: F.grouped_mm(a, b.mT, offs=ends), (48, 8), (4, 12, 8)),
    "columns": (lambda a, b, ends: F.grouped_mm(a, b, offs=ends), (4, 12, 8), (8, 48)),
    "contraction": (lambda a, b, ends: F.grouped_mm(a, b, offs=ends), (8, 48), (48, 12)),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_routing(form):
    function, left, right = FORMS[form]
    fast = compiled(function)
    for ends in ([12, 24, 36, 48], [0, 44, 44, 48]):
        ends = torch.tensor(ends, dtype=torch.int32)
        matches(function, torch.randn(left), torch.randn(right), ends, fast=fast)
    assert fast.stats.traces == 1


def test_offsets_are_checked():
    function, left, right = FORMS["rows"]
    with pytest.raises(BridgeError, match="offsets"):
        compiled(function)(
            torch.randn(left), torch.randn(right), torch.tensor([9, 3, 20, 48]).int()
        )
