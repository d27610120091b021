"""Whole models and everyday jobs, with the model and its arguments on the card."""

import copy

import jax
import optax
import pytest
import torch
from architectures import ARCHITECTURES, assert_same_output
from cuda_layers import agree_with_gradients
from helpers import Lambda, agree, mlp, needs_gpu, pair, same, same_state
from language_models import bert, causal, prompts, t5
from torch.utils._pytree import tree_map_only

import torch_bridge as tb

pytestmark = needs_gpu


def on_card(nest):
    return tree_map_only(torch.Tensor, lambda x: x.cuda(), nest)


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"transformers.NystromformerModel"}))
def test_an_architecture(name, no_grad):
    model, *inputs = ARCHITECTURES[name]()
    (fast, reference), (args, kwargs) = pair(model.cuda(), strict=True), on_card(inputs)
    assert_same_output(fast(*args, **kwargs), reference(*args, **kwargs))


@pytest.mark.parametrize("build", [causal, t5])
def test_generation(build):
    fast, reference = pair(build().cuda(), strict=True)
    batch = on_card(prompts(5, 9))
    same(*(model.generate(**batch, max_new_tokens=12) for model in (fast, reference)))


def test_lengths_that_vary(no_grad):
    fast, reference = pair(bert().cuda(), strict=True, buckets="auto")
    for length in (5, 9, 9, 13):
        batch = on_card(prompts(3, length, side="right"))
        assert_same_output(fast(**batch), reference(**batch))
    assert fast.stats.compiles == 1


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_a_loop_of_torch_optim(options):
    models = pair(torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3)).cuda(), strict=True)
    batches = torch.randn(4, 8, 4).cuda()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, **options)
        for x in batches:
            optimizer.zero_grad()
            (model(x) * x[:, :3]).mean().backward()
            optimizer.step()
    same_state(*models)


def test_a_write_through_data_is_seen(no_grad):
    model, x = mlp().cuda(), torch.randn(2, 4).cuda()
    fast = tb.JittableModule(model, strict=True)
    for _ in range(3):
        agree(fast, model, x), agree(fast, model, x)
        model[0].weight.data.mul_(2)


def test_a_break():
    def body(self, x):
        y = self.first(x)
        return self.second(y[y.detach().cpu().numpy().sum(1).argsort()])

    model = Lambda(body, first=torch.nn.Linear(4, 4), second=mlp()).cuda()
    with pytest.warns(tb.BridgeWarning, match="has a break"):
        agree_with_gradients(*pair(model), torch.randn(8, 4).cuda())


def test_a_checkpoint_resumes(tmp_path):
    model, batch = causal().cuda(), on_card(prompts(6, 6))

    def loss(model, input_ids, **_):
        return model(input_ids, labels=input_ids).loss

    wrappers = [tb.JittableModule(copy.deepcopy(model), strict=True) for _ in range(2)]
    first, second = (fast.train_step(loss, optax.adam(0.01)) for fast in wrappers)
    same(first(**batch), loss(model, **batch))
    first.save(tmp_path / "step")
    second.restore(tmp_path / "step")
    for _ in range(2):
        same(second(**batch), first(**batch))


def test_the_disk_cache(tmp_path, no_grad):
    model, x = mlp().cuda(), torch.randn(2, 4).cuda()
    for _ in range(2):
        agree(fast := tb.JittableModule(model, cache_dir=tmp_path), model, x)
    assert fast.stats.disk_hits == 1


def test_a_pure_function_under_grad():
    model, x = mlp().cuda(), torch.randn(2, 4).cuda()
    apply, params, buffers = tb.to_jax(model)
    array = jax.dlpack.from_dlpack(x)
    got = jax.jit(jax.grad(lambda params: apply(params, buffers, array)[0].sum()))(params)
    model(x).sum().backward()
    same(torch.from_dlpack(got["0.weight"]), model[0].weight.grad)
