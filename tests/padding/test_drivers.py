"""Padding in each driver, against eager PyTorch on the unpadded inputs."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, agree, as_torch, grads, pair, same, same_state
from kernel_cases import attention_of
from language_models import causal, prompts
from other_targets import ACCELERATORS, running_as
from torch import nn

import torch_bridge as tb
from torch_bridge.passes import pipeline

TIME = {"x": {1: "time"}}
RATE = 0.1


def pooled():
    """Its rows of padding have a norm of zero."""

    def forward(self, x):
        h = self.inner(x)
        h = h / h.norm(dim=-1, keepdim=True)
        return self.outer(h.softmax(1).cumsum(1) + h.mean(1, keepdim=True)), h[:, -1]

    return Lambda(forward, inner=nn.Linear(3, 4, bias=False), outer=nn.Linear(4, 5))


class Named(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def total(outputs):
    return sum((y * y).sum() for y in outputs)


def follow_steps(model, loss_fn, batches, *, accumulate=1, remat=False, **options):
    fast, reference = pair(model, **options)
    step = fast.train_step(loss_fn, optax.sgd(RATE), accumulate=accumulate, remat=remat)
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    for batch in batches:
        optimizer.zero_grad()
        (want := loss_fn(reference, *batch)).backward()
        optimizer.step()
        same(step(*batch), want, atol=1e-4)
    same(dict(fast.state_dict()), dict(reference.state_dict()), atol=1e-4)
    return fast


def texts(*lengths, rows=2):
    return [(torch.randint(1, 60, (rows, length)),) for length in lengths]


def language_loss(model, input_ids):
    return model(input_ids, labels=input_ids, use_cache=False).loss


@pytest.fixture
def operators():
    """The names of those in the last graph that went through the passes."""
    found = set()

    def watch(name, graph):
        found.clear()
        found.update(getattr(node.target, "__name__", "") for node in graph.nodes)

    pipeline.observers.append(watch)
    yield found
    pipeline.observers.remove(watch)


@pytest.mark.slow
def test_backward_gives_the_gradients_of_weights_and_arguments():
    fast, reference = pair(Named(pooled()), buckets=TIME)
    for length in (5, 16, 2):
        x, found = torch.randn(2, length, 3, requires_grad=True), []
        for model in (fast, reference):
            found.append(torch.autograd.grad(total(model(x)), [x, *model.parameters()]))
        same(*found, atol=1e-4)
    assert fast.stats.traces == 1


def test_the_gradients_of_attention_whose_width_varies():
    model = Lambda(lambda self, x: F.scaled_dot_product_attention(x, x, x))
    fast = tb.JittableModule(model, buckets={"x": {1: [8]}})
    for width in (5, 3, 8):
        x = torch.randn(4, width, requires_grad=True)
        same(*(torch.autograd.grad(f(x=x).square().sum(), x) for f in (fast, model)))
    assert fast.stats.traces == 1


@pytest.mark.slow
def test_a_language_model_learns_in_bfloat16():
    fast, reference = pair(causal().bfloat16(), buckets="auto", strict=True)
    for (ids,) in texts(5, 9):
        for model in (fast, reference):
            language_loss(model, ids).backward()
    for got, want in zip(fast.parameters(), reference.parameters(), strict=True):
        assert (got.grad - want.grad).norm() < 0.1 * want.grad.norm()
    assert fast.stats.traces == 1


@pytest.mark.slow
def test_a_second_derivative_and_the_gradient_of_an_activation():
    fast, reference = pair(
        Lambda(lambda self, x: (h := x.sin(), h.mean(1))), buckets={"x": {1: [8]}}
    )
    x, found = torch.randn(2, 5, requires_grad=True), []
    for model in (fast, reference):
        h, mean = model(x=x)
        first = torch.autograd.grad(mean.square().sum(), [x, h], create_graph=True)
        found.append([first, torch.autograd.grad(first[0].square().sum(), x)])
    same(*found)


def test_a_train_step():
    batches = [(torch.randn(2, n, 3), torch.randint(5, (2, n))) for n in (5, 9, 16)]

    def loss_fn(model, inputs, labels):
        return F.cross_entropy(model(inputs)[0].flatten(0, 1), labels.flatten())

    assert follow_steps(Named(pooled()), loss_fn, batches, buckets=TIME).stats.compiles == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "reduce",
    [
        lambda y, x: y.mean(),
        lambda y, x: y.sum() / x.numel(),
        lambda y, x: (
            (y * (x[..., :1] > 0)).sum() / (x[..., 0] > 0).sum() + y.mean(0).square().sum()
        ),
    ],
)
def test_accumulation_takes_the_step_of_the_whole_batch(reduce):
    def loss_fn(model, x):
        return reduce(model(x)[0].square(), x)

    batches = [(torch.randn(4, n, 3),) for n in (5, 11)]
    fast = follow_steps(Named(pooled()), loss_fn, batches, accumulate=2, buckets=TIME)
    assert fast.stats.compiles == 1


@pytest.mark.slow
def test_a_language_model_with_accumulation_and_recomputed_blocks():
    options = {"accumulate": 2, "remat": True, "buckets": "auto"}
    fast = follow_steps(causal().train(), language_loss, texts(5, 9, rows=4), **options)
    assert fast.stats.compiles == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_step_on_a_mesh_takes_a_batch_that_does_not_divide(kind):
    options = {"mesh": jax.make_mesh((4,), ("data",)), "sharding": "fsdp", "buckets": "auto"}
    batches = [*texts(9, rows=3), *texts(14, rows=4), *texts(11, rows=2)]
    assert follow_steps(causal(kind).train(), language_loss, batches, **options).stats.compiles == 1


@torch.no_grad()
def test_a_call_on_a_mesh():
    options = {"mesh": jax.make_mesh((4,), ("data",)), "buckets": {"x": {0: "batch", 1: "time"}}}
    fast, reference = pair(Named(pooled()), **options)
    for shape in ((3, 5), (2, 16)):
        agree(fast, reference, torch.randn(*shape, 3))
    assert fast.stats.compiles == 1


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_fused_attention_takes_the_true_lengths(attention, platform, operators):
    model = causal(num_hidden_layers=1).train()
    model.set_attn_implementation(attention)
    with attention_of(platform):
        fast = follow_steps(model, language_loss, texts(5, 11), buckets="auto")
    assert fast.stats.compiles == 1 and "fused_attention" in operators
    assert "_softmax.default" not in operators


@pytest.mark.slow
@pytest.mark.parametrize("target", ACCELERATORS)
def test_with_the_rules_and_types_of_an_accelerator(target):
    with running_as(target):
        follow_steps(
            causal(num_hidden_layers=1).train(), language_loss, texts(5, 11), buckets="auto"
        )


@pytest.mark.slow
def test_a_pure_function_and_its_gradient():
    model = Named(pooled())
    fast = tb.JittableModule(copy.deepcopy(model), buckets=TIME)
    apply, params, buffers = tb.to_jax(fast)
    for length in (5, 9):
        x = torch.randn(2, length, 3)
        same(tuple(map(as_torch, apply(params, buffers, x.numpy())[0])), model(x))
        found = jax.grad(lambda params, x=x: total(apply(params, buffers, x.numpy())[0]))(params)
        model.zero_grad()
        total(model(x)).backward()
        same({name: as_torch(found[name]) for name in grads(model)}, grads(model), atol=1e-4)
    assert fast.stats.traces == 2


def test_under_jit_a_size_may_depend_on_values_if_no_result_has_it():
    model = Lambda(lambda self, x: self.head(x[x[:, 0] > 0]).mean(0), head=nn.Linear(3, 2))
    apply, params, buffers = tb.to_jax(model)
    slopes = jax.jit(jax.grad(lambda params, x: apply(params, buffers, x)[0].sum()))
    for x in torch.randn(3, 20, 3):
        model.zero_grad()
        model(x).sum().backward()
        same(as_torch(slopes(params, x.numpy())["head.weight"]), model.head.weight.grad)
    apply, *state = tb.to_jax(Lambda(lambda self, x: x[x > 0]))
    with pytest.raises(tb.BridgeError, match=r"test_drivers\.py.*cannot return"):
        jax.jit(apply)(*state, np.ones(4, np.float32))


@pytest.mark.slow
def test_generate_shows_a_hook_the_true_last_token():
    model, push = causal(num_hidden_layers=1), torch.randn(16)
    model.model.layers[0].register_forward_hook(
        lambda _, __, hidden: torch.cat([hidden[:, :-1], hidden[:, -1:] + push], 1)
    )
    fast, options = (
        tb.JittableModule(model),
        {"output_logits": True, "return_dict_in_generate": True},
    )
    for length in (3, 20):
        given = prompts(length, 2) | options | {"max_new_tokens": 2}
        same(fast.generate(**given).logits, model.generate(**given).logits, atol=1e-4)
    assert fast.stats.compiles == 2  # The prompt's and the loop's.


@pytest.mark.slow
@torch.no_grad()
def test_a_loop_over_a_growing_cache_needs_few_programs():
    model = causal(num_hidden_layers=1)
    fast, ids = tb.JittableModule(model), prompts(17)["input_ids"]
    caches = [model(ids).cache for _ in range(2)]
    for token in torch.randint(1, 60, (12, 1, 1)):
        same(fast(token, cache=caches[0]).logits, model(token, cache=caches[1]).logits, atol=1e-4)
    assert fast.stats.compiles == 3


@pytest.mark.slow
def test_state_is_as_in_eager_after_training_on_any_size():
    layers = nn.Conv1d(3, 4, 3, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    fast, reference = pair(Named(nn.Sequential(*layers)), buckets={"x": {0: [4], 2: [24]}})
    for rows, length in ((3, 17), (2, 24)):
        x = torch.randn(rows, 3, length)
        for model in (fast, reference):
            model(x).square().sum().backward()
    same(grads(fast), grads(reference), atol=1e-3)
    same_state(fast, reference)
    assert fast.stats.traces == 1
