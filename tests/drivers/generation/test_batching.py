"""Continuous batching gives each request the tokens that transformers gives it alone."""

import contextlib
import copy
import random

import jax
import pytest
import torch
import transformers as hf
from helpers import same
from language_models import VOCABULARY, causal, t5, xla_compiles
from other_targets import absent_tpu, running_as

import torch_bridge as tb
from torch_bridge import BridgeError, JittableModule

POSITIONS = 96
SMALL = {"page_size": 8, "num_blocks": 32, "max_batch_tokens": 32, "max_requests_per_batch": 4}


def settings(**changes):
    return hf.ContinuousBatchingConfig(**SMALL | changes)


def tokens(length):
    return torch.randint(3, VOCABULARY, (length,)).tolist()


def alone(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count}
    return model.generate(input_ids=ids, **options)[0, len(prompt) :].tolist()


def agree(fast, model, lengths=(1, 2, 40, 9, 33, 61), count=20, **changes):
    prompts = list(map(tokens, lengths))
    config = hf.GenerationConfig(max_new_tokens=count, eos_token_id=-1)
    got = fast.generate_batch(prompts, config, settings(**changes))
    assert [x.generated_tokens for x in got.values()] == [alone(model, p, count) for p in prompts]


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = causal(num_hidden_layers=1, max_position_embeddings=POSITIONS)
    return JittableModule(model, strict=True), model


@contextlib.contextmanager
def serving(fast, config=None, **changes):
    config = config or hf.GenerationConfig(max_new_tokens=8, eos_token_id=-1)
    own = settings(**changes)
    with fast.continuous_batching_context_manager(
        config, continuous_batching_config=own
    ) as manager:
        yield manager
        cache = manager.batch_processor.cache
    assert not any(allocator.block_table for allocator in cache.allocators), "pages are still held"


def finished(manager, count):
    results = {}
    while len(results) < count:
        result = manager.get_result(timeout=60)
        if result.is_finished():
            results[result.request_id] = result
    return results


def test_generate_batch_gives_each_request_its_own_tokens(llama):
    fast, model = llama
    before = dict(vars(model)), copy.deepcopy(vars(model.config))
    agree(fast, model)
    assert (vars(model), vars(model.config)) == before
    assert fast.stats.compiles == 3 and not fast.stats.eager_calls


def test_requests_join_and_leave_and_nothing_compiles(llama):
    draw, (fast, model) = random.Random(0), llama
    start = tokens(24)  # Whole pages, which the requests share.
    cases = [
        (start[: draw.choice([0, 24])] + tokens(draw.randint(1, 45)), draw.randint(1, 25))
        for _ in range(30)
    ]
    with serving(fast) as manager, xla_compiles() as compiled:
        results = {}
        for number, (prompt, count) in enumerate(cases):
            manager.add_request(prompt, str(number), count)
            results |= finished(manager, 2) if number % 3 == 2 else {}
        results |= finished(manager, len(cases) - len(results))
    assert not compiled
    for number, case in enumerate(cases):
        assert results[str(number)].generated_tokens == alone(model, *case)


def test_a_request_streams_with_its_log_probabilities(llama):
    prompt, (fast, model) = tokens(11), llama
    with serving(fast, return_logprobs=True) as manager:
        results = list(manager.request_id_iter(manager.add_request(prompt, streaming=True)))
    want = alone(model, prompt, 8)
    assert [x.generated_tokens for x in results] == [want[: n + 1] for n in range(8)]
    logits = model(torch.tensor([prompt + want[:-1]])).logits[0, -8:].detach()
    same(torch.tensor(results[-1].logprobs), logits.log_softmax(1)[range(8), want], atol=1e-4)


BAD = {
    "the prompt is empty": {"input_ids": []},
    f"the token {VOCABULARY},": {"input_ids": [3, VOCABULARY]},
    "the token -1,": {"input_ids": [-1]},
    "flat list": {"input_ids": [[3, 4]]},
    f"the model {POSITIONS} positions": {"input_ids": [3] * (POSITIONS + 1)},
    f"model's {POSITIONS} positions": {"input_ids": [3] * (POSITIONS - 2), "max_new_tokens": 9},
    "max_new_tokens has to be": {"max_new_tokens": 0},
    "temperature has to be": {"temperature": -1.0},
    "top_p has to be": {"top_p": "high"},
    "top_k has to be": {"top_k": 1.5},
    "no option 'temprature'": {"temprature": 1.0},
    "NaN or infinity": {"temperature": 1e-44},
}


def test_a_bad_request_ends_alone(llama):
    prompt, (fast, model) = tokens(30), llama
    with serving(fast) as manager:
        manager.add_request(torch.tensor(prompt), "good", 40)
        for name, options in BAD.items():
            manager.add_request(**{"input_ids": [5, 6], "request_id": name} | options)
        manager.add_request([3] * (POSITIONS - 2), "to the end", 3)
        results = finished(manager, len(BAD) + 2)
    assert [name for name in BAD if name not in results[name].error] == []
    assert results["good"].generated_tokens == alone(model, prompt, 40)
    assert results["to the end"].error is None


def test_a_cancelled_request_ends_alone(llama):
    prompt, (fast, model) = tokens(5), llama
    with serving(fast) as manager:
        with manager.pause():
            manager.add_request(tokens(9), "gone", 80, streaming=True)
            manager.add_request(prompt, "kept", 30)
        manager.get_result(timeout=60)
        manager.cancel_request("gone")
        results = finished(manager, 2)
    assert "cancelled" in results["gone"].error and 0 < len(results["gone"].generated_tokens) < 80
    assert results["kept"].generated_tokens == alone(model, prompt, 30)


def test_each_request_samples_by_its_own_options(llama):
    prompt, count, (fast, model) = tokens(3), 300, llama
    options = [{"temperature": 2.0, "top_k": 4}, {"top_p": 0.6}, {"min_p": 0.3}, {}]
    config = hf.GenerationConfig(max_new_tokens=1, eos_token_id=-1)
    with serving(fast, config, seed=0) as manager:
        with manager.pause():
            for number in range(count * len(options)):
                manager.add_request(prompt, str(number), **options[number % len(options)])
        results = finished(manager, count * len(options))
    shown = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    for first, own in enumerate(options):
        drawn = [results[str(first + n * len(options))].generated_tokens[0] for n in range(count)]
        own = {"top_k": 0 if own else 1, "do_sample": True} | own
        shares = model.generate(torch.tensor([prompt]), **own, **shown).scores[0][0].softmax(0)
        counts = torch.bincount(torch.tensor(drawn), minlength=VOCABULARY)
        assert ((counts - count * shares).abs() <= 4 * (count * shares * (1 - shares)).sqrt()).all()


def test_several_answers_to_one_prompt(llama):
    prompt, (fast, model) = tokens(13), llama
    config = hf.GenerationConfig(max_new_tokens=9, do_sample=True, top_k=1, num_return_sequences=3)
    got = fast.generate_batch([prompt], config, settings())
    assert [x.generated_tokens for x in got.values()] == [alone(model, prompt, 9)] * 3


def test_a_pause_may_free_the_cache_and_a_manager_may_be_kept(llama):
    prompt, (fast, model) = tokens(13), llama
    with serving(fast) as manager:
        manager.add_request(prompt, "a", 60, streaming=True)
        manager.get_result(timeout=60)
        with manager.pause(release_memory=True) as freed:
            assert freed > 0
        assert finished(manager, 1)["a"].generated_tokens == alone(model, prompt, 60)
    before, kept = fast.stats.traces, {"continuous_batching_config": settings()}
    with fast.continuous_batching_context_manager(persistent_manager=True, **kept) as first:
        pass
    assert fast.init_continuous_batching() is first and fast.stats.traces == before
    fast.destroy_cached_continuous_batching_manager()
    assert fast.init_continuous_batching(**kept) is not first


def test_what_cannot_be_batched_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    hooked, seen = causal(), []
    hooked.lm_head.register_forward_hook(lambda *args: seen.append(args[2]))
    for model, config, reason in [
        (t5(), None, "without an encoder"),
        (causal(rope_parameters=rope), None, "cannot be batched continuously"),
        (causal("bloom"), None, "asks its cache for one length"),
        (causal("llama", layer_types=["linear_attention"] * 2), None, "does not take its layers"),
        (causal("llama", sliding_window=4), None, "differ on the sliding window"),
        (hooked, None, "a hook changes state"),
        (causal(), hf.GenerationConfig(do_sample=True, typical_p=0.5), "no TypicalLogitsWarper"),
    ]:
        with pytest.raises(BridgeError, match=reason):
            JittableModule(model).generate_batch([[3]], config)
    with pytest.raises(BridgeError, match="does not fit"):
        huge = settings(page_size=2**24, num_blocks=2**12)
        JittableModule(causal()).generate_batch([[3]], None, huge)


@pytest.mark.slow
def test_a_full_cache_makes_requests_wait_or_start_again(llama):
    agree(*llama, lengths=(20, 22, 18, 25), count=40, num_blocks=12)


@pytest.mark.slow
def test_sliding_windows_take_their_own_room_in_the_same_arrays():
    model = causal("gemma2", sliding_window=6, attn_logit_softcapping=2.0)
    fast = JittableModule(model, strict=True)
    agree(fast, model, lengths=(1, 70, 150), count=60, max_requests_per_batch=1)
    with serving(fast, max_requests_per_batch=1) as manager:
        manager.add_request(tokens(150), "long", 500, streaming=True)
        manager.get_result(timeout=60)
        with manager.pause():
            pages = manager.batch_processor.cache
            held = sorted(len(allocator.block_table["long"]) for allocator in pages.allocators)
        manager.cancel_request("long")
    assert held[0] == 5 and held[1] > 18 and len(pages.stored) == 1


@pytest.mark.slow
def test_an_adapter_that_is_compiled_in_place():
    import peft

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(causal(num_hidden_layers=1), adapter).eval()
    fast = tb.jit(copy.deepcopy(model))
    agree(fast, model, max_requests_per_batch=1)
    assert tb.wrapper_of(fast).stats.compiles == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "sharding"), [((2, 2), "auto"), pytest.param((2,), "fsdp", marks=pytest.mark.sweep)]
)
def test_a_mesh_splits_the_cache_by_heads(shape, sharding):
    model, mesh = causal(num_hidden_layers=1), jax.make_mesh(shape, ("data", "model")[: len(shape)])
    fast = JittableModule(model, mesh=mesh, sharding=sharding, strict=True)
    agree(fast, model)
    with serving(fast) as manager:
        keys = manager.batch_processor.cache.stored[0][0]
        assert keys.addressable_shards[0].data.nbytes * 2 == keys.nbytes


def test_the_steps_for_a_tpu_have_the_kernel_and_keep_the_cache_in_place():
    with torch.device("meta"):
        model = causal(num_hidden_layers=1, head_dim=16).bfloat16()
    own = settings(page_size=16, max_requests_per_batch=1)
    manager = JittableModule(model, mesh=absent_tpu(2)).init_continuous_batching(None, own)
    texts = [lowered.as_text() for lowered in manager.lower()]
    assert len(texts) == 2 and all("tpu_custom_call" in text for text in texts)
    assert all(text.count("tf.aliasing_output") + text.count("buffer_donor") == 2 for text in texts)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["cuda", "tpu"])
def test_the_kernels_in_their_interpreter(target):
    model = causal("mistral", head_dim=16, sliding_window=20)
    with running_as(target):
        fast = JittableModule(model)
    agree(fast, model, page_size=16)


_ARCHITECTURES = {
    "deepseek_v3": {
        "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
        "v_head_dim": 6, "num_key_value_heads": 4,
    },
    "gemma3_text": {"sliding_window": 4, "num_hidden_layers": 7}, "gpt2": {}, "gpt_neox": {},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": 4}, "mixtral": {"num_local_experts": 4}, "olmo2": {}, "phi": {},
    "granite": {}, "phi3": {}, "qwen3": {},
}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize("kind", _ARCHITECTURES)
def test_architectures(kind):
    model = causal(kind, **_ARCHITECTURES[kind])
    agree(JittableModule(model, strict=True), model)


@pytest.mark.slow
def test_no_step_on_a_cpu_copies_the_cache(llama):
    manager = llama[0].init_continuous_batching(None, settings(num_blocks=2**14))
    for lowered in manager.lower():
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 8
