"""The train step against eager PyTorch with torch.optim."""

import copy
import re

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, as_torch, mlp, pair, same, same_state
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from training_models import class_loss, cnn, eager_losses, gpt2, images, next_token_loss, tokens

from torch_bridge import BridgeError, BridgeWarning, JittableModule

OPTIMIZERS = {
    "sgd": (optax.sgd(0.02, momentum=0.9), lambda p: torch.optim.SGD(p, 0.02, momentum=0.9)),
    "adamw": (optax.adamw(1e-3, weight_decay=0.01), lambda p: torch.optim.AdamW(p, 1e-3)),
}


def rows(count=8):
    return torch.randn(count, 4), torch.randint(3, (count,))


def follow(model, loss_fn, batches, optimizer="sgd", **options):
    """Train a wrapped model and an eager copy, and assert that their losses agree."""
    fast, reference = pair(model)
    ours, theirs = OPTIMIZERS[optimizer]
    step = fast.train_step(loss_fn, ours, **options)
    losses = torch.stack([step(*batch) for batch in batches])
    same(losses, eager_losses(reference, loss_fn, theirs(reference.parameters()), batches))
    return fast, reference, step


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_tied_gpt2_follows_eager_and_survives_saving(optimizer, tmp_path):
    model, batches = gpt2(), [tokens() for _ in range(20)]
    fast, reference, _ = follow(model, next_token_loss, batches, optimizer)
    assert fast.stats.traces == 1
    want = next_token_loss(reference, *batches[0])
    fast.save_pretrained(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    same(next_token_loss(model, *batches[0]), want)
    same(next_token_loss(type(model).from_pretrained(tmp_path), *batches[0]), want)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_batch_norm_cnn_follows_eager_and_survives_saving(optimizer):
    model, batches = cnn(), [images() for _ in range(20)]
    initial = copy.deepcopy(model)
    fast, reference, _ = follow(model, class_loss, batches, optimizer)
    same_state(model, initial)
    same_state(fast, reference)
    initial.load_state_dict(fast.state_dict())
    want = class_loss(reference.eval(), *batches[0])
    with torch.no_grad():
        same(class_loss(fast.eval(), *batches[0]), want)
    fast.write_back()
    same(class_loss(model, *batches[0]), want)
    same(class_loss(initial.eval(), *batches[0]), want)


@pytest.mark.parametrize("donate", [True, False])
def test_state_is_updated_in_place(donate):
    fast = JittableModule(cnn())
    step, batch = fast.train_step(class_loss, optax.adam(1e-3), donate=donate), images()
    step(*batch)
    before = jax.tree.leaves((fast.params, fast.buffers, step.opt_state))
    places = [array.unsafe_buffer_pointer() for array in before]
    step(*batch)
    after = jax.tree.leaves((fast.params, fast.buffers, step.opt_state))
    assert [array.is_deleted() for array in before] == [donate] * len(before)
    assert [a.unsafe_buffer_pointer() == p for a, p in zip(after, places)] == [donate] * len(after)


@pytest.mark.slow
def test_the_update_copies_no_state():
    model = nn.Sequential(nn.Embedding(500, 4), mlp())
    fast, batch = JittableModule(model), (torch.randint(500, (8,)), torch.randint(3, (8,)))
    step = fast.train_step(class_loss, optax.adamw(1e-3))
    assert not re.findall(r"f32\[500,4\]\S* copy\(", step.compile(*batch).as_text())
    compiles = fast.stats.compiles
    step(*batch)
    assert fast.stats.compiles == compiles + 1  # The optimizer's first state.


def test_a_variable_named_like_an_attribute_is_not_an_input():
    script = {}
    exec("def loss_fn(model, x): return model(x).mean()", script)
    fast = JittableModule(mlp())
    step = fast.train_step(script["loss_fn"], optax.sgd(0.1))
    for _ in range(2):
        script["mean"] = step(torch.ones(2, 4))
    assert fast.stats.traces == 1


@pytest.mark.slow
def test_frozen_and_unused_parameters_stay_as_they_are():
    model = Lambda(lambda m, x: m.net(x), net=mlp(), unused=nn.Linear(2, 2))
    model.net[0].requires_grad_(False)
    fast, reference, step = follow(model, class_loss, [rows(), rows()], "adamw")
    same_state(fast, reference)
    assert torch.equal(fast.state_dict()["unused.weight"], reference.unused.weight)
    assert not any(name.startswith("net.0") for name in step.opt_state[0].mu)
    moment = np.array(step.opt_state[0].mu["net.2.bias"].copy())
    model.net[0].requires_grad_(True)
    np.testing.assert_array_equal(step.opt_state[0].mu["net.2.bias"].copy(), moment)
    step(*rows())
    assert not torch.equal(fast.state_dict()["net.0.weight"], reference.net[0].weight)


@pytest.mark.slow
def test_lora_trains_only_its_adapters():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2(), config).eval()
    fast, reference, step = follow(model, next_token_loss, [tokens() for _ in range(3)])
    same_state(fast, reference)
    assert ["lora_" in name for name in step.opt_state[0].trace] == [True, True]


def test_ties_through_shared_memory_sum_their_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    reference = copy.deepcopy(model)
    model[2].weight, reference[2].weight = nn.Parameter(model[0].weight.data), reference[0].weight
    fast, batch = JittableModule(model), rows()
    fast.train_step(class_loss, optax.sgd(0.1))(*batch)
    eager_losses(reference, class_loss, torch.optim.SGD(reference.parameters(), 0.1), [batch])
    same_state(fast, reference)
    with pytest.raises(BridgeError, match="donate twice"):
        JittableModule(model, dedup_parameters=False).train_step(class_loss, optax.sgd(0.1))(*batch)


def test_auxiliary_outputs_keywords_and_arrays():
    def loss_fn(model, x, *, y):
        logits = model(x)
        return F.cross_entropy(logits, y), {"logits": logits, "norm": model[0].bias.norm()}

    fast, reference = pair(mlp())
    step, (x, y) = fast.train_step(loss_fn, optax.sgd(0.1)), rows()
    same(step(x, y=y), loss_fn(reference, x, y=y))
    eager_losses(reference, class_loss, torch.optim.SGD(reference.parameters(), 0.1), [(x, y)])
    loss, aux = step(x.double().numpy(), y=jax.numpy.asarray(y.numpy()))
    same(as_torch(loss), class_loss(reference, x, y))
    same(as_torch(aux["logits"]), reference(x))


@settings(max_examples=3, deadline=None, derandomize=True)
@given(parts=st.integers(2, 4), size=st.integers(2, 3))
def test_accumulation_is_a_loop_over_parts(parts, size):
    def loss_fn(model, x, y):
        return class_loss(model, x, y), y.sum()

    fast, reference = pair(nn.Sequential(nn.BatchNorm1d(4), mlp()))
    x, y = rows(parts * size)
    with pytest.warns(BridgeWarning, match="batch norm"):
        loss, sums = fast.train_step(loss_fn, optax.sgd(0.1), accumulate=parts)(x, y)
    want = sum(class_loss(reference, *part) for part in zip(x.split(size), y.split(size))) / parts
    want.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    same((loss, sums), (want, y.view(parts, size).sum(1)))
    same_state(fast, reference)


def test_optax_combinators_work():
    schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
    inner = optax.chain(
        optax.clip_by_global_norm(0.1), optax.inject_hyperparams(optax.sgd)(schedule)
    )
    fast, reference = pair(mlp())
    step, batches = fast.train_step(class_loss, optax.MultiSteps(inner, 2)), [rows(), rows()]
    for batch in batches:
        step(*batch)
        (class_loss(reference, *batch) / 2).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    torch.optim.SGD(reference.parameters(), 0.01).step()
    same_state(fast, reference)


@pytest.mark.parametrize(
    "remat",
    [
        True,
        pytest.param(nn.Sequential, marks=pytest.mark.sweep),
        pytest.param("?", marks=pytest.mark.sweep),
    ],
)
def test_rematerialisation_repeats_work_and_dropout_masks(remat):
    def block():
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 4))

    model, batch = nn.Sequential(block(), block(), block()), rows()
    wrappers = [JittableModule(model), JittableModule(model)]
    plain = wrappers[0].train_step(class_loss, optax.sgd(0.1), seed=1)
    again = wrappers[1].train_step(class_loss, optax.sgd(0.1), seed=1, remat=remat)
    same(again(*batch), plain(*batch))
    same_state(*wrappers)
    assert [s.lower(*batch).as_text().count("tanh") for s in (plain, again)] == [3, 6]


def test_bfloat16_compute_over_float32_weights():
    fast, reference = pair(mlp())
    step, batch = fast.train_step(class_loss, optax.sgd(0.1), compute_dtype="bfloat16"), rows()
    with torch.autocast("cpu", torch.bfloat16):
        want = class_loss(reference, *batch)
    want.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    same(step(*batch), want, atol=1e-2)
    same(dict(fast.state_dict()), dict(reference.state_dict()), atol=1e-3)
    assert "xbf16>) ->" in step.lower(*batch).as_text()


def test_a_failed_check_changes_nothing():
    fast, reference = pair(cnn())
    step, (x, y) = fast.train_step(class_loss, OPTIMIZERS["adamw"][0]), images()
    first = step(x, y)
    with pytest.raises(IndexError, match="99"):
        step(x, torch.full_like(y, 99))
    optimizer = OPTIMIZERS["adamw"][1](reference.parameters())
    want = eager_losses(reference, class_loss, optimizer, [(x, y)] * 3)
    same(torch.stack([first, step(x, y), step(x, y)]), want)
    same_state(fast, reference)
    assert step.count == 3


def test_branches_on_values_and_assignments_to_buffers():
    def forward(self, x):
        self.seen = self.seen + 1
        return self.net(x) * self.seen if x[0, 0] > 0 else -self.net(x)

    model = Lambda(forward, net=mlp())
    model.register_buffer("seen", torch.zeros(()))
    batches = [rows() for _ in range(4)]
    for sign, (x, _) in zip([1, -1, 1, -1], batches):
        x[0, 0] = sign
    fast, reference, _ = follow(model, class_loss, batches)
    same_state(fast, reference)
    assert fast.stats.traces == 2


def test_the_step_follows_the_module_and_python_state():
    def loss_fn(model, x, y):
        total.add_(1)
        return scale * class_loss(model, x, y)

    model, batch, scale, total = mlp(), rows(), 1.0, torch.zeros(())
    fast = JittableModule(model)
    step, other = fast.train_step(loss_fn, optax.sgd(0.1)), mlp()
    step(*batch)
    fast.load_state_dict(other.state_dict())
    scale = 3.0
    same(step(*batch), 3 * class_loss(other, *batch))
    assert total == 2


def test_each_step_draws_new_numbers():
    fast = JittableModule(nn.Sequential(nn.Dropout(), mlp()))
    step, batch = fast.train_step(class_loss, optax.sgd(0.0)), rows()
    assert step(*batch) != step(*batch)


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda m, x, y: m(x), {}, "one real number"),
        (lambda m, x, y: {"logits": m(x)}, {}, "has to return the loss"),
        (lambda m, x, y: m(x).sum().detach(), {}, "none of the model's parameters"),
        (class_loss, {"accumulate": 3}, "cannot cut a batch of 8"),
        (class_loss, {"remat": nn.Conv2d}, "selects no submodule"),
        (class_loss, {"compute_dtype": "float8"}, "compute_dtype"),
    ],
)
def test_clear_errors(loss_fn, options, message):
    with pytest.raises(BridgeError, match=message):
        JittableModule(mlp()).train_step(loss_fn, optax.sgd(0.1), **options)(*rows())


def test_a_torch_optimizer_and_a_stored_view_are_refused():
    model = Lambda(lambda m, x: x @ m.view + m.net(x), net=nn.Linear(4, 3))
    model.view = model.net.weight.detach().t()
    with pytest.raises(BridgeError, match="optax optimizer"):
        JittableModule(model).train_step(class_loss, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(BridgeError, match=r"view of net\.weight"):
        JittableModule(model).train_step(class_loss, optax.sgd(0.1))(*rows())


def squares(model, x):
    return model(x).square().mean()


@pytest.mark.slow
def test_the_gradient_checkpointing_of_transformers():
    model = gpt2()
    model.activation_checkpointing_enable()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    follow(model.train(), next_token_loss, [tokens(), tokens()])


def test_hyperparameters_assigned_between_steps():
    fast, reference = pair(mlp())
    step = fast.train_step(squares, optax.inject_hyperparams(optax.sgd)(learning_rate=1.0))
    hyperparams, x = step.opt_state.hyperparams, torch.randn(3, 4)
    for rate in (0.1, 0.0, 0.3):
        hyperparams["learning_rate"] = rate
        step(x)
        eager_losses(reference, squares, torch.optim.SGD(reference.parameters(), rate), [(x,)])
    same_state(fast, reference)
    hyperparams["learning_rate"] = np.ones(2)
    with pytest.raises(BridgeError, match="learning_rate"):
        step(x)


def test_a_gradient_hook_is_not_ignored():
    fast = JittableModule(mlp())
    step, x = fast.train_step(squares, optax.sgd(0.1)), torch.randn(3, 4)
    step(x)
    handle = next(fast.parameters()).register_hook(torch.zeros_like)
    with pytest.raises(BridgeError, match=r"0\.weight has a gradient hook"):
        step(x)
    handle.remove()
    step(x)
    assert step.count == 2


def test_a_parent_lists_the_trained_weights():
    fast, reference, _ = follow(mlp(), squares, [(torch.randn(3, 4),)])
    same(list(nn.Sequential(fast).parameters()), list(reference.parameters()))
