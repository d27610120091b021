"""`fast.generate` against transformers' own."""

import copy

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import Lambda, as_torch, same
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import VOCABULARY, causal, prompts, t5, whisper
from torch import nn
from transformers.generation import logits_process

from torch_bridge import BridgeError, JittableModule
from torch_bridge.drivers.generation import scores
from torch_bridge.errors import BridgeWarning


def agree(fast, model, *args, **kwargs):
    got = fast.generate(*args, **copy.deepcopy(kwargs))
    same(got, model.generate(*args, **kwargs), atol=1e-4, rtol=1e-4)
    return got


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = causal()
    return JittableModule(model, strict=True), model


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    model = causal("gpt2", n_positions=48)
    return JittableModule(model, strict=True), model


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.clone())

    def end(self):
        self.events.append("end")


@pytest.mark.slow
def test_a_left_padded_batch_with_grouped_attention(llama):
    agree(*llama, **prompts(3, 9), max_new_tokens=70)


@pytest.mark.slow
def test_the_model_is_left_as_it_was(llama):
    fast, model = llama
    kind, members = type(model), dict(vars(model))
    fast.generate(**prompts(3, 9), max_new_tokens=3)
    assert type(model) is kind and vars(model) == members


def test_end_tokens_stop_each_sequence_and_the_loop(llama):
    batch = prompts(4, 6)
    free = llama[1].generate(**batch, max_new_tokens=20)
    ends = [int(free[0, 8]), int(free[1, 12])]
    assert agree(*llama, **batch, max_new_tokens=20, eos_token_id=ends).shape[1] <= 13


def test_processors_on_the_device(llama):
    options = {"repetition_penalty": 1.7, "min_new_tokens": 5, "suppress_tokens": [4, 9]}
    agree(
        *llama, **prompts(5, 7), max_new_tokens=12, eos_token_id=3, forced_eos_token_id=3, **options
    )


def test_the_dict_has_scores_logits_and_the_cache(llama):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    agree(*llama, **prompts(7, 7), max_new_tokens=4, **options)


def test_a_streamer_gets_what_it_gets_from_transformers(llama):
    batch, ours, theirs = prompts(5, 7), Recorder(), Recorder()
    for model, streamer in zip(llama, (ours, theirs)):
        model.generate(**batch, max_new_tokens=6, streamer=streamer)
    same(ours.events, theirs.events)


def test_a_custom_stopping_criterion(llama):
    def stop(tokens, scores):
        return torch.tensor([tokens.shape[1] > 9, tokens.shape[1] > 12])

    assert (
        agree(*llama, **prompts(5, 7), max_new_tokens=20, stopping_criteria=[stop]).shape[1] == 13
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True},
        {"no_repeat_ngram_size": 1, "num_return_sequences": 1},
        {"logits_processor": [lambda tokens, scores: scores.roll(int(tokens[0, -1]), 1)]},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.slow
def test_other_options_reuse_programs_between_steps(gpt2, options):
    before = gpt2[0].stats.compiles
    agree(*gpt2, **prompts(4, 6), max_new_tokens=10, **options)
    assert gpt2[0].stats.compiles - before <= 2


def test_an_unknown_option_is_refused(gpt2):
    with pytest.raises(ValueError, match="temprature"):
        gpt2[0].generate(**prompts(4), temprature=2.0)


@pytest.mark.slow
def test_a_returned_cache_continues_a_conversation(gpt2):
    start, more = prompts(4, 4)["input_ids"], prompts(3, 3)["input_ids"]
    results = []
    for model in gpt2:
        cache = transformers.DynamicCache(config=model.config)
        first = model.generate(start, cache=cache, max_new_tokens=4)
        second = model.generate(torch.cat([first, more], 1), cache=cache, max_new_tokens=4)
        results.append((second, cache))
    same(*results, atol=1e-4)


@pytest.mark.slow
def test_running_past_the_positions_raises_and_up_to_them_works(gpt2, llama):
    batch = prompts(4, 6)
    agree(*gpt2, **batch, max_new_tokens=43)
    for options in ({}, {"no_repeat_ngram_size": 9}):
        with pytest.raises(BridgeError, match="48 positions"):
            gpt2[0].generate(**batch, max_new_tokens=44, **options)
    with pytest.raises(BridgeError, match="1024 positions"):
        llama[0].generate(**prompts(1025), max_new_tokens=1)


def test_running_past_a_static_cache_raises(gpt2):
    cache = transformers.StaticCache(gpt2[1].config, 8)
    with pytest.raises(BridgeError, match="cache's 8 positions"):
        gpt2[0].generate(**prompts(4, 6), cache=cache, max_new_tokens=4)
    assert cache.get_seq_length() == 0


def test_a_token_out_of_range_raises(gpt2):
    with pytest.raises(IndexError, match="out of range"):
        gpt2[0].generate(torch.full((2, 5), VOCABULARY), max_new_tokens=2)


def test_jax_arrays_in_give_jax_arrays_out(gpt2):
    tokens = prompts(5, 5)["input_ids"]
    got = gpt2[0].generate(jax.numpy.array(tokens.numpy()), max_new_tokens=4)
    same(as_torch(got), gpt2[1].generate(tokens, max_new_tokens=4))


@pytest.mark.slow
def test_twenty_lengths_need_few_compiles_and_follow_new_weights():
    model = causal("gpt2")
    fast = JittableModule(model)
    for length in range(3, 128, 6):
        agree(fast, model, **prompts(length), max_new_tokens=4)
        model.transformer.h[0].mlp.c_fc.weight.data.normal_()
    assert fast.stats.compiles <= 6


@pytest.mark.slow
def test_sliding_windows():
    model = causal("gemma2", sliding_window=4)
    fast = JittableModule(model, strict=True)
    agree(fast, model, **prompts(3, 9), max_new_tokens=16)
    agree(fast, model, **prompts(9, 9), max_new_tokens=3, return_dict_in_generate=True)
    assert fast.stats.compiles == 2


@pytest.mark.slow
def test_a_window_that_only_the_cache_applies():
    model = causal("llama", sliding_window=8)
    agree(JittableModule(model, strict=True), model, **prompts(3), max_new_tokens=5)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with pytest.warns(BridgeWarning, match="cache of fixed size"):
        agree(JittableModule(model), model, **prompts(9), **options)


@pytest.mark.slow
def test_t5():
    model = t5()
    fast = JittableModule(model, strict=True)
    for lengths in ((3, 9), (20, 11)):
        agree(fast, model, **prompts(*lengths, side="right"), max_new_tokens=12)
    assert fast.stats.compiles == 3


@pytest.mark.slow
def test_whisper():
    model = whisper()
    fast = JittableModule(model, strict=True)
    agree(fast, model, torch.randn(2, 8, 20), max_new_tokens=12)
    assert fast.stats.compiles == 3


@pytest.mark.slow
def test_sampling_follows_the_distribution_and_the_seed():
    model, count = causal("gpt2"), 3000
    fast, tokens = JittableModule(model), prompts(1)["input_ids"]
    options = {"do_sample": True, "temperature": 1.5, "top_k": 6, "top_p": 0.8}

    def draw(seed):
        torch.manual_seed(seed)
        return fast.generate(tokens, max_new_tokens=2, num_return_sequences=count, **options)

    def shares(prefixes):
        shown = {"return_dict_in_generate": True, "output_scores": True}
        return model.generate(prefixes, max_new_tokens=1, **options, **shown).scores[0].softmax(1)

    pairs = torch.cat([tokens.expand(VOCABULARY, 1), torch.arange(VOCABULARY)[:, None]], 1)
    model.generation_config.pad_token_id = None
    expected = count * (shares(tokens).T * shares(pairs)).flatten()
    drawn = draw(1)
    counts = torch.bincount(drawn[:, 1] * VOCABULARY + drawn[:, 2], minlength=VOCABULARY**2)
    possible = expected > 0
    assert counts[~possible].sum() == 0
    freedom = int(possible.sum()) - 1
    chi_square = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert freedom > 5 and chi_square < freedom + 4 * (2 * freedom) ** 0.5
    assert torch.equal(draw(1), drawn) and not torch.equal(draw(2), drawn)


_process = jax.jit(lambda chain, logits: scores.choose(chain, logits, jax.random.key(0))[1])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([-np.inf, -3.0, -0.0, 0.0, 0.25, 1.0, 2.5]), min_size=7, max_size=7),
    st.one_of(
        st.integers(1, 10).map(logits_process.TopKLogitsWarper),
        st.sampled_from([0.0, 0.13, 0.57, 0.93]).map(logits_process.TopPLogitsWarper),
        st.sampled_from([0.05, 0.7]).map(logits_process.MinPLogitsWarper),
    ),
)
def test_filters_match_transformers_with_ties(values, processor):
    logits = torch.tensor([[*values, -1.0]])
    chain = scores.chain_of([scores.link_of(processor)], np.zeros(1, bool), 8)
    same(as_torch(_process(chain, logits.numpy())), processor(None, logits))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(9, 9), 1.0

    def forward(self, token):
        return self.table(token) * self.scale

    def generate(self, token, steps, call="__call__"):
        self.scale, tokens = -1.0, [token]
        for _ in range(steps):
            tokens.append(getattr(self, call)(tokens[-1]).argmax(-1))
        return torch.stack(tokens)


@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_a_hand_written_generate_runs_over_the_compiled_forward(call):
    model = Counting()
    fast = JittableModule(model)
    agree(fast, model, torch.tensor([1, 2]), 5, call=call)
    assert fast.stats.compiles == 1


def test_a_generate_that_never_calls_the_model_says_so():
    with pytest.warns(BridgeWarning, match="did not call the model"):
        JittableModule(Counting()).generate(torch.tensor([1]), 1, call="table")
    with pytest.raises(BridgeError, match="no generate method"):
        JittableModule(nn.Linear(1, 1)).generate()


@pytest.mark.parametrize(
    "sharding",
    [
        "data",
        pytest.param("fsdp", marks=pytest.mark.sweep),
        pytest.param({"*.[qkv]_proj.weight": jax.P("model")}, marks=pytest.mark.sweep),
    ],
)
def test_a_mesh(sharding):
    model, mesh = causal(num_hidden_layers=1), jax.make_mesh((2,), ("model",))
    fast = JittableModule(model, mesh=mesh, sharding=sharding)
    with jax.set_mesh(mesh):
        agree(fast, model, **prompts(3, 9), max_new_tokens=40)
    assert fast.stats.compiles == 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"output_attentions": True, "output_hidden_states": True, "return_dict_in_generate": True},
        {"max_new_tokens": 900},
    ],
    ids=lambda options: next(iter(options)),
)
def test_rarer_options(options):
    model = causal("gemma2", sliding_window=6)
    model.set_attn_implementation("eager")
    agree(JittableModule(model), model, **prompts(9) | {"max_new_tokens": 8} | options)


@pytest.mark.sweep
def test_embeddings_an_assistant_and_an_adapter():
    import peft

    model, batch = causal(), prompts(3, 9)
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach()
    fast, mask = JittableModule(model), batch["attention_mask"]
    agree(fast, model, inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=8)
    agree(fast, model, **prompts(5), assistant_model=causal(), max_new_tokens=8)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, adapter).eval()
    fast = JittableModule(model)
    agree(fast, model, **batch, max_new_tokens=8)
    assert fast.stats.compiles == 2


@pytest.mark.sweep
def test_beam_search_with_an_encoder():
    model = t5()
    agree(
        JittableModule(model), model, **prompts(3, 9, side="right"), num_beams=3, max_new_tokens=9
    )


_SETTINGS = {
    "bloom": {}, "gemma3_text": {"sliding_window": 4}, "gpt_neox": {}, "gptj": {"rotary_dim": 2},
    "mistral": {"sliding_window": 4}, "mixtral": {"num_local_experts": 4}, "olmo2": {}, "phi": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16}, "phi3": {}, "qwen3": {}, "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize("kind", _SETTINGS)
def test_architectures(kind):
    model = causal(kind, **_SETTINGS[kind])
    fast = JittableModule(model)
    agree(fast, model, **prompts(3, 9), max_new_tokens=12)
    assert fast.stats.compiles <= 3


@pytest.mark.sweep
def test_a_model_that_cannot_have_a_fixed_cache_warns():
    model = causal("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=4)
    with pytest.warns(BridgeWarning, match="each length"):
        agree(JittableModule(model), model, **prompts(3, 9), max_new_tokens=3)


@pytest.mark.slow
def test_a_hook_that_keeps_state_runs_once_for_each_token():
    model, seen = causal(), []
    model.lm_head.register_forward_hook(lambda module, args, logits: seen.append(logits))
    prompt = prompts(5)
    tokens = JittableModule(model).generate(**prompt, max_new_tokens=3)
    ours = seen.copy()
    seen.clear()
    same((tokens, ours), (model.generate(**prompt, max_new_tokens=3), seen), atol=1e-4)


@pytest.mark.parametrize(("build", "count"), [(causal, 2), (t5, 3)])
@pytest.mark.slow
def test_lower_generate_gives_the_programs_that_generate_then_runs(build, count):
    model, ids = build(), torch.randint(3, 20, (2, 5))
    fast = JittableModule(model)
    programs = fast.lower_generate(ids, max_new_tokens=4)
    assert len(programs) == count and "stablehlo.while" in programs[-1].as_text()
    assert (fast.stats.traces, fast.stats.compiles) == (count, 0)
    same(fast.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))
    assert (fast.stats.traces, fast.stats.compiles) == (count, count)


def test_lower_generate_refuses_what_decodes_in_python():
    with pytest.raises(BridgeError, match="only greedy search and sampling"):
        JittableModule(causal()).lower_generate(torch.tensor([[3]]), num_beams=2, max_new_tokens=2)
    own = Lambda(lambda m, x: x, generate=lambda x: x)
    with pytest.raises(BridgeError, match="for transformers' models"):
        JittableModule(own).lower_generate(torch.ones(1))
