"""The idle kernel that has a large program's temporary arrays put on huge pages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native_cases import check, normal

from torch_bridge import native
from torch_bridge.native.graph import workspace
from torch_bridge.xla.jaxprs import rewritten


def descend(weights, x):
    def loss(weights, x=x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.mean()

    return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))


def test_an_embeddings_gradient_stays_the_same(monkeypatch):
    def gradient(weight, table, ids):
        found = jax.grad(lambda table: jnp.tanh(table[ids] @ weight).sum())(table)
        return (found @ weight).sum(0)

    random = np.random.default_rng(0)
    monkeypatch.setattr(workspace, "SMALLEST", 1)
    arrays = normal(random, 24, 24), normal(random, 900, 24), random.integers(900, size=50)
    assert check(gradient, *arrays)[0] == "rows"


def test_results_stay_the_same(monkeypatch):
    random = np.random.default_rng(0)
    arrays = [normal(random, 24, 24) / 5 for _ in range(4)], normal(random, 300, 24)
    plain = check(descend, *arrays)
    monkeypatch.setattr(workspace, "SMALLEST", 1)
    assert check(descend, *arrays) == ["rows", *plain]


@pytest.mark.parametrize(("rows", "width"), [(8192, 256), (1024, 1024)])
def test_the_later_arrays_lie_over_its_result(rows, width, monkeypatch):
    x, weight = (jax.ShapeDtypeStruct((n, width), np.float32) for n in (rows, width))

    def temporary_bytes():
        with_kernels = functools.partial(native.with_kernels, replaced=8)
        step = jax.jit(rewritten(descend, with_kernels), donate_argnums=0)
        return step.lower([weight] * 8, x).compile().memory_analysis().temp_size_in_bytes

    with_it = temporary_bytes()
    assert with_it > 4 * workspace.SMALLEST
    monkeypatch.setattr(workspace, "SMALLEST", np.inf)
    assert with_it <= 1.2 * temporary_bytes()
