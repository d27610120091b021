"""Calls, training and loading on eight virtual devices."""

import copy
import re

import jax
import optax
import pytest
import torch
from helpers import agree, grads, mlp, pair, same, same_state
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from safetensors.torch import save_file
from torch import nn
from training_models import class_loss, cnn, eager_losses, gpt2, images, next_token_loss, tokens

from torch_bridge import BridgeError, JittableModule

TENSOR_PARALLEL = {
    "*.c_attn.weight": P(None, "model"),
    re.compile(r".*\.c_fc\.weight"): P(None, "model"),
    "*.c_proj.weight": P("model", None),
    "lm_head.weight": P("model", None),
}


def line():
    return jax.make_mesh((8,), ("data",))


def share_of_one_device(tree):
    arrays = jax.tree.leaves(tree)
    return sum(a.addressable_data(0).nbytes for a in arrays) / sum(a.nbytes for a in arrays)


@pytest.mark.parametrize(
    ("shape", "sharding", "share"),
    [((8, 1), "data", 1), ((8, 1), "fsdp", 1 / 8), ((2, 4), TENSOR_PARALLEL, 0.35)],
)
@pytest.mark.slow
def test_gpt2_trains_as_on_one_device(shape, sharding, share):
    mesh = jax.make_mesh(shape, ("data", "model"))
    fast, reference = pair(gpt2(), mesh=mesh, sharding=sharding)
    step, batches = fast.train_step(next_token_loss, optax.sgd(0.1, 0.9)), [tokens(), tokens()] * 2
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, 0.9)
    losses = torch.stack([step(*batch) for batch in batches])
    same(losses, eager_losses(reference, next_token_loss, optimizer, batches))
    assert share_of_one_device((fast.params, step.opt_state)) == pytest.approx(share, rel=0.1)
    same_state(fast, reference)


@pytest.mark.filterwarnings("ignore:with accumulate=2, the batch norm")
def test_batch_norm_sees_the_whole_batch_with_accumulation():
    model, batch = cnn(), images()
    mesh = jax.make_mesh((4,), ("data",))
    wrappers = JittableModule(model), JittableModule(model, mesh=mesh, sharding="fsdp")
    with jax.set_mesh(mesh):
        got = wrappers[1].train_step(class_loss, optax.sgd(0.1), accumulate=2)(*batch)
    same(got, wrappers[0].train_step(class_loss, optax.sgd(0.1), accumulate=2)(*batch))
    same_state(*wrappers)


@pytest.mark.parametrize("sharding", ["data", "fsdp", {"1.5.weight": P("data")}])
def test_calls_on_a_mesh(sharding):
    fast, reference = pair(nn.Sequential(nn.Identity(), cnn()), mesh=line(), sharding=sharding)
    with torch.no_grad():
        for size in (8, 3):
            agree(fast, reference, images()[0][:size])
    same_state(fast, reference)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mesh": line(), "sharding": "fsdp"}], ids=["one", "mesh"])
def test_a_mesh_that_the_caller_has_set_changes_nothing(options, tmp_path):
    (fast, reference), (x, y) = pair(cnn(), **options), images()
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    with jax.set_mesh(line()):
        step = fast.train_step(class_loss, optax.sgd(0.1))
        same(step(x, y), eager_losses(reference, class_loss, optimizer, [(x, y)])[0])
        step.save(tmp_path)
        step.restore(tmp_path)
        same_state(fast, reference)
        optimizer.zero_grad()
        for model in (fast, reference):
            class_loss(model, x, y).backward()
        same(grads(fast), grads(reference))


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ({"*.wieght": P("data")}, "matches no parameter"),
        ({"*.weight": P("data")}, r"2\.weight has the shape \[3, 8\].* does not divide"),
        ({"0.bias": P(None, "data")}, "too few axes"),
        ({"0.bias": P("model")}, "only the mesh's axes"),
        ({"0.bias": "data"}, "not a PartitionSpec"),
        ("zero3", "is not 'data'"),
    ],
)
def test_bad_sharding_is_named(sharding, message):
    with pytest.raises(BridgeError, match=message):
        JittableModule(mlp(), mesh=line(), sharding=sharding)


def test_a_training_batch_has_to_divide():
    step = JittableModule(mlp(), mesh=line()).train_step(class_loss, optax.sgd(0.1))
    with pytest.raises(BridgeError, match="batch of 6 does not divide among 8"):
        step(torch.randn(6, 4), torch.randint(3, (6,)))


def llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**sizes)).eval()


def test_a_meta_model_loads_into_its_shards(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"vocab_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": True}
    reference, (ids,) = llama(**sizes), tokens()
    reference.save_pretrained(tmp_path, max_shard_size="4KB")
    with torch.device("meta"):
        model = llama(**sizes)
    fast = JittableModule(model, mesh=line(), sharding="fsdp")
    with torch.no_grad():
        with pytest.raises(BridgeError, match="load_safetensors"):
            fast(ids)
        fast.load_safetensors(tmp_path)
        same(fast(ids).logits, reference(ids).logits)
    assert share_of_one_device(fast.params) == 1 / 8 and model.lm_head.weight.is_meta
    same_state(fast, reference)
    fast.write_back()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    same(model(ids).logits, reference(ids).logits)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    model, other, file = cnn(), cnn(), tmp_path / "weights.safetensors"
    fast, before = JittableModule(model), copy.deepcopy(model)
    for entries, message in [
        ({"0.weight": other[0].weight}, "lacks"),
        (other.state_dict() | {"5.bias": torch.ones(2)}, r"'5.bias' has the shape \[2\]"),
    ]:
        save_file(entries, file)
        with pytest.raises(BridgeError, match=message):
            fast.load_safetensors(file)
    file.write_bytes(b"not tensors")
    with pytest.raises(BridgeError, match="cannot read"):
        fast.load_safetensors(file)
    same_state(fast, before)
    save_file(other.state_dict(), file)
    fast.load_safetensors(tmp_path)
    same_state(fast, other)


@pytest.mark.parametrize("layers", [1, pytest.param(32, marks=pytest.mark.sweep)])
def test_llama_7b_lowers_for_64_tpus_without_weights(layers):
    with torch.device("meta"):
        model = llama(num_hidden_layers=layers).train()
    assert layers < 32 or sum(p.numel() for p in model.parameters()) > 6.7e9
    fast = JittableModule(model, mesh=AbstractMesh((64,), ("data",)), sharding="fsdp")
    step = fast.train_step(next_token_loss, optax.adamw(1e-4), remat=True, compute_dtype="bfloat16")
    before = sum(array.nbytes for array in jax.live_arrays())
    lowered = step.lower(jax.ShapeDtypeStruct((64, 2048), "int32"))
    assert "mhlo.num_partitions = 64" in lowered.as_text()
    assert lowered._lowering._platforms == ("tpu",)
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 2**20
