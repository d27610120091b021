"""Real layers need little scratch, by the compiler's own plan of their memory."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers as hf

from benchmarks.layers import LAYERS, LLAMA_3_8B, Layers
from torch_bridge import JittableModule
from torch_bridge.planning.account import account_of
from torch_bridge.planning.chips import CHIPS, GIB

pytestmark = pytest.mark.compilers
# GiB. All the scores of one Llama layer would take 8 at 8k tokens, and 128 at 32k.
MOST_SCRATCH = {
    "llama_8k": {"v5e": 1, "h100": 1},
    "llama_32k": {"v5e": 1.5, "h100": 3},
    "llama_32k_padded": {"v5e": 1.5, "h100": 3},
    "experts": {"v5e": 1, "h100": 1.5},
    "bert_padded": {"v5e": 1, "h100": 1.5},
}
QUICK = {"llama_32k_padded", "experts"}


def scratch(lowered, target):
    account = account_of(lowered, CHIPS[target], {})
    assert account.refusal is None
    return account.scratch / GIB


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in LAYERS]
)
def test_a_call(name, target, device):
    assert 0 < scratch(LAYERS[name].lower(device), target) <= MOST_SCRATCH[name][target]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "llama_32k" else pytest.mark.sweep) for n in LAYERS]
)
def test_a_call_in_a_bucket(name, target, device):
    layers = LAYERS[name]
    buckets = {"batch": [layers.batch], "sequence": [layers.tokens]}
    lowered = layers._replace(tokens=layers.tokens - 3).lower(device, buckets=buckets)
    assert f"{layers.batch}x{layers.tokens}x" in lowered.as_text()
    assert 0 < scratch(lowered, target) <= MOST_SCRATCH[name][target]


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_llama_3_8b_trains_on_eight_chips(offload, target, devices_of):
    with torch.device("meta"):
        config = hf.LlamaConfig(**LLAMA_3_8B | {"num_hidden_layers": 32, "use_cache": False})
        model = hf.LlamaForCausalLM(config).bfloat16().train()
    model.activation_checkpointing_enable()
    chip = "v6e" if target == "v5e" else target
    mesh = jax.sharding.Mesh(np.array(devices_of(f"{chip}-8")), ("data",))
    step = JittableModule(model, mesh=mesh, sharding="auto", strict=True).train_step(
        lambda model, ids: model(ids, labels=ids).loss, optax.adamw(1e-4), offload=offload
    )
    memory = step.lower(torch.ones(8, 8192, dtype=torch.long)).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= (8 if offload else 10) * GIB
    assert (memory.host_temp_size_in_bytes >= 2 * GIB) == offload


@pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.sweep)])
def test_the_batched_steps_of_llama_3_8b(layers, target, devices_of):
    """Its weights alone would fill one v5e."""
    with torch.device("meta"):
        config = hf.LlamaConfig(**LLAMA_3_8B | {"num_hidden_layers": layers})
        model = hf.LlamaForCausalLM(config).bfloat16()
    chips = devices_of("v5e-4" if target == "v5e" else target)
    mesh = jax.sharding.Mesh(np.array(chips), ("model",))
    place = {"mesh": mesh, "sharding": "auto"} if len(chips) > 1 else {"device": chips[0]}
    settings = hf.ContinuousBatchingConfig(num_blocks=1024)
    manager = JittableModule(model, strict=True, **place).init_continuous_batching(None, settings)
    programs = manager.lower()
    for lowered in programs if layers > 2 else (programs[3], programs[-1]):
        assert "paged_attention" in lowered.as_text()
        assert 0 < scratch(lowered, target) < (1 if layers > 2 else 0.25)


@pytest.mark.sweep
@pytest.mark.parametrize("chips", [1, 4])
def test_a_train_step_holds_no_scores(chips, target, devices_of):
    settings = LLAMA_3_8B | {"vocab_size": 1024}
    model, inputs = Layers(hf.LlamaForCausalLM, settings, chips, 8192, padded=True).build()
    mesh = jax.sharding.Mesh(np.array(devices_of(f"{target}-{chips}")), ("data",))
    fast = JittableModule(model.train(), mesh=mesh, sharding="fsdp", strict=True)
    step = fast.train_step(lambda model, **batch: model(**batch).loss, optax.adamw(1e-4))
    assert scratch(step.lower(**inputs, labels=inputs["input_ids"].clone()), target) <= 4
