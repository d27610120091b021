"""Programs for a chip of 32 bits have as few wide types as is safe, and give eager's results."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import mlp, same
from other_targets import absent_tpu, for_a_tpu, operations_on, running_as, wrapped
from rule_cases import both_raise, matches

from torch_bridge import BridgeError, JittableModule
from torch_bridge.targets import Fault
from torch_bridge.xla.jaxprs import rewritten
from torch_bridge.xla.narrowing import narrowed
from torch_bridge.xla.status import Condition, Status, failure

EDGES = [0, 1, -1, 3, 46341, 2**29, 2**31 - 1, -(2**31), 2**31, 2**32 + 1, -(2**40)]
STEPS = [
    lambda x, y, n: x + y,
    lambda x, y, n: x - y,
    lambda x, y, n: x * y,
    lambda x, y, n: x + n,
    lambda x, y, n: x * n,
    lambda x, y, n: -x,
    lambda x, y, n: x.abs(),
    lambda x, y, n: x // (n or 7),
    lambda x, y, n: x % (n or 7),
    lambda x, y, n: x & y,
    lambda x, y, n: x & n,
    lambda x, y, n: (x | y) ^ n,
    lambda x, y, n: x >> n % 40,
    lambda x, y, n: x << n % 20,
    lambda x, y, n: x.clamp(-abs(n), abs(n)),
    lambda x, y, n: torch.where(x < n, x, y),
    lambda x, y, n: (x > y).cumsum(0),
    lambda x, y, n: x.cumsum(0),
    lambda x, y, n: x.sum() + y.amax(),
    lambda x, y, n: x.sort()[0] + y.argsort(stable=True),
    lambda x, y, n: x[y % len(x)],
    lambda x, y, n: F.pad(x[1:], (1, 0), value=n % 2**24 * 2**10),
    lambda x, y, n: x.int().long(),
    lambda x, y, n: x @ y,
]


def _agrees_on_integers(seed):
    draw = random.Random(seed)
    plan = [
        (draw.choice(STEPS), draw.random(), draw.random(), draw.choice(EDGES)) for _ in range(50)
    ]

    def function(*given):
        values = [*(x.long() for x in given), torch.arange(len(given[0]))]
        for step, *places, number in plan:
            x, y = (values[int(place**2 * len(values))] for place in places)
            values.append(step(x, y, number).expand_as(x))
        return values

    drawn = torch.tensor([draw.sample(EDGES, 8) for _ in range(3)])
    with running_as("tpu", Fault.BITS_CRASH):
        fast = wrapped(function)
    given = drawn[0], drawn[1].int(), drawn[2].short(), drawn[0] > 0
    matches(function, *given, exact=True, fast=fast)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 60))]
)
def test_integer_programs_are_exact_around_32_bits(seed):
    _agrees_on_integers(seed)


def test_positions_and_counts_have_32_bits():
    def function(x):
        places = torch.arange(8) * 2 + x.argmax(1, keepdim=True) + (x > 0).cumsum(1)
        order = x.topk(3).indices + x.argsort()[:, :3] % 2
        return x.repeat(1, 5).gather(1, places), x.gather(1, order // 2), places[:, None] < 9

    text = for_a_tpu(function, torch.zeros(4, 8))
    assert not operations_on("i64", text) and not operations_on("f64", text)


def test_what_may_need_64_bits_has_a_form_that_is_emulated():
    text = for_a_tpu(lambda x: (x.cumsum(0), x @ x), torch.zeros(4, 4, dtype=torch.int64))
    assert "multiply" in operations_on("i64", text)
    assert "reduce_window" not in text and "dot_general" not in text


def test_an_index_beyond_32_bits_raises_with_its_value():
    with running_as("tpu"):
        for index in (2**32 + 1, -(2**62) - 1):
            with pytest.raises(IndexError, match=f"index {index} is out of range"):
                wrapped(lambda x, at: x[at])(torch.ones(4), torch.tensor([0, index]))
        both_raise(lambda x: x[torch.arange(2) + 2**32], torch.ones(4))


@pytest.mark.parametrize(("buckets", "traces"), [(False, 3), (None, 2)])
def test_guards_and_symbols_tell_large_integers_apart(buckets, traces):
    with running_as("tpu"):
        fast = wrapped(lambda x: x + x.item() % 7, buckets=buckets)
    for number in (2**40 + 1, 2**40 + 2, 1, 2**40 + 1):
        same(fast(torch.tensor(number)), torch.tensor(number + number % 7))
    assert fast.stats.traces == traces


@pytest.mark.parametrize("value", [np.int8(-3), np.uint64(2**64 - 1), np.float32(0.25), -(2**63)])
def test_a_status_in_words_keeps_the_value(value):
    status = Status(in_words=True)
    with jax.enable_x64():
        inner = status.inner()
        status.require(Condition("holds", "", BridgeError), True)
        inner.require(Condition("saw {}", "", BridgeError), False, value)
        status.include(inner.array())
        array = status.array()
    assert array.dtype == np.int32 and str(failure(status.conditions, array)) == f"saw {value}"


def _with_python_numbers(x):
    drawn = torch.rand_like(x)
    terms = torch.arange(0, 0.4, 0.1) + torch.logspace(0, 1, 4) + torch.linspace(0, 9, 4, dtype=int)
    return drawn, terms, x.angle(), x.digamma(), x.igamma(x), x.pinverse()


def test_a_tpu_gets_no_float64_unasked():
    assert not operations_on("f64", for_a_tpu(_with_python_numbers, torch.ones(4, 4)))
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 10, 100)
    step = JittableModule(mlp(), mesh=absent_tpu()).train_step(
        lambda m, x, y: F.cross_entropy(m(x), y), optax.adamw(schedule), accumulate=2
    )
    assert not operations_on("f64", step.lower(torch.ones(4, 4), torch.ones(4).long()).as_text())


def test_samplers_compute_nothing_in_float64():
    """Newer releases of JAX expand them after our rewrite, with two constants that XLA folds."""
    text = for_a_tpu(lambda x: torch.poisson(x) + torch.binomial(x, x), torch.ones(4, 4))
    folded = {"constant", "convert"} if jax.__version_info__ >= (0, 11) else set()
    assert operations_on("f64", text) <= folded


def test_float64_that_a_model_asks_for_is_kept():
    def function(x):
        return (
            (x.double() + 1e-12 - x).float(),
            torch.where(x > 0, 0.1, x.double()),
            x.double().angle(),
        )

    with running_as("tpu"):
        matches(function, torch.randn(5), exact=True)


def test_sequences_are_rounded_once():
    def function():
        whole = torch.linspace(1, 2**30 + 2, 7, dtype=int), torch.logspace(0, 12, 13, dtype=int)
        return torch.arange(-1000.1, 1000, 250.025)[:5], torch.logspace(-30, 30, 7), *whole

    with running_as("tpu"):
        got = wrapped(function)()
    same(got, wrapped(function)(), rtol=0, atol=0)


def test_a_python_number_that_meets_float64_keeps_its_bits():
    def function(mask, x):
        tenth = jnp.where(mask, 0.1, 0.3) * 3
        return jax.lax.cond(mask[0], lambda: tenth + x, lambda: x), tenth.astype(np.float32)

    with jax.enable_x64():
        arrays = np.array([True, False]), np.zeros(2)
        wide, narrow = jax.jit(rewritten(function, lambda j: narrowed(j, True, True)))(*arrays)
    assert wide.tolist() == [0.1 * 3, 0.3 * 3]
    np.testing.assert_allclose(narrow, [0.3, 0.9], rtol=2e-7)
