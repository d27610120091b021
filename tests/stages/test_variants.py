"""What counts against max_variants when keys are evicted."""

import math

import pytest
import torch
from helpers import Lambda, agree, pair
from torch import nn

from torch_bridge import BridgeError, BridgeWarning
from torch_bridge.stages import variants
from torch_bridge.xla import memory

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def one_key(monkeypatch):
    monkeypatch.setattr(variants, "MOST_KEYS", 1)


def test_an_evicted_shape_is_no_new_variant(one_key):
    fast, reference = pair(nn.ReLU(), max_variants=1, strict=True)
    for size in (1, 2, 1, 2):
        agree(fast, reference, torch.randn(size))
    assert fast.stats.traces == 4


def test_nor_are_the_branches_of_an_evicted_shape(one_key):
    fast, reference = pair(Lambda(lambda self, x: x if x.sum() > 0 else -x), max_variants=2)
    for size, value in ((1, 1.0), (1, -1.0), (2, 1.0), (1, -1.0), (1, 1.0)):
        agree(fast, reference, torch.full((size,), value))
    assert not fast.stats.eager_calls


def test_eviction_does_not_let_a_changing_number_compile_for_ever(one_key):
    module = Lambda(lambda self, x, scale: x * scale)
    fast, reference = pair(module, max_variants=2, strict=True, buckets=False)
    x = torch.randn(2)
    for scale in (2.0, 3.0):
        agree(fast, reference, x, scale)
    for scale in (4.0, 5.0, 4.0):
        with pytest.raises(BridgeError, match="max_variants=2"):
            fast(x, scale)
    agree(fast, reference, x, 2.0)


def test_nor_a_number_that_python_needs(monkeypatch):
    monkeypatch.setattr(variants, "MOST_KEYS", 2)  # One for the symbol, and one for its value.
    fast, reference = pair(Lambda(lambda self, x, t: x * math.sqrt(t)), max_variants=3)
    with pytest.warns(BridgeWarning, match="max_variants=3"):
        for step in range(2, 20):
            agree(fast, reference, torch.ones(2), step + 0.5)
    assert fast.stats.compiles <= 4


def test_nor_a_changing_value(one_key):
    fast, reference = pair(Lambda(lambda self, x: x * x[0].item()), max_variants=1)
    for size in (1, 2, 1):
        agree(fast, reference, torch.ones(size))
    with pytest.warns(BridgeWarning, match="max_variants=1"):
        agree(fast, reference, torch.zeros(1))


def test_traces_go_when_memory_is_low(monkeypatch):
    monkeypatch.setattr(variants, "_FEWEST_KEYS", 2)
    fast, _ = pair(nn.ReLU())
    for size in (1, 2, 3):
        fast.lower(torch.ones(size))
    monkeypatch.setattr(memory, "_free_on_host", lambda: 0)
    for size, traces in ((4, 4), (3, 4), (1, 5)):
        fast.lower(torch.ones(size))
        assert fast.stats.traces == traces
