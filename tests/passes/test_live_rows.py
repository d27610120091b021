"""Products that skip padding and rows of zeros give what the whole products give."""

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, grads, pair, same, same_state
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torch_bridge.ops import live_rows

ROWS = 128
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, ROWS), st.integers(0, ROWS), st.integers(0, 3), st.integers(0, 99))
def test_any_rows_may_be_padding_zeros_or_not_finite(padded, zeros, spoilt, seed):
    draw = np.random.default_rng(seed)
    x, other, weight = (draw.normal(size=(n, 4)).astype(np.float32) for n in (ROWS, ROWS, 4))
    padding = draw.permutation(ROWS) < padded
    x[draw.permutation(ROWS) < zeros] = 0
    x[draw.integers(ROWS)] *= 1e-30
    for array in [x, other, weight][spoilt : spoilt + 1]:
        array[draw.integers(len(array)), 1] = draw.choice([np.nan, np.inf])
    x[padding] = other[padding] = np.nan
    left, right = torch.from_numpy(x[~padding]), torch.from_numpy(other[~padding])
    got = live_rows._by_rows(x, weight, padding, True, 0, None)
    same(torch.tensor(np.asarray(got)[~padding]), left @ torch.from_numpy(weight))
    got = live_rows._over_rows(x, other, padding, None)
    same(torch.tensor(np.asarray(got)), left.T @ right, **CLOSE)


def tagger():
    def body(self, x, labels):
        logits = self.head(F.gelu(self.hidden(x)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    return Lambda(body, hidden=nn.Linear(256, 512), head=nn.Linear(512, 8200, bias=False))


def batch(length):
    labels = torch.randint(8200, (4, length))
    return torch.randn(4, length, 256), labels.masked_fill(torch.rand(4, length) < 0.4, -100)


def dumped(folder):
    return "".join(path.read_text() for path in folder.rglob("*live_rows*"))


@pytest.mark.slow
@pytest.mark.parametrize("buckets", [False, {"argument 0": {1: [64]}}])
def test_a_loop_over_tokens_has_eagers_gradients(buckets, tmp_path):
    fast, reference = pair(tagger(), buckets=buckets, dump_passes=tmp_path)
    for length in (33, 50, 64) if buckets else (50,):
        x, labels = batch(length)
        results = []
        for model in (fast, reference):
            model.zero_grad()
            given = x.clone().requires_grad_()
            loss, logits = model(given, labels)
            loss.backward()
            results.append((loss, logits, given.grad, grads(model)))
        same(*results)
    dumps = dumped(tmp_path)
    assert "sum_over_live_rows" in dumps and "linear_of_live_rows" in dumps
    assert ("stablehlo.case" in fast.lower(x, labels).as_text()) == bool(buckets)


@pytest.mark.slow
def test_a_train_step_skips_them_and_a_pure_function_does_not(tmp_path):
    fast, reference = pair(tagger(), dump_passes=tmp_path)
    x, labels = batch(40)

    def total(params):
        return fast.functional_call("forward", params, {}, x.numpy(), labels.numpy())[0]

    jax.jit(jax.grad(total)).lower(fast.params)
    assert any(tmp_path.iterdir()) and not dumped(tmp_path)
    step = fast.train_step(lambda model, x, labels: model(x, labels)[0], optax.sgd(0.1))
    step(x, labels)
    assert "sum_over_live_rows" in dumped(tmp_path)
    reference(x, labels)[0].backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    same_state(fast, reference)
