"""A user's own decoding loop: two programs, and a cache that stays where it is."""

import copy
import re

import jax
import pytest
import torch
import transformers
from helpers import pair, same, same_state
from language_models import causal, prompts
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.drivers.calling.calls import prepare
from torch_bridge.stages import execution

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def copied_back(monkeypatch):
    """The sizes of the arrays that are brought back to torch for written tensors."""
    sizes, to_torch = [], execution.to_torch
    monkeypatch.setattr(execution, "to_torch", lambda a, d: sizes.append(a.size) or to_torch(a, d))
    return sizes


def addresses(fast, tensors):
    with jax.enable_x64():
        return [fast._core.store.slot(t).owned().unsafe_buffer_pointer() for t in tensors]


def copies(fast, shape, *args, **kwargs):
    """The instructions of the compiled program that copy an array of this shape."""
    program = prepare(fast._core, "forward", args, kwargs, lambda call, found: found.plain(call))
    text = program.executable.compiled.as_text()
    return re.findall(rf"f32\[{','.join(map(str, shape))}\]\S* copy\(.*", text)


def step(models, caches, tokens):
    got, want = (model(tokens, cache=cache) for model, cache in zip(models, caches))
    assert got.cache is caches[0]
    same(got.logits, want.logits, atol=1e-4)
    return want.logits[:, -1:].argmax(-1)


def same_caches(got, want):
    assert got.get_seq_length() == want.get_seq_length()
    same(got.layers, want.layers, atol=1e-4)


@pytest.mark.parametrize("early", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_static_cache_is_updated_in_place_until_it_is_full(early, copied_back):
    model = causal(num_hidden_layers=1)
    fast, cache = JittableModule(model, strict=True), transformers.StaticCache(model.config, 24)
    if early:
        cache.early_initialization(2, 2, 4, torch.float32, "cpu")
    models, caches = (fast, model), (cache, copy.deepcopy(cache))
    tokens = step(models, caches, step(models, caches, prompts(5, 5)["input_ids"]))
    tensors = cache.layers[0].keys, cache.layers[0].values
    before = addresses(fast, tensors)
    copied_back.clear()
    for _ in range(18):
        tokens = step(models, caches, tokens)
        assert addresses(fast, tensors) == before
    assert max(copied_back) == 2 * 2 * 4
    assert not copies(fast, tensors[0].shape, tokens, cache=cache)
    with pytest.raises(IndexError, match="24"):
        fast(tokens, cache=cache)
    same_caches(*caches)
    for each in caches:
        each.crop(-3)
    step(models, caches, tokens)
    same_caches(*caches)
    assert fast.stats.compiles == 2


@pytest.mark.parametrize("window", [6, pytest.param(64, marks=pytest.mark.sweep)])
@pytest.mark.slow
def test_sliding_layers_need_no_program_for_each_step(window):
    model = causal("gemma2", sliding_window=window)
    fast = JittableModule(model, strict=True)
    models, caches = (fast, model), [transformers.StaticCache(model.config, 24) for _ in range(2)]
    tokens = prompts(3, 3)["input_ids"]
    for _ in range(20):
        tokens = step(models, caches, tokens)
    same_caches(*caches)
    assert (fast.stats.traces, fast.stats.compiles) == (2, 2)


@pytest.mark.sweep
def test_sliding_layers_with_a_mask_and_several_tokens_at_once():
    model = causal("mistral", sliding_window=6)
    models = JittableModule(model), model
    caches = [transformers.StaticCache(model.config, 24) for _ in models]
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[0, :2] = 0
    for count in (3, 2, 1, 1, 1, 1, 3, 1, 1):
        tokens = prompts(count, count)["input_ids"]
        got, want = (m(tokens, mask, cache=cache).logits for m, cache in zip(models, caches))
        same(got[:, -1], want[:, -1], atol=1e-4)
    same_caches(*caches)
    assert models[0].stats.compiles == 4


class Attention(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.embed, self.write = nn.Embedding(9, 4), write
        self.register_buffer("keys", torch.zeros(2, 40, 4))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, tokens):
        x = self.embed(tokens)
        places = self.length + torch.arange(x.shape[1])
        self.write(self, places, x)
        self.length += x.shape[1]
        visible = torch.arange(40) <= places[:, None]
        return nn.functional.scaled_dot_product_attention(x, self.keys, self.keys, visible)


def by_subscript(module, places, x):
    module.keys[:, places] = x


def by_index_copy(module, places, x):
    module.keys.index_copy_(1, places, x)


def by_scatter(module, places, x):
    module.keys.scatter_(1, places[None, :, None].expand_as(x), x)


@pytest.mark.parametrize("write", [by_subscript, by_index_copy, by_scatter])
@pytest.mark.parametrize("write_back", [True, False])
def test_a_cache_in_buffers_is_updated_in_place_and_survives_a_failure(
    write, write_back, copied_back
):
    fast, reference = pair(Attention(write), write_back=write_back, strict=True)
    keys, before = fast._model.keys, None
    for count in (5, 1, 1, 1):
        tokens = torch.randint(9, (2, count))
        same(fast(tokens), reference(tokens))
        before = before or addresses(fast, [keys])
        assert addresses(fast, [keys]) == before
    assert max(copied_back, default=0) < keys.numel()
    assert not copies(fast, keys.shape, tokens)
    with pytest.raises(IndexError):
        fast(torch.tensor([[1], [9]]))
    same_state(fast, reference)
    same(fast(tokens), reference(tokens))
    assert fast.stats.compiles == 2
