"""Whole architectures against eager PyTorch. A fallback of any kind is not a pass."""

import copy
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, assert_same_output
from kernel_cases import attention_of
from other_targets import ACCELERATORS, running_as

from torch_bridge import BridgeWarning, JittableModule

QUICK = {
    "transformers.BertModel",
    "transformers.LlamaForCausalLM",
    "transformers.ResNetModel",
    "transformers.T5ForConditionalGeneration",
    "diffusers.DiTTransformer2DModel",
}
# Architectures that give eager's result by a slow path, with the words of their warning.
FALLBACKS = {
    # While traced, transformers makes a mask that this model's own code cannot add.
    "transformers.NystromformerModel": "must match the size",
}


def other_values(value):
    """Another input of the same form. Rows change places, so that masks still fit their tokens."""
    if isinstance(value, dict):
        return {name: other_values(member) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(other_values, value))
    return value.flip(0) * 0.9 if value.is_floating_point() else value.flip(0)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in ARCHITECTURES],
)
@torch.no_grad()
def test_architecture(name):
    model, *inputs = ARCHITECTURES[name]()
    reference, fast = copy.deepcopy(model), JittableModule(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BridgeWarning)
        for args, kwargs in (inputs, other_values(tuple(inputs))):
            assert_same_output(fast(*args, **kwargs), reference(*args, **kwargs))
    slow = [str(warning.message) for warning in caught if warning.category is BridgeWarning]
    if name in FALLBACKS:
        assert slow and FALLBACKS[name] in slow[0]
        pytest.xfail(f"right, but by a fallback: {slow[0]}")
    assert not slow, slow
    assert not fast.stats.eager_calls and not fast.stats.host_operators


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - FALLBACKS.keys()))
@torch.no_grad()
def test_architecture_with_its_attention_fused(name):
    model, args, kwargs = ARCHITECTURES[name]()
    if len(name) % 2 and hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation("eager")
    with attention_of("cpu"):
        got = JittableModule(copy.deepcopy(model))(*args, **kwargs)
    assert_same_output(got, model(*args, **kwargs))


def test_the_sweep_is_wide_and_nearly_free_of_fallbacks():
    assert len(ARCHITECTURES) >= 100
    assert QUICK | FALLBACKS.keys() <= ARCHITECTURES.keys()
    assert len(FALLBACKS) <= 0.05 * len(ARCHITECTURES)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ACCELERATORS)
@pytest.mark.parametrize("name", [*sorted(QUICK), "transformers.MixtralForCausalLM"])
def test_with_the_rules_and_types_of_an_accelerator(name, target):
    with running_as(target):
        test_architecture(name)
