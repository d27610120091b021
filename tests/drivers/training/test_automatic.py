"""Models under sharding="auto" equal eager's, and their state survives the settling of a layout."""

import copy
import re

import jax
import optax
import pytest
import torch
from helpers import agree, as_torch, grads, pair, same, same_state
from jax.sharding import PartitionSpec as P
from language_models import causal, prompts, t5
from safetensors.torch import save_file
from torch import nn
from training_models import eager_losses, gpt2, next_token_loss, tokens

from torch_bridge import JittableModule
from torch_bridge.state.mesh import MeshPlacement

COLUMN, WAITING = P("model", "data"), P(("model", "data"))
slow, sweep = pytest.mark.slow, pytest.mark.sweep


def auto(shape=(2, 2)):
    return {"mesh": jax.make_mesh(shape, ("data", "model")), "sharding": "auto"}


def block():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def square_loss(model, x):
    return (model(x) - x).square().mean()


def decoder(kind="llama", **settings):
    return causal(kind, vocab_size=64, num_hidden_layers=1, **settings)


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(decoder(), config).eval()


def mixtral():
    return decoder("mixtral", num_local_experts=4)


def qwen3_moe():
    return decoder("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)


def _trains_as_in_eager(fast, reference, loss_fn, batches, **options):
    step = fast.train_step(loss_fn, optax.sgd(0.01, 0.9), **options)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01, 0.9)
    losses = torch.stack([step(*batch) for batch in batches])
    same(losses, eager_losses(reference, loss_fn, optimizer, batches))
    same_state(fast, reference)


@pytest.mark.parametrize(
    "build", [pytest.param(decoder, marks=slow), pytest.param(mixtral, marks=slow)]
)
def test_a_language_model_trains(build):
    _trains_as_in_eager(*pair(build(), **auto()), next_token_loss, [tokens(), tokens()])


@sweep
@pytest.mark.parametrize("shape", [(2, 2), (1, 4), (2, 4)])
@pytest.mark.parametrize("build", [decoder, mixtral, qwen3_moe, lora, gpt2])
def test_generation_gradients_and_steps(build, shape):
    model = build()
    fast, reference = pair(model, **auto(shape))
    options = prompts(5, 3) | {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    same(fast.generate(**options), reference.generate(**options))
    (ids,) = tokens()
    outputs = [module(ids, labels=ids, use_cache=False) for module in (fast, reference)]
    same(outputs[0].logits, outputs[1].logits, atol=1e-4)
    for output in outputs:
        output.loss.backward()
    same(grads(model), grads(reference), atol=1e-4)
    _trains_as_in_eager(fast, reference, next_token_loss, [tokens(), tokens()], remat=True)


@sweep
def test_an_encoder_and_a_decoder_generate():
    fast, reference = pair(t5(), **auto())
    options = prompts(5, 3, side="right") | {"max_new_tokens": 4}
    same(fast.generate(**options), reference.generate(**options))


@slow
def test_torchs_own_transformer_trains_with_accumulation():
    model = nn.TransformerEncoderLayer(16, 4, 32, dropout=0, batch_first=True)
    batches = [(torch.randn(8, 5, 16),) for _ in range(2)]
    _trains_as_in_eager(*pair(model, **auto()), square_loss, batches, accumulate=2)


def test_a_pair_needs_one_exchange():
    fast = JittableModule(block(), **auto((1, 4)))
    with torch.no_grad():
        text = fast.lower(torch.ones(4, 8)).compile().as_text()
    exchanges = re.findall(r" (all-\w+|all-to-all|reduce-scatter|collective-permute)\(", text)
    assert exchanges == ["all-reduce"]


def test_loaded_and_handed_out_arrays_outlast_the_move(tmp_path):
    reference, x = block(), torch.randn(4, 8)
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        fast = JittableModule(block(), **auto())
    fast.load_safetensors(tmp_path)
    before = fast.params
    assert before["0.weight"].sharding.spec == WAITING
    with torch.no_grad():
        agree(fast, reference, x)
        same(as_torch(before["0.weight"]), reference[0].weight)
        before["0.weight"] = before["0.weight"] * 2
        reference[0].weight *= 2
        agree(fast, reference, x)
    assert fast.params["0.weight"].sharding.spec == COLUMN


@pytest.mark.parametrize(
    ("saved", "restored"), [({}, auto()), pytest.param(auto(), auto((1, 4)), marks=slow)]
)
def test_a_checkpoint_is_restored_before_the_first_step(tmp_path, saved, restored):
    x, wrappers = torch.randn(4, 8), [JittableModule(block(), **o) for o in (saved, restored)]
    first, second = (fast.train_step(square_loss, optax.adam(0.01)) for fast in wrappers)
    first(x)
    first.save(tmp_path)
    second.restore(tmp_path)
    for _ in range(2):
        same(second(x), first(x))
    same_state(*wrappers)
    assert second.opt_state[0].mu["0.weight"].sharding == wrappers[1].params["0.weight"].sharding


def test_a_call_settles_the_layout_for_a_step_that_has_state_already():
    (fast, reference), x = pair(block(), **auto()), torch.randn(4, 8)
    step = fast.train_step(square_loss, optax.sgd(0.1, 0.9))
    assert step.opt_state[0].trace["0.weight"].sharding.spec == WAITING
    fast.lower(x)
    assert step.opt_state[0].trace["0.weight"].sharding.spec == COLUMN
    same(step(x), square_loss(reference, x))


def test_a_later_trace_changes_nothing():
    fast, reference = pair(nn.Sequential(block(), nn.LayerNorm(8), block()), **auto())
    x = torch.randn(4, 8)
    fast.train_step(lambda model, x: square_loss(model[0], x), optax.sgd(0)).lower(x)
    with torch.no_grad():
        agree(fast, reference, x)
    assert [fast.params[f"{n}.0.weight"].sharding.spec for n in (0, 2)] == [COLUMN, P("data")]


@pytest.mark.parametrize("kind", ["tensors", "arrays", "jit"])
def test_a_functional_call_comes_first(kind):
    (fast, reference), x = pair(block(), **auto()), torch.randn(4, 8)
    params = fast.params
    if kind == "tensors":
        got = fast.functional_call("forward", dict(reference.named_parameters()), {}, x)
    else:
        wrap = jax.jit if kind == "jit" else lambda function: function
        call = wrap(lambda params, x: fast.functional_call("forward", params, {}, x))
        got = as_torch(call(params, jax.numpy.asarray(x.numpy())))
    with torch.no_grad():
        same(got, agree(fast, reference, x))
    assert fast.params["0.weight"].sharding.spec == COLUMN


def test_a_move_that_fails_is_finished_by_the_next_call(monkeypatch):
    (fast, reference), x = pair(block(), **auto()), torch.randn(4, 8)
    fast.params = dict(fast.params)
    moves = [MeshPlacement.move]
    with monkeypatch.context() as patch, pytest.raises(IndexError), torch.no_grad():
        patch.setattr(MeshPlacement, "move", lambda *args: moves.pop()(*args))
        fast(x)
    with torch.no_grad():
        agree(fast, reference, x)


@sweep
def test_a_copy_and_an_export_settle_too(tmp_path):
    from torch_bridge import load

    (fast, reference), x = pair(block(), **auto()), torch.randn(4, 8)
    fast.export(tmp_path / "model", (x,))
    same(as_torch(load(tmp_path / "model")(x.numpy())), reference(x))
    agree(copy.deepcopy(fast), reference, x)
