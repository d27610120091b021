"""Loading and saving against transformers, over tiny architectures and real checkpoints."""

import pytest
import torch
import transformers
from architectures import ARCHITECTURES
from checkpoints import both, is_hollow, same_folder, same_model, saved, sharded, weightless
from helpers import same

from torch_bridge import BridgeError, JittableModule


def round_trip(kind, source, tmp_path, **keywords):
    fast, reference = both(kind, source, **keywords)
    size = {"max_shard_size": max(20_000, reference.get_memory_footprint() // 3)}
    same_folder(saved(fast, tmp_path / "a", **size), saved(reference, tmp_path / "b", **size))
    assert is_hollow(fast)
    same_model(fast, kind.from_pretrained(tmp_path / "a"))
    return fast, reference


def fill_by_hand(reference, source):
    fast = JittableModule(weightless(reference), **sharded())
    fast.load_safetensors(source)
    same_model(fast, reference)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [n for n in ARCHITECTURES if n.startswith("transformers.")])
def test_architecture(name, tmp_path):
    model, _, _ = ARCHITECTURES[name]()
    source = saved(model, tmp_path / "source")
    round_trip(type(model), source, tmp_path)
    both(type(model), source, dtype=torch.bfloat16)
    if model._keys_to_ignore_on_save:
        with pytest.raises(BridgeError, match="from_pretrained initializes them"):
            fill_by_hand(model, source)
    else:
        fill_by_hand(model, source)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("auto", "name"),
    [
        ("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("AutoModelForCausalLM", "openai-community/gpt2"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModelForSequenceClassification", "google-bert/bert-base-uncased"),
    ],
)
def test_real_checkpoint(auto, name, tmp_path, no_grad):
    kind = getattr(transformers, auto)
    both(kind, name)
    fast, reference = round_trip(kind, name, tmp_path, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The sea is", return_tensors="pt")
    if reference.can_generate():
        options = {**inputs, "max_new_tokens": 6, "do_sample": False}
        same(fast.generate(**options), reference.generate(**options))
    else:
        same(fast(**inputs).logits, reference(**inputs).logits, rtol=1e-3, atol=1e-3)
    assert is_hollow(fast)
    if "Classification" not in auto:
        fill_by_hand(reference, transformers.utils.cached_file(name, "model.safetensors"))
