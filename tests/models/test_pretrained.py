"""Real weights, to 1e-4 of the output's scale, and the libraries that users call models through."""

import pytest
import torch
import transformers as hf

from torch_bridge import JittableModule

pytestmark = pytest.mark.hub
SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Short."]


def text(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))


def image(name):
    return {"pixel_values": torch.randn(2, 3, 224, 224)}


def translation(name):
    return text(name) | {"decoder_input_ids": torch.randint(100, (2, 5))}


def speech(name):
    return {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[50258, 9]]),
    }


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (hf.AutoModel, text),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, text),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, text),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, image),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, image),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, translation),
    "openai/whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, speech),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_pretrained_models_match_eager(name):
    loader, inputs = MODELS[name]
    model, batch = loader.from_pretrained(name, dtype=torch.float32), inputs(name)
    got, want = JittableModule(model, strict=True)(**batch), model(**batch)
    assert type(got) is type(want) and got.keys() == want.keys()
    assert (got[0] - want[0]).abs().max() <= 1e-4 * want[0].abs().max()


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", {}),
        ("text-generation", "openai-community/gpt2", {"max_new_tokens": 8, "do_sample": False}),
    ],
)
def test_a_wrapped_model_in_a_pipeline(task, name, options):
    eager = hf.pipeline(task, name)
    fast = JittableModule(eager.model)
    got = hf.pipeline(task, model=fast, tokenizer=eager.tokenizer)(SENTENCES[0], **options)
    want = eager(SENTENCES[0], **options)
    if task == "text-generation":
        assert got == want
    else:
        torch.testing.assert_close(torch.tensor(got), torch.tensor(want), rtol=0, atol=1e-4)
    assert fast.stats.compiles > 0 and fast.stats.eager_calls == 0
