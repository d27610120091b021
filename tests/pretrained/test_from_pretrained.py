"""from_pretrained gives what transformers gives, and leaves the weights on their devices."""

import json

import optax
import peft
import pytest
import torch
import transformers
from architectures import ARCHITECTURES
from checkpoints import (
    IDS,
    Causal,
    both,
    is_hollow,
    mixtral,
    same_folder,
    same_model,
    saved,
    sharded,
    t5,
    tiny,
)
from helpers import same
from safetensors.torch import load_file, save_file

import torch_bridge as tb
from torch_bridge import BridgeError

Classifier = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    model = tiny()
    model.generation_config.eos_token_id = [2, 9]
    return saved(model, tmp_path_factory.mktemp("llama"), max_shard_size="4KB")


def loss_fn(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def lora(**options):
    config = {"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**config))


def test_weights_go_to_their_shards(folder, no_grad):
    fast, reference = both(Causal, folder)
    assert fast.params["lm_head.weight"].addressable_data(0).shape == (12, 16)
    same(fast(IDS.to(fast.device)).logits, reference(IDS).logits)
    assert fast.name_or_path == reference.name_or_path and is_hollow(fast)


def test_on_one_cpu_the_model_is_an_ordinary_one(folder):
    fast = tb.from_pretrained(transformers.LlamaForCausalLM, folder, checks=False)
    same_model(fast, Causal.from_pretrained(folder))
    assert all(type(p) is torch.nn.Parameter and p.is_cpu for p in fast._model.parameters())


@pytest.mark.parametrize(
    "build",
    [mixtral, t5, lambda: t5(own_head=True), lambda: tiny("gpt_neox")],
    ids=["experts", "tied", "a head of its own", "renamed"],
)
def test_conversions_and_ties(build, tmp_path):
    model = build()
    assert is_hollow(both(type(model), saved(model, tmp_path))[0])


@pytest.mark.parametrize("dtype", ["auto", "float16", torch.float32])
def test_dtypes(dtype, tmp_path):
    """T5 keeps some layers in float32 if the others are float16."""
    fast, reference = both(type(t5()), saved(t5().bfloat16(), tmp_path), dtype=dtype)
    assert fast.dtype == reference.dtype


def test_a_new_head_and_one_of_another_size(folder, tmp_path):
    _, reference = both(Classifier, folder, num_labels=3, attn_implementation="eager")
    saved(reference, tmp_path)
    with pytest.raises(BridgeError, match="ignore_mismatched_sizes"):
        tb.from_pretrained(Classifier, tmp_path, num_labels=5)
    both(Classifier, tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    _, report = tb.from_pretrained(Classifier, folder, output_loading_info=True)
    assert report == Classifier.from_pretrained(folder, output_loading_info=True)[1]


def test_keywords_of_transformers(tmp_path, monkeypatch):
    saved(tiny(), tmp_path / "inner", variant="ema", max_shard_size="4KB")
    where = {"subfolder": "inner", "variant": "ema"}
    both(transformers.LlamaForCausalLM, tmp_path, **where, pad_token_id=3, use_cache=False)
    both(Causal, tmp_path, **where, pad_token_id=3, trust_remote_code=True)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner", rms_norm_eps=0.1)
    sampling = transformers.GenerationConfig(do_sample=True, top_k=3)
    both(Causal, tmp_path, **where, config=config, generation_config=sampling)
    monkeypatch.setenv("HOME", str(tmp_path))
    fast = tb.from_pretrained(Causal, "~", **where, cache_dir="~/a", program_cache_dir="~/b")
    assert fast._core.options.cache_dir == "~/b"


def test_ordinary_use_gathers_nothing(folder):
    fast, reference = both(Causal, folder)
    with pytest.warns(FutureWarning):
        fast.gradient_checkpointing_enable()
    fast.train().requires_grad_(False).zero_grad()
    assert fast.is_activation_checkpointing and fast.training and "q_proj" in repr(fast)
    assert (fast.device, fast.dtype) == (reference.device, reference.dtype)
    assert fast.num_parameters() == reference.num_parameters() and is_hollow(fast)
    assert fast.num_parameters(only_trainable=True) == 0


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.lm_head.weight,
        lambda model: model.get_output_embeddings().weight,
        lambda model: list(model.parameters())[-1],
    ],
)
def test_what_reaches_a_weight_gets_its_values(folder, read):
    fast, reference = both(Causal, folder)
    same(read(fast), read(reference))


def _edit(model):
    model.model.layers[0].requires_grad_(False)
    head = model.lm_head.weight
    before = head.detach().clone()
    head.data[2:4].mul_(3)
    model.model.norm.weight.data = before[2].clone() + head.data[3]


@pytest.mark.parametrize(
    "prepare",
    [
        _edit,
        lambda model: model.resize_token_embeddings(52) and None,
        lambda model: model.to(torch.bfloat16),
        lora(use_dora=True, modules_to_save=["lm_head"]),
        lora(init_lora_weights="pissa"),
        lambda model: lora(init_lora_weights=False)(model).merge_and_unload(),
    ],
    ids=["edits", "new tokens", "a cast", "DoRA", "PiSSA", "a merge"],
)
def test_prepare_sees_the_real_values(folder, prepare):
    assert (
        both(Causal, folder, prepare)[0]._model.get_decoder().layers[0].mlp.up_proj.weight.is_meta
    )


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [None, lora(modules_to_save=["lm_head"])], ids=["all", "LoRA"])
def test_fine_tuning_gathers_nothing(folder, tmp_path, prepare):
    fast, reference = both(Causal, folder, prepare)
    fast.train().activation_checkpointing_enable()
    step = fast.train_step(loss_fn, optax.sgd(0.5))
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := loss_fn(reference, IDS)).backward()
        optimizer.step()
        same(step(IDS), loss)
    step.save(tmp_path / "run")
    step(IDS)
    step.restore(tmp_path / "run")
    fast.eval()
    same(fast.generate(IDS, max_new_tokens=4), reference.generate(IDS, max_new_tokens=4))
    fast.save_pretrained(tmp_path / "out")
    assert is_hollow(fast)
    if prepare is None:
        _, again = both(Causal, tmp_path / "out")
    else:
        _, again = both(
            Causal, folder, lambda m: peft.PeftModel.from_pretrained(m, tmp_path / "out")
        )
    same(again(IDS).logits, reference(IDS).logits)


@pytest.mark.sweep
def test_generation_without_a_prompt_and_with_an_encoder(folder, tmp_path):
    fast, reference = both(Causal, folder)
    same(fast.generate(max_new_tokens=3), reference.generate(max_new_tokens=3))
    fast, reference = both(type(t5()), saved(t5(own_head=True), tmp_path))
    same(fast.generate(IDS, max_new_tokens=3), reference.generate(IDS, max_new_tokens=3))
    assert is_hollow(fast)


@pytest.mark.sweep
def test_generation_that_reads_weights_outside_the_forward(folder, tmp_path):
    model, _, inputs = ARCHITECTURES["transformers.LlavaForConditionalGeneration"]()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for (fast, reference), given in [
        (both(type(model), saved(model, tmp_path)), inputs),
        (both(Causal, folder, lambda m: peft.get_peft_model(m, prompt)), {"input_ids": IDS}),
    ]:
        given = given | {"max_new_tokens": 3}
        same(fast.generate(**given), reference.generate(**given))
        assert is_hollow(fast)


@pytest.mark.slow
def test_a_backward_pass_drops_no_gradient(folder):
    fast, reference = both(Causal, folder)
    with pytest.raises(BridgeError, match="no place for their gradients"):
        loss_fn(fast, IDS).backward()
    fast.write_back()
    for model in (fast, reference):
        loss_fn(model, IDS).backward()
    same(fast.lm_head.weight.grad, reference.lm_head.weight.grad)


def _adding(model):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize(
    ("prepare", "options"),
    [(lora(modules_to_save=["lm_head"]), {"save_embedding_layers": True}), (_adding, {})],
)
def test_an_adapter_is_saved_without_its_base(folder, tmp_path, prepare, options):
    fast, reference = both(Causal, folder, prepare)
    same_folder(saved(fast, tmp_path / "a", **options), saved(reference, tmp_path / "b", **options))
    assert is_hollow(fast)
    with pytest.raises(BridgeError, match=r"PeftModel\.from_pretrained"):
        tb.from_pretrained(Causal, tmp_path / "a")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device_map": "auto"}, "device_map=.*mesh="),
        ({"quantization_config": {}}, "unquantized"),
        ({"use_safetensors": False}, "only safetensors"),
        ({"sharding": "fsdp"}, "pass mesh="),
        ({"shardng": "fsdp"}, "shardng"),
        ({"dtype": "half a float"}, "dtype"),
        ({"variant": "fp16"}, r"model\.fp16\.safetensors"),
        ({"prepare": 3}, "not a function"),
        ({"prepare": lambda model: 3}, "returned a int"),
    ],
)
def test_bad_keywords(folder, keywords, message):
    with pytest.raises(BridgeError, match=message):
        tb.from_pretrained(Causal, folder, **keywords)


def test_bad_classes_and_paths(folder):
    for kind, path, message in [
        (torch.nn.Linear, folder, "model class of transformers"),
        (transformers.AutoModelForImageClassification, folder, "no class for"),
        (Causal, folder / "absent", "not a folder"),
        (Causal, None, "not the path"),
    ]:
        with pytest.raises(BridgeError, match=message):
            tb.from_pretrained(kind, path)


def test_bad_folders(tmp_path, monkeypatch):
    def refused(message, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        with pytest.raises(BridgeError, match=message):
            tb.from_pretrained(Causal, tmp_path, **sharded())

    file = saved(tiny(), tmp_path) / "model.safetensors"
    config, state = json.loads((tmp_path / "config.json").read_text()), load_file(file)
    refused("quantized", quantization_config={"quant_method": "fp8"})
    refused("code of its own", model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    codes = {"lm_head.weight": state["lm_head.weight"].to(torch.float8_e4m3fn)}
    save_file(state | codes | {"lm_head.weight_scale": torch.ones(1)}, tmp_path / "codes")
    (tmp_path / "codes").replace(file)
    refused("quantized")
    file.write_bytes(file.read_bytes()[:-9])
    refused("cannot read")
    file.unlink()
    torch.save(codes, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", None)
    refused("pickles")
    for shard, message in [("pytorch_model.bin", "pickles"), ("gone.safetensors", "lacks its")]:
        index = {"weight_map": {"lm_head.weight": shard}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        refused(message)
