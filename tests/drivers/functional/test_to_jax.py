"""to_jax under JAX's transformations, against eager PyTorch."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, as_torch, mlp, same
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from training_models import gpt2

from torch_bridge import BridgeError, BridgeWarning, to_jax


def array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def same_gradients(gradients, model):
    assert set(gradients) == set(dict(model.named_parameters()))
    for name, parameter in model.named_parameters():
        want = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        same(as_torch(gradients[name]), want, where=name)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_tied_gpt2_under_jit_and_grad(x64):
    model, ids = gpt2(), torch.randint(64, (2, 6))
    want = model(ids, labels=ids)
    want.loss.backward()
    with jax.enable_x64(x64):
        apply, params, buffers = to_jax(model)

        def loss(params, ids):
            out, _ = apply(params, buffers, ids, labels=ids)
            return out.loss, out

        gradients, out = jax.jit(jax.grad(loss, has_aux=True))(params, array(ids))
    assert "lm_head.weight" not in params and type(out) is type(want)
    same(as_torch(out.logits), want.logits)
    assert out["logits"] is out.logits
    same_gradients(gradients, model)


def test_a_cache_passes_into_and_out_of_jit():
    model, ids = gpt2(), torch.randint(64, (2, 6))
    apply, params, buffers = to_jax(model)
    run = jax.jit(lambda ids, cache: apply(params, buffers, ids, cache=cache)[0])
    first = run(array(ids[:, :5]), None)
    second = run(array(ids[:, 5:]), first.past_key_values)
    same(as_torch(second.logits), model(ids).logits[:, 5:])
    assert second.past_key_values.layers[0].keys.shape[2] == 6


def test_vmap_gives_gradients_for_each_example():
    model, x = mlp(), torch.randn(3, 4)
    apply, params, buffers = to_jax(model)
    each = jax.vmap(jax.grad(lambda p, x: apply(p, buffers, x)[0].sum()), (None, 0))(
        params, array(x)
    )
    model(x[1]).sum().backward()
    same_gradients({name: value[1] for name, value in each.items()}, model)


def test_scan_and_checkpoint_carry_batch_norm_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    reference, batches = copy.deepcopy(model), torch.randn(3, 5, 4)
    apply, params, buffers = to_jax(model)

    def loss(params):
        def body(buffers, x):
            out, buffers = jax.checkpoint(apply)(params, buffers, x)
            return buffers, (out**3).sum()

        last, losses = jax.lax.scan(body, buffers, array(batches))
        return losses.sum(), last

    gradients, last = jax.grad(loss, has_aux=True)(params)
    sum((reference(x) ** 3).sum() for x in batches).backward()
    same_gradients(gradients, reference)
    same(as_torch(last["1.running_var"]), reference[1].running_var)
    assert last["1.num_batches_tracked"] == 3 and model[1].num_batches_tracked == 0


@pytest.mark.parametrize("manual", [True, False])
def test_on_the_explicit_axes_of_a_mesh(manual):
    model, ids = nn.Sequential(nn.Embedding(9, 4), mlp()), torch.randint(9, (8, 2))
    apply, params, buffers = to_jax(model)
    mesh = jax.make_mesh((4,), ("data",))

    def forward(params, ids):
        return apply(params, buffers, ids)[0]

    if manual:
        forward = jax.shard_map(forward, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    split = jax.device_put(array(ids), NamedSharding(mesh, P("data")))
    params = jax.device_put(params, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.grad(lambda p, ids: (forward(p, ids) ** 2).sum()))(params, split)
    model(ids).square().sum().backward()
    same_gradients(gradients, model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.5, 0.5)


def test_gradients_are_pytorchs_own():
    def forward(self, x):
        with torch.no_grad():
            scale = self.unseen(x)
        return Reversed.apply(self.seen(x)) * scale + self.seen(x).detach()

    model, x = Lambda(forward, seen=mlp(), unseen=mlp()), torch.randn(5, 4, requires_grad=True)
    apply, params, buffers = to_jax(copy.deepcopy(model).requires_grad_(False).eval())
    gradients = jax.grad(lambda p, x: apply(p, buffers, x)[0].sum(), (0, 1))(params, array(x))
    model(x).sum().backward()
    same_gradients(gradients[0], model)
    same(as_torch(gradients[1]), x.grad)


def test_complex_gradients_follow_jaxs_convention():
    weight, x = torch.randn(3, dtype=torch.cfloat), torch.randn(3, dtype=torch.cfloat)
    apply, params, buffers = to_jax(Lambda(lambda m, x: m.w * m.w * x, w=nn.Parameter(weight)))
    got = jax.grad(lambda p: apply(p, buffers, array(x))[0].imag.sum())(params)["w"]
    want = jax.grad(lambda w: (w * w * array(x)).imag.sum())(array(weight))
    same(as_torch(got), as_torch(want))


def test_dropout_needs_a_key_and_its_gradient_uses_the_same_mask():
    apply, params, buffers = to_jax(nn.Dropout(0.5))
    ones = jnp.ones(64)
    with pytest.raises(BridgeError, match=r"random numbers .* rng="):
        apply(params, buffers, ones)
    with pytest.raises(BridgeError, match="rng= takes one key"):
        apply(params, buffers, ones, rng=3)
    out, _ = apply(params, buffers, ones, rng=jax.random.key(0))
    raw = jax.random.PRNGKey(0)
    np.testing.assert_array_equal(
        jax.grad(lambda x: apply(params, buffers, x, rng=raw)[0].sum())(ones), out
    )
    assert (out != apply(params, buffers, ones, rng=jax.random.key(1))[0]).any()


def test_plain_attributes_are_inputs_and_assignments_update_them():
    def forward(self, x):
        self.total = self.total + x.sum()
        return x @ self.table + self.total

    model = Lambda(forward, table=torch.randn(100, 100), total=torch.zeros(()))
    apply, params, buffers = to_jax(model)
    x = torch.randn(100)
    assert len(jax.jit(apply).lower(params, buffers, array(x)).as_text()) < 10_000
    for _ in range(2):
        out, buffers = apply(params, buffers, array(x))
    model(x)
    same(as_torch(out), model(x))


def test_python_state_that_cannot_be_kept_is_reported():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    apply, params, buffers = to_jax(Lambda(forward, calls=0))
    with pytest.warns(BridgeWarning, match="changes 'calls'"):
        apply(params, buffers, jnp.ones(2))


def test_an_index_out_of_range_raises():
    model, bad = nn.Embedding(4, 2), jnp.array([1, 7])
    apply, params, buffers = to_jax(model)
    with pytest.raises(IndexError, match="7"):
        apply(params, buffers, bad)
    with pytest.raises(IndexError, match="7"):
        jax.grad(lambda p: apply(p, buffers, bad)[0].sum())(params)
    with pytest.raises(Exception, match=r"BridgeIndexError.*7"):
        jax.block_until_ready(jax.jit(apply)(params, buffers, bad))
    jax.block_until_ready(jax.jit(apply)(params, buffers, bad % 4))
    unchecked = to_jax(model, checks=False)[0]
    assert "callback" not in jax.jit(unchecked).lower(params, buffers, bad).as_text()


def test_clear_errors():
    model, x = mlp(), jnp.ones((2, 4))
    apply, params, buffers = to_jax(model)
    with pytest.raises(BridgeError, match=r"lacks '0\.weight'"):
        apply({}, buffers, x)
    with pytest.raises(BridgeError, match=r"shape \(8,\)"):
        apply(params | {"0.bias": jnp.ones(1)}, buffers, x)
    with pytest.raises(BridgeError, match="needs the value"):
        to_jax(Lambda(lambda m, x: x if x.sum() > 0 else -x))[0]({}, {}, x)
    with pytest.raises(BridgeError, match="32 bits"):
        to_jax(Lambda(lambda m: m.big, big=torch.tensor(2**40)))
    total = jax.jit(lambda p: apply(p, buffers, x[:1])[0].sum())
    total(params)
    model.eval()
    with pytest.raises(BridgeError, match="has changed"):
        jax.grad(total)(params)


def test_state_may_be_cast_and_labels_may_be_32_bits():
    model = Lambda(lambda m, x, y: F.cross_entropy(m.net(x), y), net=mlp())
    x, y = torch.randn(5, 4).bfloat16(), torch.randint(3, (5,))
    apply, params, buffers = to_jax(model)
    narrow = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    out, _ = apply(narrow, buffers, x, array(y))
    assert out.dtype == jnp.bfloat16
    same(as_torch(out.astype(jnp.float32)).bfloat16(), model.bfloat16()(x, y))
