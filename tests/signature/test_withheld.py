"""An argument that carries a list of opaque objects, as a tokenizer's output does."""

import copy
import datetime

import pytest
import torch
from helpers import Lambda, same

from torch_bridge import BridgeWarning, JittableModule


def batches():
    kind = type("Batch", (), {})  # Its own, since what has been read is remembered by class.
    for day in range(1, 4):
        batch = kind()
        batch.days, batch.x = [datetime.date(2020, 1, day)] * day, torch.randn(2)
        yield batch


def test_a_list_that_the_model_leaves_alone_takes_no_trace():
    def body(_, batch):
        batch.y = batch.x * 2
        return batch

    fast = JittableModule(Lambda(body))
    for batch in batches():
        days = batch.days
        assert fast(batch) is batch and batch.days is days
        same(batch.y, batch.x * 2)
    assert fast.stats.traces == 1


def _swallowing(batch):
    try:
        return batch.days[0].day
    except Exception:
        return 0


@pytest.mark.parametrize(
    "read",
    [
        lambda b: b.days[0].day,
        lambda b: len(b.days),
        lambda b: isinstance(b.days, list),
        lambda b: bool(b.days),
        lambda b: b.days,
        lambda b: copy.copy(b).days,
        _swallowing,
    ],
)
def test_one_that_it_reads_is_seen(read):
    model = Lambda(lambda _, batch: (batch.x + 1, read(batch)))
    fast = JittableModule(model, strict=True)
    for batch in batches():
        same(fast(batch), model(batch))


def test_a_break_gets_the_list_itself():
    model = Lambda(lambda _, batch: torch.tensor(batch.x.numpy()) * batch.days[0].day)
    for batch in batches():
        with pytest.warns(BridgeWarning):
            same(JittableModule(model)(batch), model(batch))
