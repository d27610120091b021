"""Generation and buckets on pretrained models."""

import pytest
import torch
import transformers as hf
from helpers import same

from torch_bridge import JittableModule

pytestmark = pytest.mark.hub
TEXTS = ["The history of the steam engine begins long before James Watt, because", "My dog"]
LENGTHS = {"min_new_tokens": 64, "max_new_tokens": 64}


def agree(model, inputs, compiles):
    fast = JittableModule(model, strict=True)
    same(fast.generate(**inputs, **LENGTHS), model.generate(**inputs, **LENGTHS))
    assert fast.stats.compiles == compiles
    alone = {name: tensor[:1] for name, tensor in inputs.items()}  # The longest, without padding.
    same(fast.generate(**alone, **LENGTHS), model.generate(**alone, **LENGTHS))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_decoders(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    agree(model, tokenizer(TEXTS, padding=True, return_tensors="pt"), 2)


def test_t5():
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    texts = [f"translate English to German: {text}" for text in TEXTS]
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    agree(model, tokenizer(texts, padding=True, return_tensors="pt"), 3)


def test_whisper():
    extractor = hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    sounds = [torch.sin(torch.arange(16000 * n) ** 1.1 / 30).numpy() for n in (3, 1)]
    inputs = extractor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    agree(model, inputs, 4)  # One of them detects the language.


def test_a_pipeline():
    eager = hf.pipeline("text-generation", "openai-community/gpt2")
    fast = JittableModule(eager.model)
    ours = hf.pipeline("text-generation", model=fast, tokenizer=eager.tokenizer)
    options = {"max_new_tokens": 8, "do_sample": False}
    assert ours(TEXTS[0], **options) == eager(TEXTS[0], **options)
    assert fast.stats.compiles == 2


@torch.no_grad()
def test_two_hundred_sentences_through_minilm():
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    fast = JittableModule(model, buckets="auto", strict=True)
    for length in torch.linspace(3, 128, 200).int().tolist():
        tokens = torch.randint(1000, 20000, (1, length))
        same(fast(tokens), model(tokens), atol=1e-4)
    assert fast.stats.compiles == 4
