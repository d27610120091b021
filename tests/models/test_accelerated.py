"""Language models with a TPU's and a GPU's passes and kernels, interpreted on the CPU."""

import copy
from unittest import mock

import jax
import optax
import pytest
import torch
from helpers import grads, same
from kernel_cases import final_graphs, squares
from language_models import VOCABULARY, bert, causal
from other_targets import ACCELERATORS, running_as

from torch_bridge import JittableModule
from torch_bridge.passes import attention

pytestmark = [pytest.mark.sweep, pytest.mark.parametrize("target", ACCELERATORS)]
LENGTH = 140
MODELS = {
    "llama": causal,
    "mistral": lambda: causal("mistral", sliding_window=40),
    "gemma2": lambda: causal("gemma2", sliding_window=40, _attn_implementation="eager"),
    # Each token goes to all experts, so that no rounding can change its route.
    "mixtral": lambda: causal("mixtral", num_local_experts=4, num_experts_per_tok=4),
    "bert": bert,
}


@pytest.fixture(autouse=True)
def _on_the_target(target):
    def pays(target, scores, of):
        return min(scores[-2:]) >= 64

    with running_as(target), mock.patch.object(attention, "_pays", pays):
        yield


def batch():
    mask = (torch.arange(LENGTH) >= torch.tensor([[0], [30]])).long()
    return {"input_ids": torch.randint(1, VOCABULARY, (2, LENGTH)) * mask, "attention_mask": mask}


def loss_of(model, **inputs):
    return model(**inputs, use_cache=False)[0].float().sin().mean()


def distance(got, want):
    got, want = (torch.cat([g.flatten() for g in x.values() if g is not None]) for x in (got, want))
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_gradients(name, dtype):
    exact, inputs = MODELS[name]().to(dtype).float(), batch()
    eager, fast = copy.deepcopy(exact).to(dtype), JittableModule(copy.deepcopy(exact).to(dtype))
    with final_graphs() as graphs:
        for model in (exact, eager, fast):
            loss_of(model, **inputs).backward()
    assert not any(squares(graph, LENGTH, LENGTH) for graph in graphs)
    # In bfloat16 the measure is how far eager itself is from float32.
    assert distance(grads(fast), grads(exact)) < 1e-4 + 1.5 * distance(grads(eager), grads(exact))


def test_a_sharded_train_step_in_parts():
    model, inputs = causal().train(), {k: v.repeat(2, 1) for k, v in batch().items()}
    mesh = jax.make_mesh((2,), ("data",))
    fast = JittableModule(copy.deepcopy(model), mesh=mesh, sharding="fsdp")
    fast.train_step(loss_of, optax.sgd(0.1), accumulate=2, remat=True)(**inputs)
    loss_of(model, **inputs).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    same(dict(fast.state_dict()), dict(model.state_dict()))


def test_generation_from_a_padded_prompt():
    model, options = causal(), batch() | {"max_new_tokens": 6, "do_sample": False}
    same(JittableModule(copy.deepcopy(model)).generate(**options), model.generate(**options))
