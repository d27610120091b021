"""Models that torchao has quantised."""

import jax
import optax
import peft
import pytest
import torch
import transformers as hf
from helpers import TOLERANCES, agree, as_torch, grads, same
from language_models import causal, prompts
from quantised import FORMS, quantised
from torch import nn

import torch_bridge as tb
from torch_bridge import JittableModule

pytest.importorskip("torchao", reason="the dev extra has it")
slow, sweep = pytest.mark.slow, pytest.mark.sweep
USUAL = ("int8", "int4")


def network(form, dtype=torch.float32):
    layers = nn.Linear(64, 160), nn.ReLU(), nn.Linear(160, 32)
    return quantised(nn.Sequential(*layers).to(dtype), form)


def llama(form):
    model = causal(hidden_size=32, intermediate_size=64, head_dim=8, vocab_size=64)
    return quantised(model, form)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=sweep)], ids=str
)
@pytest.mark.parametrize("form", [pytest.param(x, marks=[] if x in USUAL else slow) for x in FORMS])
def test_each_form_compiles_and_stays_narrow(form, dtype, no_grad):
    model, x = network(form, dtype), torch.randn(3, 5, 64).to(dtype)
    fast = JittableModule(model, strict=True)
    agree(fast, model, x)
    read = jax.tree.leaves(fast.lower(x).in_avals)
    narrow = sum(a.size * a.dtype.itemsize for a in read) - x.nbytes
    assert narrow < 1.3 * (64 + 32) * 160


@sweep
@pytest.mark.parametrize("form", FORMS)
def test_padded_sizes_new_weights_and_an_export(form, no_grad, tmp_path):
    model = network(form)
    fast = JittableModule(model, strict=True, buckets={"input": {1: "length"}})
    for length in (5, 7):
        agree(fast, model, x := torch.randn(3, length, 64))
        model.load_state_dict(network(form).state_dict())
    assert fast.stats.compiles == 1
    fast.export(tmp_path, (x,))
    same(as_torch(tb.load(tmp_path)(x.numpy())), model(x))


def test_a_model_that_is_quantised_after_it_is_wrapped(no_grad):
    model, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(2, 32)
    fast = JittableModule(model, strict=True)
    before = fast(x)
    assert not torch.equal(before, agree(quantised(fast, "int8"), model, x))
    with torch.autocast("cpu"):
        rtol, atol = TOLERANCES[torch.bfloat16]
        same(fast(x), model(x), rtol=rtol, atol=atol)
    agree(fast.bfloat16(), model, x.bfloat16())


@pytest.mark.parametrize(
    ("form", "sharding"),
    [pytest.param("int8", "auto", marks=slow), pytest.param("nf4", "fsdp", marks=sweep)],
)
def test_generate_on_a_mesh(form, sharding):
    model, inputs = llama(form), prompts(5, 3)
    fast = JittableModule(
        model, strict=True, mesh=jax.make_mesh((2,), ("model",)), sharding=sharding
    )
    same(fast.generate(**inputs, max_new_tokens=6), model.generate(**inputs, max_new_tokens=6))
    assert fast.stats.compiles == 2
    if sharding == "auto":
        steps = fast.params["model.layers.0.mlp.down_proj.weight.qdata"]
        assert steps.addressable_shards[0].data.shape == (32, 32)


@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
@pytest.mark.parametrize(
    "form", [pytest.param("int8", marks=slow), pytest.param("nf4", marks=sweep)]
)
def test_lora_over_a_quantised_base(form, tmp_path):
    def adapted():  # A copy of an NF4 weight is quantised again.
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(form), settings)

    model, reference, ids = adapted(), adapted(), prompts(6, 6)["input_ids"]
    fast = JittableModule(model, strict=True)
    for module in (fast, reference):
        module(ids, labels=ids).loss.backward()
    same(grads(model), grads(reference), atol=1e-4)
    fast.train_step(lambda m, ids: m(ids, labels=ids).loss, optax.sgd(0.1), remat=True)(ids)
    torch.optim.SGD([p for p in reference.parameters() if p.requires_grad], 0.1).step()
    fast.save_pretrained(tmp_path)
    saved = peft.load_peft_weights(str(tmp_path))
    same(
        dict(sorted(saved.items())), dict(sorted(peft.get_peft_model_state_dict(reference).items()))
    )


@pytest.mark.hub
def test_smollm2_in_int8():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    floats = sum(parameter.nbytes for parameter in model.parameters())
    text = "The history of the steam engine begins long before James Watt, because"
    inputs = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
    model = quantised(model, "int8")
    before = {id(array): array for array in jax.live_arrays()}
    fast = JittableModule(model, strict=True)
    same(fast.generate(**inputs, **lengths), model.generate(**inputs, **lengths))
    assert fast.stats.compiles == 2
    made = (array for array in jax.live_arrays() if id(array) not in before)
    held = sum({array.unsafe_buffer_pointer(): array.nbytes for array in made}.values())
    print("HELD", held, floats)
    assert floats / 4 < held < floats / 2
