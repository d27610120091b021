"""Each feature of the core through each driver, so that none of them drifts from the others."""

import copy
import functools
import json
import logging

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from every_driver import DRIVERS, WORDS, Export, Functional, Generation, Tiny
from helpers import same
from kernel_cases import attention_of

from torch_bridge import BridgeError, JittableModule

LOW, HIGH = (torch.arange(32).view(8, 4) % 7 + start for start in (0, 9))
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind is Generation)) for kind in DRIVERS]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__.lower())
def make(request, tmp_path):
    """`make(model, **options)` gives a driver."""
    return functools.partial(request.param, folder=tmp_path / "export")


def follow(driver, reference, *batches, **tolerances):
    for ids in batches:
        same(driver(ids), driver.eager(reference, ids), **tolerances)
    want = reference.state_dict()
    for name, array in driver.state.items():
        same(torch.from_numpy(np.array(array)), want[name], where=name, **tolerances)


def counting(model, ids, logits):
    model.calls += 1
    return logits * model.calls


def test_ties(make):
    model = Tiny()
    model.head.weight = model.embedding.weight
    reference, driver = copy.deepcopy(model), make(model)
    follow(driver, reference, LOW, HIGH)
    assert set(driver.state) == {"embedding.weight", "calls"}


def test_buffers(make):
    model = Tiny(counting)
    reference, driver = copy.deepcopy(model), make(model)
    follow(driver, reference, LOW, HIGH)
    assert driver.state["calls"] >= 2


def test_randomness(make):
    driver = make(Tiny(lambda model, ids, logits: F.dropout(logits, 0.5)))
    first, second = (driver(LOW) == 0 for _ in range(2))
    assert 0.4 < first.float().mean() < 0.6
    assert 0.4 < (first != second).float().mean() < 0.6
    assert not torch.equal(first[:, -1], first[:, -2])  # In generation, these are two steps.


def attending(model, ids, logits):
    x = logits.unflatten(-1, (4, 4))  # Within each token, so that a cache needs no part in it.
    return F.scaled_dot_product_attention(x, x, x, is_causal=True).flatten(-2)


@pytest.mark.sweep
@pytest.mark.parametrize("on_mesh", [False, True])
def test_fused_attention(make, on_mesh):
    if on_mesh and make.func is Export:
        pytest.skip("an export is for one device")
    model = Tiny(attending)
    options = {"mesh": jax.make_mesh((2,), ("data",))} if on_mesh else {}
    with attention_of("cuda") as used:
        follow(make(copy.deepcopy(model), **options), model, LOW, HIGH)
    in_xla = make.func is Functional and not on_mesh
    assert set(used) == (set() if make.func is Export else {"xla" if in_xla else "triton"})


def test_index_checks(make):
    model = Tiny(counting)
    reference, driver = copy.deepcopy(model), make(model)
    follow(driver, reference, LOW)
    with pytest.raises(IndexError, match=rf"index {WORDS + 5} is out of range.*every_driver\.py"):
        driver(torch.full_like(LOW, WORDS + 5))
    follow(driver, reference, HIGH)  # The call that failed has changed nothing.


def test_value_guards(make):
    model = Tiny(lambda model, ids, logits: logits * 2 if ids[0, 0] > 8 else logits)
    reference, driver = copy.deepcopy(model), make(model)
    if make.func is Functional:  # While JAX traces, there is no value to specialise to.
        with pytest.raises(BridgeError, match=r"test_every_feature\.py.*torch\.where"):
            driver(LOW)
    elif make.func is Export:  # It cannot trace again.
        follow(driver, reference, LOW)
        with pytest.raises(BridgeError, match=r"test_every_feature\.py.*export again"):
            driver(HIGH)
    else:
        follow(driver, reference, LOW, HIGH, LOW)
        assert driver.stats.guard_failures and not driver.stats.eager_calls


def test_strict_refuses_value_guards(make):
    model = Tiny(lambda model, ids, logits: logits * 2 if ids[0, 0] > 8 else logits)
    with pytest.raises(BridgeError, match=r"test_every_feature\.py.*torch\.where"):
        make(model, strict=True)(LOW)


def test_autocast(make):
    model = Tiny()
    reference, driver = copy.deepcopy(model), make(model)
    with torch.autocast("cpu", torch.bfloat16):
        follow(driver, reference, LOW, atol=3e-2)
        logits = driver(LOW)
    assert torch.equal(logits, logits.bfloat16().to(logits.dtype))  # generate gives float32.


def test_a_mesh(make):
    model = Tiny()
    reference = copy.deepcopy(model)
    driver = make(model, mesh=jax.make_mesh((4,), ("data",)), sharding="fsdp")
    follow(driver, reference, LOW, HIGH)
    assert driver.fast.params["head.weight"].addressable_shards[0].data.shape == (4, 8)


def test_the_disk_cache(make, tmp_path):
    model = Tiny()
    first, second = (make(copy.deepcopy(model), cache_dir=tmp_path / "cache") for _ in range(2))
    same(first(LOW), second(LOW), rtol=0, atol=0)
    # A pure function is compiled by its caller's jax.jit, and JAX's own cache is for that.
    assert (first.stats.compiles > 0) == (make.func is not Functional)
    assert (second.stats.compiles, second.stats.disk_hits) == (0, first.stats.compiles)


def test_it_says_why_it_compiles(make, caplog):
    driver = make(Tiny())
    driver(LOW)
    with caplog.at_level(logging.INFO, "torch_bridge"):
        caplog.clear()
        driver(HIGH)
        assert not caplog.messages
        driver(LOW[:, :3].contiguous() if make.func is Export else LOW[:4])
    reason = "{'length': 3}" if make.func is Export else "[8, "
    assert caplog.messages and all("compiling" in line for line in caplog.messages)
    assert reason in caplog.messages[0]
    assert len(caplog.messages) == (2 if make.func is Generation else 1)  # Prompt and loop.


def test_it_lowers_for_an_absent_device(make, tmp_path):
    if make.func is Export:  # It stores weights, so it needs real ones.
        JittableModule(Tiny()).export(tmp_path, (LOW,), platforms=["tpu"])
        assert json.loads((tmp_path / "manifest.json").read_text())["platforms"] == ["tpu"]
        return
    with torch.device("meta"):
        model = Tiny()
    options = {"mesh": jax.sharding.AbstractMesh((8,), ("data",)), "sharding": "fsdp"}
    if make.func is Functional:
        with pytest.raises(BridgeError, match="checks=False"):
            make(model, **options).lower(LOW)
    driver = make(model, **options, checks=make.func is not Functional)
    texts = driver.lower(LOW)
    assert len(texts) == (2 if make.func is Generation else 1)
    assert all("mhlo.num_partitions = 8" in text and "dot_general" in text for text in texts)
    assert driver.stats.compiles == 0
