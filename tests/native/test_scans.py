"""Scans whose steps are all kernels become one call. Others stay XLA's loops."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from native_cases import check, heads_in, normal, seeds
from torch import nn

import torch_bridge as tb


@pytest.mark.parametrize("seed", seeds(6, 120))
def test_carries_and_stacks(seed):
    random = np.random.default_rng(seed)
    steps, batch = int(random.choice([1, 2, 3, 8])), int(random.choice([1, 4, 7, 40]))
    width, kept, reverse = int(random.choice([130, 256])), random.integers(4), seed % 2 == 1

    def scanned(w, first, second, xs, alive):
        def step(state, frame):
            (x, alive), (one, other) = frame, state
            gate = jnp.tanh(one @ w.T + x)
            new = jnp.where(alive[:, None], gate * other + one, one), jnp.tanh(gate @ w - other)
            return new, [(), new[0], (new[1], gate), (gate, gate.reshape(-1))][kept]

        return lax.scan(step, (first, second), (xs, alive), reverse=reverse)

    w, state = normal(random, width, width) / width, normal(random, 2, batch, width)
    xs, alive = normal(random, steps, batch, width), random.random((steps, batch)) < 0.8
    assert check(scanned, w, *state, xs, alive) == ["loop"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda new, old: ((jnp.sin(new), new), new),
        lambda new, old: ((new, old[0]), new),
        lambda new, old: ((new, new), old[1]),
        lambda new, old: ((new, new), new.T),
        lambda new, old: ((new, new), 1.0),
    ],
    ids=["other work", "a carry moves on", "a carry is stacked", "a transpose", "a number"],
)
def test_a_step_with_more_than_kernels(finish):
    def scanned(w, first, xs):
        return lax.scan(lambda old, x: finish(old[0] @ w + x + old[1], old), (first, first), xs)

    random = np.random.default_rng(0)
    arrays = normal(random, 64, 64) / 64, normal(random, 8, 64), normal(random, 3, 8, 64)
    assert check(scanned, *arrays)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_one_call_for_each_direction(kind, no_grad):
    model, x = kind(16, 128, bidirectional=True), torch.randn(5, 3, 16)
    fast = tb.JittableModule(model)
    torch.testing.assert_close(fast(x), model(x))
    assert heads_in(fast.lower(x)).count("loop") == 2
