"""Exports of transformers models, with a dynamic batch and length."""

import pytest
import torch
import transformers
from export_cases import encoder_errors, exported
from helpers import as_torch, same
from language_models import bert, causal, prompts
from torch.export import Dim


@pytest.mark.slow
def test_an_encoder_matches_eager_without_torch(tmp_path):
    errors = encoder_errors(tmp_path, bert(), [prompts(5, 3), prompts(9), prompts(1, 1, 1)])
    assert len(errors) == 3 and max(errors) < 1e-5


@torch.no_grad()
def test_a_decoder_keeps_the_fields_of_its_output(tmp_path):
    model, shapes = causal(num_hidden_layers=1), [{1: Dim("length", min=2)}]
    loaded = exported(tmp_path, model, prompts(5)["input_ids"], dynamic_shapes=shapes)
    tokens = prompts(9)["input_ids"]
    got, want = loaded(tokens.numpy()), model(tokens)
    assert list(got) == list(want) and got.loss is None and got[0] is got["logits"]
    same(as_torch(got.logits), want.logits)
    same(as_torch(got.cache.layers[0].keys), want.cache.layers[0].keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dims"),
    [
        ("llama", {0: Dim.AUTO, 1: Dim.AUTO}),
        ("mixtral", {0: Dim("batch"), 1: Dim("length")}),
    ],
)
@torch.no_grad()
def test_a_language_model_with_any_batch_and_length(tmp_path, family, dims):
    def batch(*lengths):
        given = prompts(*lengths)
        return given | {"labels": given["input_ids"].clone()}

    model = causal(family, num_hidden_layers=1, use_cache=False)
    example = batch(5, 2)
    loaded = exported(tmp_path, model, kwargs=example, dynamic_shapes=dict.fromkeys(example, dims))
    for given in (batch(9, 3, 9), batch(4, 1, 4), batch(4)):
        got, want = loaded(**{name: x.numpy() for name, x in given.items()}), model(**given)
        same(as_torch(got.logits), want.logits)
        same(as_torch(got.loss), want.loss)


@pytest.mark.hub
def test_pretrained_minilm_matches_eager_without_torch(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        ["The quick brown fox jumps over the lazy dog.", "Short."],
        ["One sentence alone."],
        ["A longer passage. " * count for count in (1, 4, 9, 20, 30)],
    ]
    options = {"padding": True, "return_token_type_ids": False, "return_tensors": "pt"}
    batches = [dict(tokenizer(text, **options)) for text in texts]
    errors = encoder_errors(tmp_path, transformers.AutoModel.from_pretrained(name), batches)
    assert len(errors) == 3 and max(errors) < 1e-4
