"""`buckets=` against eager PyTorch on the unpadded inputs."""

import jax
import pytest
import torch
import transformers
from helpers import Lambda, agree, as_torch, grads, pair, same, same_state
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import bert, causal, prompts, t5
from torch import nn

from torch_bridge import BridgeError, JittableModule
from torch_bridge.ir.sizes import bucket

AXES = {0: "batch", 1: "sequence"}


class Pool(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.linear, self.pool = nn.Linear(3, 16), pool

    def forward(self, x, mask=None):
        return self.pool(self.linear(x), mask)


def masked_mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), h, h @ h.mT


@pytest.mark.slow
@torch.no_grad()
def test_text_of_any_length_needs_few_programs():
    model = bert()
    fast = JittableModule(model, buckets="auto", strict=True)
    for length in range(3, 65, 3):
        batch = prompts(length, 2, length, side="right")
        same(fast(**batch), model(**batch), atol=1e-4)
    assert fast.stats.compiles == 3
    same(fast(batch["input_ids"]), model(batch["input_ids"]), atol=1e-4)


@torch.no_grad()
def test_a_language_model_with_its_loss_and_cache():
    model, batch = causal(num_hidden_layers=1), prompts(7, 4, 7)
    batch["labels"] = batch["input_ids"]
    same(JittableModule(model, buckets="auto")(**batch), model(**batch), atol=1e-4)


@pytest.mark.sweep
@torch.no_grad()
def test_an_encoder_decoder_and_a_classifier_of_the_last_token():
    model, batch = t5(), prompts(7, 4, 7, side="right")
    labels = prompts(3, 3, 3)["input_ids"]
    got = JittableModule(model, buckets="auto")(**batch, labels=labels)
    same(got, model(**batch, labels=labels), atol=1e-4)
    model = transformers.GPT2ForSequenceClassification(causal("gpt2").config).eval()
    same(JittableModule(model, buckets="auto")(**batch), model(**batch), atol=1e-4)


@pytest.fixture(scope="module")
def pooled():
    spec = {"x": AXES, "mask": AXES, "batch": [16], "sequence": [16]}
    return pair(Pool(masked_mean), buckets=spec)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 16), st.integers(1, 16))
def test_axes_are_told_apart_when_their_sizes_coincide(pooled, batch, length):
    x, mask = torch.randn(batch, length, 3), torch.ones(batch, length)
    with torch.no_grad():
        same(pooled[0](x, mask), pooled[1](x, mask))
    assert pooled[0].stats.compiles == 1


def test_gradients_and_jax_arrays():
    fast, reference = pair(Pool(masked_mean), buckets={"x": {1: [8]}, "mask": {1: [8]}})
    x, mask = torch.randn(2, 5, 3), torch.ones(2, 5)
    for model in (fast, reference):
        sum(part.sum() for part in model(x, mask)).backward()
    same(grads(fast), grads(reference), atol=1e-4)
    arrays = fast(jax.numpy.array(x.numpy()), mask.numpy())
    same(tuple(map(as_torch, arrays)), reference(x, mask))


@pytest.mark.parametrize(
    "pool",
    [
        lambda h, mask: h.mean(1),
        lambda h, mask: h.amax((1, 2)),
        lambda h, mask: h[:, -1],
        lambda h, mask: h[:, ::2],
        lambda h, mask: h.flatten(0, 1),
        lambda h, mask: h.mean(0),
        lambda h, mask: (h, h.shape[1]),
        lambda h, mask: nn.functional.scaled_dot_product_attention(h, h, h),
    ],
)
def test_nothing_of_the_padding_reaches_the_result(pool):
    fast, reference = pair(Pool(pool), buckets={"x": AXES})
    for shape in ((3, 15), (4, 9)):
        agree(fast, reference, torch.randn(*shape, 3))
    assert fast.stats.compiles == 1


def test_nothing_of_the_padding_reaches_the_state():
    fast, reference = pair(nn.BatchNorm1d(3), buckets={"input": {0: [8], 2: [8]}})
    for rows, length in ((3, 5), (8, 2), (2, 8)):
        agree(fast, reference, torch.randn(rows, 3, length))
    same_state(fast, reference)
    assert fast.stats.compiles == 1


def test_dropout_on_a_padded_axis():
    result = JittableModule(nn.Dropout(0.5), buckets={"input": {0: "rows"}})(torch.ones(50))
    assert result.shape == (50,) and set(result.tolist()) == {0.0, 2.0}


@torch.no_grad()
def test_precompile_covers_all_smaller_sizes_and_shows_progress(capsys):
    fast, reference = pair(nn.Linear(3, 2), buckets={"input": {0: [4, 8, 16]}})
    fast.precompile(torch.randn(7, 3))
    assert fast.stats.compiles == 2 and "2/2" in capsys.readouterr().err
    for rows in (*range(1, 9), 17):
        x = torch.randn(rows, 3)
        same(fast(x), reference(x))
        assert fast.stats.compiles == 2 + (rows > 16)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("yes", "takes"),
        ({"batch": [0]}, "positive"),
        ({"lenght": [8]}, "not the name of an axis"),
        ({"x": {"0": "batch"}}, "axis numbers"),
        ({"y": AXES}, "no such argument"),
        ({"x": {4: "batch"}}, "axis 4"),
        ({"x": {0: "batch", 1: "batch"}}, "different names"),
        ("auto", "no input_ids"),
    ],
)
def test_a_bad_option_is_named(option, message):
    with pytest.raises(BridgeError, match=message):
        JittableModule(Pool(masked_mean), buckets=option)(torch.randn(2, 5, 3))


def test_a_call_that_is_wrong_raises_as_in_eager():
    fast = JittableModule(Lambda(lambda self, x: x @ torch.ones(5)), buckets={"x": {0: "batch"}})
    with pytest.raises(RuntimeError, match="size mismatch"):
        fast(x=torch.randn(3, 4))


@given(st.integers(1, 10**6))
def test_a_bucket_is_its_own_bucket_and_less_than_twice_the_size(size):
    assert size <= bucket(size) == bucket(bucket(size)) < 2 * size
