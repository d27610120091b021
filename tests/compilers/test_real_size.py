"""Real layers need little scratch, by the compiler's own plan of their memory."""

import jax
import numpy as np
import optax
import pytest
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


@pytest.mark.sweep
@pytest.mark.parametrize("chips", [1, 4])
def test_a_train_step_holds_no_scores(chips, target, devices_of):
    settings = LLAMA_3_8B | {"vocab_size": 1024}
    model, inputs = Layers(hf.LlamaForCausalLM, settings, chips, 8192, padded=True).build()
    mesh = jax.sharding.Mesh(np.array(devices_of(f"{target}-{chips}")), ("data",))
    fast = JittableModule(model.train(), mesh=mesh, sharding="fsdp", strict=True)
    step = fast.train_step(lambda model, **batch: model(**batch).loss, optax.adamw(1e-4))
    assert scratch(step.lower(**inputs, labels=inputs["input_ids"].clone()), target) <= 4
