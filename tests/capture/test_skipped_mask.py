"""Models whose result changes when transformers leaves a mask out, as it does only in eager."""

import pytest
import torch
from helpers import same
from language_models import causal, prompts

from torch_bridge import JittableModule


@pytest.mark.parametrize("kind", ["gemma", "llama"])  # Llama's layers ignore the setting.
@torch.no_grad()
def test_a_bidirectional_model_with_and_without_padding(kind):
    model = causal(kind, num_hidden_layers=1, use_bidirectional_attention=True)
    fast = JittableModule(model, strict=True)
    for batch in (prompts(5, 5), prompts(5, 3, side="right")):
        same(fast(**batch).logits, model(**batch).logits, atol=1e-4)
    assert fast.stats.traces == 1
