"""Tiny checkpoints of transformers, and exact comparisons with what transformers makes of them."""

import json

import jax
import torch
import transformers
from helpers import same
from safetensors.torch import load_file

import torch_bridge as tb

SIZES = {
    "vocab_size": 48, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2,
}  # fmt: skip
IDS = torch.tensor([[5, 6, 7, 8]] * 4) + torch.arange(4)[:, None]
Causal = transformers.AutoModelForCausalLM


def tiny(kind="llama", auto=Causal, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return auto.from_config(config).eval()


def mixtral():
    return tiny("mixtral", num_local_experts=3, num_key_value_heads=2)


def t5(own_head=False):
    sizes = {"vocab_size": 48, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(48, 16))
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def sharded():
    return {"mesh": jax.make_mesh((4,), ("data",), devices=jax.devices()[:4]), "sharding": "fsdp"}


def weightless(model):
    with torch.device("meta"):
        return type(model)(model.config)


def is_hollow(fast):
    """Whether the host still lacks the weights."""
    return next(fast._model.parameters()).is_meta


def ties(model):
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append((name, parameter.requires_grad))
    return sorted(groups.values())


def same_model(fast, reference):
    """Equal to the bit: values, dtypes, ties, buffers that are not saved, and what is frozen."""
    same(dict(fast.state_dict()), dict(reference.state_dict()), rtol=0, atol=0)
    assert ties(fast._model) == ties(reference)
    for name, buffer in reference.named_buffers():
        same(fast._core.store.slot(fast._model.get_buffer(name)).value(), buffer, where=name)


def both(kind, folder, prepare=None, **keywords):
    """Our wrapper on a mesh and transformers' model, from one seed, after comparing them."""
    torch.manual_seed(1)
    fast = tb.from_pretrained(kind, folder, prepare=prepare, **sharded(), **keywords)
    after = torch.get_rng_state()
    torch.manual_seed(1)
    reference = kind.from_pretrained(folder, **keywords)
    reference = (prepare and prepare(reference)) or reference
    assert torch.equal(after, torch.get_rng_state())
    same_model(fast, reference)
    assert type(fast._model) is type(reference) and fast.training == reference.training
    assert fast.config.to_dict() == reference.config.to_dict()
    assert getattr(fast, "generation_config", None) == getattr(reference, "generation_config", None)
    return fast, reference


def same_folder(ours, theirs):
    assert sorted(f.name for f in ours.iterdir()) == sorted(f.name for f in theirs.iterdir())
    for file in theirs.glob("*.safetensors"):
        got, want = (dict(sorted(load_file(f).items())) for f in (ours / file.name, file))
        same(got, want, rtol=0, atol=0)
    for file in theirs.glob("*.json"):
        assert json.loads((ours / file.name).read_text()) == json.loads(file.read_text())
