"""A model's tensor subclasses are traced through their parts, in every driver."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch
from every_driver import DRIVERS, WORDS, Tiny
from helpers import Lambda, agree, as_torch, grads, mlp, pair, same
from jax.sharding import PartitionSpec as P
from quantised import Steps, quantised, steps_of
from safetensors.torch import save_file
from torch import nn

import torch_bridge as tb
from torch_bridge import BridgeError, BridgeWarning, JittableModule


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def test_the_parts_are_the_state():
    fast, reference = pair(quantised(mlp()), strict=True)
    agree(fast, reference, torch.randn(5, 4))
    assert list(fast.params)[:3] == ["0.weight.steps", "0.weight.scale", "0.bias"]
    assert fast.params["0.weight.steps"].dtype == np.int8
    assert type(fast.state_dict()["0.weight"]) is Steps


CHANGES = {
    "a part in place": lambda m: m[0].weight.steps.neg_(),
    "a part through data": lambda m: m[0].weight.scale.data.mul_(2),
    "a part replaced": lambda m: setattr(m[0].weight, "scale", m[0].weight.scale * 3),
    "the whole in place": lambda m: m[0].weight.mul_(0.5),
    "the whole replaced": lambda m: setattr(m[0], "weight", frozen(steps_of(torch.eye(8, 4) + 1))),
    "swapped": lambda m: torch.utils.swap_tensors(
        m[0].weight, frozen(steps_of(torch.eye(8, 4) - 2))
    ),
    "loaded": lambda m: m.load_state_dict({"2.weight": steps_of(torch.ones(3, 8))}, strict=False),
    "an attribute": lambda m: setattr(m[0].weight, "gain", 4.0),
    "made plain": lambda m: setattr(m[0], "weight", frozen(torch.ones(8, 4))),
}


def test_changes_are_followed(no_grad, monkeypatch):
    model, x = quantised(mlp()), torch.randn(5, 4)
    fast = JittableModule(model, strict=True)
    before = agree(fast, model, x)
    changes = {"the class": lambda m: monkeypatch.setattr(Steps, "gain", 0.5), **CHANGES}
    for name, change in changes.items():
        fast(x)
        change(model)
        now = fast(x)
        same(now, model(x), where=name)
        assert not torch.equal(before, now), name
        before = now
    assert fast.stats.traces <= 5
    agree(fast.double(), model, x.double())


def test_gradients_pass_through_and_reach_a_weight_that_asks():
    model = quantised(mlp())
    model[2].weight.requires_grad_()
    fast, reference = pair(model, strict=True)
    xs = [torch.ones(5, 4, requires_grad=True) for _ in range(2)]
    for module, x in zip((fast, reference), xs):
        module(x).square().sum().backward()
    same((grads(model), xs[0].grad), (grads(reference), xs[1].grad))
    assert model[2].weight.grad is not None and model[0].weight.grad is None
    with pytest.raises(BridgeError, match=r"2\.weight is a tensor subclass.*Freeze"):
        fast.train_step(lambda m, x: m(x).sum(), optax.sgd(0.1))(x)


@pytest.mark.slow
def test_a_part_that_requires_a_gradient_is_no_parameter():
    model = quantised(mlp())
    scale = model[0].weight.scale.requires_grad_().clone()
    fast = JittableModule(model)
    fast.train_step(lambda m, x: m(x).sum(), optax.adamw(0.1, weight_decay=1))(torch.ones(2, 4))
    fast.write_back()
    same(model[0].weight.scale, scale, rtol=0, atol=0)


def test_a_write_in_forward_and_a_subclass_that_forward_makes(no_grad):
    def body(m, x):
        m.weight.mul_(0.5)
        made = Steps(m.weight.steps, x[:, :1].abs())
        return nn.functional.linear(steps_of(x) + made, m.weight)

    fast, reference = pair(Lambda(body, weight=steps_of(torch.randn(4, 4))), strict=True)
    for _ in range(3):
        agree(fast, reference, torch.randn(4, 4))
    same(fast.weight.scale, reference.weight.scale)


def test_parts_of_parts_and_ties(no_grad):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    inner = steps_of(torch.randn(4, 4))
    model[0].weight = model[1].weight = frozen(Steps(inner, torch.rand(4, 1)))
    fast = JittableModule(model, strict=True)
    agree(fast, model, torch.randn(2, 4))
    assert "0.weight.steps.steps" in fast.params and "1.weight.scale" not in fast.params


def test_arguments_and_results(no_grad, monkeypatch):
    def body(m, x, given):
        given.mul_(2)
        m.kept = steps_of(x + given)
        return m.kept, given, m.weight, steps_of(m.weight + given)

    weight, given = steps_of(torch.randn(4, 4)), steps_of(torch.randn(4, 4))
    fast, reference = pair(Lambda(body, weight=weight, kept=weight.clone()), strict=True)
    twin = given.clone()
    for gain in (1.0, 1.0, 3.0):
        monkeypatch.setattr(Steps, "gain", gain)
        x = torch.randn(4, 4)
        got, want = fast(x, given), reference(x, twin)
        assert got[0] is fast.kept and got[1] is given
        same([(type(t), t.steps, t.scale) for t in got], [(Steps, t.steps, t.scale) for t in want])
    assert fast.stats.traces == 2


@pytest.mark.slow
def test_the_class_of_an_argument_is_followed(no_grad, monkeypatch):
    fast, reference = pair(mlp(), strict=True)
    for rows, gain in enumerate((1.0, 2.0, 2.0, 2.0), 3):
        monkeypatch.setattr(Steps, "gain", gain)
        agree(fast, reference, steps_of(torch.randn(max(rows, 4), 4)))


def test_where_arguments_and_results_are_refused(tmp_path):
    x, refusal = torch.randn(4, 4), "only a plain call with tensors"
    with pytest.raises(BridgeError, match="Steps that requires a gradient"):
        JittableModule(mlp(), strict=True)(steps_of(x).requires_grad_())
    returning = JittableModule(Lambda(lambda m, x: steps_of(x)))
    with pytest.raises(BridgeError, match=refusal):
        returning(x.numpy())
    with pytest.raises(BridgeError, match=refusal):
        returning.export(tmp_path / "result", (x,))
    with pytest.raises(BridgeError, match=refusal):
        JittableModule(mlp()).export(tmp_path / "argument", (steps_of(x),))
    with pytest.raises(BridgeError, match=refusal):
        JittableModule(Lambda(lambda m, x: m.w, w=steps_of(x))).export(tmp_path / "state", (x,))
    step = JittableModule(mlp()).train_step(lambda m, x: m(x).sum(), optax.sgd(1), accumulate=2)
    with pytest.raises(BridgeError, match="cannot be cut"):
        step(steps_of(x))


FACTOR = torch.tensor([2.0])


class ReadsAbove(Steps):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result * FACTOR.tolist()[0] if func is nn.functional.linear else result


class ReadsBelow(Steps):
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return result * FACTOR.tolist()[0] if func is torch.ops.aten.t.default else result


@pytest.mark.parametrize("kind", [ReadsAbove, ReadsBelow])
@pytest.mark.slow
def test_a_value_that_the_subclass_reads_is_guarded(kind, no_grad):
    weight = kind(torch.ones(4, 4, dtype=torch.int8), torch.rand(4, 1))
    model = Lambda(lambda m, x: nn.functional.linear(x, m.weight), weight=weight)
    fast = JittableModule(model)
    for _ in range(2):
        agree(fast, model, torch.randn(2, 4))
        FACTOR.neg_()
    assert fast.stats.guard_failures == 1


class SetsData(Steps):
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        args[0].scale.data = args[0].scale * 2
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_a_subclass_that_sets_data_is_refused(no_grad):
    weight = SetsData(torch.ones(4, 4, dtype=torch.int8), torch.rand(4, 1))
    fast = JittableModule(Lambda(lambda m, x: m.weight + x, weight=weight), strict=True)
    with pytest.raises(BridgeError, match=r"sets \.data"):
        fast(torch.ones(4))


class Opaque(torch.Tensor):
    """It has no `__tensor_flatten__`."""


def _sets_a_part(m, x):
    first = x @ m.weight
    m.weight.scale = m.weight.scale * 2
    return first + x @ m.weight


def _sets_data(m, x):
    m.weight.data = steps_of(x)
    return x @ m.weight


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (_sets_a_part, "sets an attribute of a Steps"),
        (_sets_data, "runs in eager"),
        (lambda m, x: x @ m.weight.requires_grad_(), "changes the form of a Steps"),
        (lambda m, x: (x @ m.opaque).as_subclass(torch.Tensor), "Opaque is a tensor subclass"),
    ],
)
def test_what_cannot_be_followed_runs_eagerly(body, reason, no_grad):
    members = {"weight": steps_of(torch.randn(4, 4)), "opaque": torch.eye(4).as_subclass(Opaque)}
    twin = members | {"weight": members["weight"].clone()}
    fast, reference, x = JittableModule(Lambda(body, **members)), Lambda(body, **twin), torch.eye(4)
    with pytest.warns(BridgeWarning, match=reason):
        got = fast(x)
    same(got[0] + 0, reference(x)[0] + 0)
    same(fast.weight.scale, reference.weight.scale)


@pytest.mark.slow
@pytest.mark.parametrize("driver", DRIVERS)
def test_every_driver(driver, tmp_path):
    model = quantised(Tiny())
    reference, run = copy.deepcopy(model), driver(model, tmp_path, strict=True)
    for _ in range(2):
        ids = torch.randint(WORDS, (2, 5))
        same(run(ids), run.eager(reference, ids))
    assert run.state["head.weight.steps"].dtype == np.int8 and "head.weight" not in run.state


def test_assigned_parts(no_grad):
    model, x = quantised(mlp()), torch.randn(5, 4)
    fast, reference = pair(model, strict=True)
    reference[0].weight.steps.neg_()
    new = {"0.weight.steps": -fast.params["0.weight.steps"]}
    same(as_torch(fast.functional_call("forward", new, {}, x.numpy())), reference(x))
    fast.params = new
    agree(fast, reference, x)
    same(fast.state_dict()["0.weight"].steps, reference[0].weight.steps)
    fast.write_back()
    same(model(x), reference(x))


def test_parts_on_the_meta_device_take_values(no_grad):
    reference, x = quantised(mlp()), torch.randn(5, 4)
    with torch.device("meta"):
        model = quantised(mlp())
    fast = JittableModule(model)
    fast.params = JittableModule(reference).params
    agree(fast, reference, x)
    fast.write_back()
    same(model(x), reference(x))


@pytest.mark.slow
def test_jaxs_transformations():
    model, xs = quantised(mlp()), torch.randn(2, 5, 4, requires_grad=True)
    model[2].weight.requires_grad_()
    apply, params, buffers = tb.to_jax(model)
    assert not buffers
    gradient = jax.vmap(jax.grad(lambda x: apply(params, buffers, x)[0].sum()))
    same(as_torch(gradient(xs.detach().numpy())), torch.autograd.grad(model(xs).sum(), xs)[0])


@pytest.mark.parametrize(
    ("sharding", "steps", "scale"),
    [
        ({"0.weight": P("model", None), "2.weight": P(None, "model")}, (4, 4), (4, 1)),
        ({"0.weight": P(None, "model")}, (8, 2), (8, 1)),
        ({"0.weight.steps": P("model")}, (4, 4), (8, 1)),
        pytest.param("fsdp", (4, 4), (4, 1), marks=pytest.mark.slow),
        pytest.param("auto", (4, 4), (8, 1), marks=pytest.mark.slow),
    ],
)
def test_a_mesh_splits_the_parts(sharding, steps, scale, no_grad):
    mesh = jax.make_mesh((2,), ("model",))
    fast, reference = pair(quantised(mlp()), mesh=mesh, sharding=sharding)
    agree(fast, reference, torch.randn(6, 4))
    parts = (fast.params[f"0.weight.{name}"] for name in ("steps", "scale"))
    assert [part.addressable_shards[0].data.shape for part in parts] == [steps, scale]


def test_verify():
    assert tb.verify(quantised(mlp()), torch.randn(5, 4))


def test_load_safetensors_is_refused(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(BridgeError, match=r"'0\.weight' is a tensor subclass"):
        JittableModule(quantised(mlp())).load_safetensors(tmp_path)
