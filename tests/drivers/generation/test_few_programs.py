"""`generate` serves any options, prompts and batches with few programs."""

import copy
import random
import re

import pytest
import torch
import transformers as hf
from helpers import same
from language_models import causal, prompts, t5, xla_compiles

from torch_bridge import BridgeError, JittableModule
from torch_bridge.drivers.generation import cache as fixed_cache


def agree(fast, model, **kwargs):
    got = fast.generate(**copy.deepcopy(kwargs))
    same(got, model.generate(**kwargs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_options_and_nearby_batch_sizes_share_two_programs():
    model = causal(num_hidden_layers=1)
    fast, shown = JittableModule(model), {"return_dict_in_generate": True, "output_scores": True}
    backwards = [hf.TopKLogitsWarper(9), hf.RepetitionPenaltyLogitsProcessor(3.0)]
    for batch, options in [
        (4, {}),
        (3, {"repetition_penalty": 1.4, "suppress_tokens": [7], **shown}),
        (3, {"do_sample": True, "top_k": 1, "temperature": 0.5, "eos_token_id": [5, 6, 7, 8]}),
        (4, {"logits_processor": backwards, **shown}),
        (3, {"stopping_criteria": [lambda ids, _: ids[:, -1] < 9], "eos_token_id": 2}),
    ]:
        agree(fast, model, **prompts(*range(5, 5 + batch)), max_new_tokens=9, **options)
    assert fast.stats.compiles == 2


@pytest.mark.slow
def test_a_long_prompt_is_read_in_chunks():
    model = causal(num_hidden_layers=1, max_position_embeddings=2048)
    fast = JittableModule(model, strict=True)
    for lengths in ((1030, 40), (1050, 1049), (1560, 700)):
        agree(fast, model, **prompts(*lengths), max_new_tokens=5, return_dict_in_generate=True)
    assert fast.stats.compiles == 3


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["hook", "rope"])
def test_a_model_that_would_notice_gets_its_whole_prompt(reason):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    changes = {"rope_parameters": rope, "max_position_embeddings": 64} if reason == "rope" else {}
    model = causal(num_hidden_layers=1, **changes)
    if reason == "hook":
        model.model.norm.register_forward_hook(lambda _, __, x: x - x.mean((0, 1)) * 9)
    agree(JittableModule(copy.deepcopy(model)), model, **prompts(600, 600, 600), max_new_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lengths", "options"),
    [
        ("gemma2", (3, 9), {"max_new_tokens": 300, "return_dict_in_generate": True}),
        ("mistral", (700, 2, 30), {"max_new_tokens": 140}),
        ("mistral", (9,), {"max_new_tokens": 140, "num_beams": 2}),
        ("mistral", (9,), {"max_new_tokens": 160, "prompt_lookup_num_tokens": 3}),
    ],
)
def test_a_sliding_window_takes_its_own_room(kind, lengths, options, monkeypatch):
    caches, init = [], fixed_cache.FixedCache.__init__
    monkeypatch.setattr(
        fixed_cache.FixedCache, "__init__", lambda *args: caches.append(args[0]) or init(*args)
    )
    model = causal(kind, sliding_window=6)
    agree(JittableModule(model, strict=True), model, **prompts(*lengths), **options)
    assert caches[-1].stored[0][0].shape[2] == 6 + 128 < caches[-1].capacity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "longest", "batches"),
    [
        (lambda: causal("gpt2"), 100, 1),
        pytest.param(lambda: causal("gpt2"), 1024, 3, marks=pytest.mark.sweep),
        pytest.param(lambda: causal("gemma2", sliding_window=6), 1024, 1, marks=pytest.mark.sweep),
        pytest.param(t5, 300, 1, marks=pytest.mark.sweep),
    ],
)
def test_nothing_compiles_after_precompile_generate(build, longest, batches, tmp_path):
    model, draw = build(), random.Random(0)
    fast, state = JittableModule(model, cache_dir=tmp_path), torch.get_rng_state()
    fast.precompile_generate(max_length=longest, batch_size=batches)
    assert torch.equal(state, torch.get_rng_state())
    edges = [n for n in (1, 2, 32, 33, 64, 128, 256, 384, 512, 513, longest - 1) if n < longest]
    with xla_compiles() as compiled:
        for length in edges + [int((longest - 1) ** draw.random()) for _ in range(25)]:
            batch = prompts(length, *[draw.randint(1, length)] * draw.randrange(batches))
            options = draw.choice(
                [{}, {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.2}]
            )
            fast.generate(**batch, max_new_tokens=draw.randint(1, longest - length), **options)
    assert not compiled
    again = JittableModule(model, cache_dir=tmp_path)
    again.precompile_generate(max_length=3)
    assert again.stats.disk_hits and not again.stats.compiles


def test_precompile_generate_refuses_what_it_cannot_cover():
    for model, limits, reason in [
        (causal(), {"max_length": 1025}, "1024 positions"),
        (causal(), {"max_length": 64, "batch_size": 0}, "batch_size has to be"),
        (torch.nn.Linear(1, 1), {"max_length": 64}, "models that read text"),
    ]:
        with pytest.raises(BridgeError, match=reason):
            JittableModule(model).precompile_generate(**limits)


@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_loop_on_a_cpu_copies_no_cache(batch):
    fast = JittableModule(causal(num_hidden_layers=1, head_dim=48))
    loop = fast.lower_generate(torch.ones(batch, 3, dtype=torch.long), max_new_tokens=9)[-1]
    text = loop.compile().as_text()
    assert ",256,48]" in text and not re.search(r"256,48\]\S* copy\(", text)
