"""Whole models in a step with constraints, chunks, recomputed blocks and scanned layers."""

import copy
import math
import re
from unittest import mock

import architectures
import jax
import optax
import pytest
import torch
from helpers import same, same_state
from language_models import VOCABULARY, causal
from lean_steps import gradients_of, graphs, rounds, small_chunks, square_mesh
from other_targets import ACCELERATORS, operations_on, running_as
from torch.utils._pytree import tree_leaves
from training_models import eager_losses

from torch_bridge import JittableModule, from_pretrained
from torch_bridge.passes import attention

DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"
slow = pytest.mark.slow


def with_adapters(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))


EVEN = {"num_hidden_layers": 4, "vocab_size": VOCABULARY + 3}
MODELS = {
    "dense": lambda: causal(**EVEN, tie_word_embeddings=True),
    "experts": lambda: causal("mixtral", **EVEN, num_local_experts=4, output_router_logits=True),
    "lora": lambda: with_adapters(causal(**EVEN)),
    "windows": lambda: causal("gemma2", **EVEN | {"num_hidden_layers": 6}, sliding_window=3),
}


def next_token_loss(model, ids):
    mask = (ids != 0).long()
    return model(ids, attention_mask=mask, labels=ids.where(ids != 0, -100), use_cache=False).loss


def padded(rows=4, length=10):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    ids[1, -3:] = 0
    return (ids,)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_all_of_it_on_a_square_mesh(name):
    model, batches = MODELS[name]().train(), [padded() for _ in range(3)]
    model.activation_checkpointing_enable()
    reference = copy.deepcopy(model)
    fast = JittableModule(model, mesh=square_mesh(), sharding="auto", strict=True)
    step = fast.train_step(next_token_loss, optax.sgd(0.02, momentum=0.9), offload=True)
    with small_chunks(6), graphs() as seen:
        losses = torch.stack([step(*batch) for batch in batches])
    theirs = torch.optim.SGD(reference.parameters(), 0.02, momentum=0.9)
    same(losses, eager_losses(reference, next_token_loss, theirs, batches))
    same_state(fast, reference)
    assert len(rounds(seen["scan"])) == 3  # The layers, the loss, and the layers' gradients.


@slow
def test_all_of_it_with_lengths_that_vary():
    model, batches = MODELS["dense"]().train(), [padded(4, n) for n in (10, 7, 16)]
    model.activation_checkpointing_enable()
    reference = copy.deepcopy(model)
    placed = {"mesh": square_mesh(), "sharding": "auto"}
    fast = JittableModule(model, **placed, buckets={"input_ids": {1: "n"}}, strict=True)
    step = fast.train_step(next_token_loss, optax.sgd(0.02))
    with small_chunks(6), graphs() as seen:
        losses = torch.stack([step(*batch) for batch in batches])
    theirs = torch.optim.SGD(reference.parameters(), 0.02)
    same(losses, eager_losses(reference, next_token_loss, theirs, batches))
    same_state(fast, reference)
    assert fast.stats.traces == 1 and len(rounds(seen["scan"])) == 3


@slow
def test_adapters_on_a_model_that_was_loaded_to_its_shards(tmp_path):
    base, batches = causal(**EVEN), [padded() for _ in range(2)]
    base.save_pretrained(tmp_path)
    torch.manual_seed(1)
    reference = with_adapters(type(base).from_pretrained(tmp_path)).train()
    torch.manual_seed(1)
    placed = {"mesh": square_mesh(), "sharding": "auto"}
    fast = from_pretrained(type(base), tmp_path, prepare=with_adapters, **placed).train()
    fast.activation_checkpointing_enable()
    step = fast.train_step(next_token_loss, optax.sgd(0.02))
    theirs = torch.optim.SGD(reference.parameters(), 0.02)
    losses = torch.stack([step(*batch) for batch in batches])
    same(losses, eager_losses(reference, next_token_loss, theirs, batches))
    same_state(fast, reference)
    name = "base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight"
    assert fast.params[name].sharding.spec[0] == "model" and fast._model.get_parameter(name).is_meta


@slow
@pytest.mark.parametrize("name", ["dense", "experts"])
def test_it_lowers_for_a_tpu_without_doubles(name):
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))
    fast = JittableModule(MODELS[name]().train(), mesh=mesh, sharding="auto")
    step = fast.train_step(next_token_loss, optax.adamw(1e-3), remat=True, offload=True)
    with small_chunks():
        text = step.lower(*padded()).as_text()
    assert text.count("stablehlo.while") == 3 and not operations_on("f64", text)


@pytest.mark.parametrize(
    "sharding", ["fsdp", pytest.param("auto", marks=slow), pytest.param("data", marks=slow)]
)
def test_no_exchange_has_the_whole_batch(sharding):
    """No other size has the factor 7, so only an activation's has."""
    model = causal(num_hidden_layers=1, vocab_size=64).train()
    mesh = jax.make_mesh((4, 2), ("data", "model")) if sharding == "auto" else square_mesh()
    fast = JittableModule(model, mesh=mesh, sharding=sharding)
    text = fast.train_step(next_token_loss, optax.sgd(0.1)).compile(*padded(28, 11)).as_text()
    exchanges = re.findall(
        r" = (.*) (?:all-gather|all-to-all|all-reduce|collective-permute)\(", text
    )
    shapes = [s.split(",") for line in exchanges for s in re.findall(r"\[([\d,]+)\]", line)]
    activations = [s for s in shapes if math.prod(map(int, s)) % 7 == 0]
    assert shapes and all(s[0] in ("7", "77") and sharding == "auto" for s in activations)


@slow
@pytest.mark.parametrize("remat", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("target", ACCELERATORS)
def test_scanned_layers_with_an_accelerators_attention(target, remat):
    model, batch = causal("mistral", num_hidden_layers=3, sliding_window=40), padded(2, 140)
    reference = copy.deepcopy(model)
    next_token_loss(reference, *batch).backward()
    pays = mock.patch.object(attention, "_pays", lambda _, scores, of: min(scores[-2:]) >= 64)
    with running_as(target), pays, graphs() as seen:
        _, got = gradients_of(JittableModule(model), next_token_loss, batch, remat=remat)
    assert rounds(seen["scan"]) == [3, 3] and distance(got, reference) < 1e-4


def distance(gradients, reference):
    trained = [
        (gradients[n], p.grad) for n, p in reference.named_parameters() if p.grad is not None
    ]
    got, want = (torch.cat([x.flatten().double() for x in side]) for side in zip(*trained))
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [n for n in architectures.ARCHITECTURES if "transformers." in n])
def test_deep_architectures(name):
    """By its name, each takes some of the options."""
    if "Nystromformer" in name:
        pytest.skip("it can be called only eagerly")
    with mock.patch.dict(architectures.SMALL, dict.fromkeys(DEPTHS.split(), 6)):
        try:
            model, _, inputs = architectures.ARCHITECTURES[name]()
        except Exception as error:
            pytest.skip(f"its other settings are for two layers: {error}")
    if "use_cache" in vars(model.config):
        model.config.use_cache = False

    def loss_fn(model, *arrays):
        outputs = tree_leaves(dict(model(**dict(zip(inputs, arrays)))))
        outputs = [x for x in outputs if getattr(x, "requires_grad", False) and x.ndim]
        return sum(x.clamp(-50, 50).log_softmax(-1)[..., 0].sin().mean() for x in outputs[:2])

    reference, batch = copy.deepcopy(model), list(inputs.values())
    want = loss_fn(reference, *batch)
    want.backward()
    if not any(p.grad is not None and p.grad.any() for p in reference.parameters()):
        pytest.skip("its last ReLU is off, so eager's gradient is zero")
    options = {"mesh": square_mesh(), "sharding": "auto"} if len(name) % 2 else {}
    with small_chunks():
        fast = JittableModule(model, **options)
        loss, got = gradients_of(fast, loss_fn, batch, remat=len(name) % 3 > 0)
    same(loss, want, rtol=1e-3, atol=1e-4)
    assert distance(got, reference) < 1e-3
