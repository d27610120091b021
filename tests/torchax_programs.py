"""Programs of torchax's users, with our import. test_interop.py runs them in their own process."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import Lambda, as_torch, mlp, same
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule, extract_jax
from torch_bridge.interop import import_torchax
from torch_bridge.xla.executable import Executable

torchax = import_torchax()
env, interop = torchax.default_env(), torchax.interop


@pytest.fixture(params=["enabled", "disabled"])
def either_mode(request):
    with env if request.param == "enabled" else contextlib.nullcontext():
        depth = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        yield
        assert depth == (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack())


def plain_copy(module):
    with torch.utils._mode_utils.no_dispatch(), torch._C.DisableTorchFunction():
        return copy.deepcopy(module)


def moved(value):
    value = value.clone() if isinstance(value, torch.Tensor) else plain_copy(value)
    with env:
        return value.to("jax")


def agrees(got, want):
    assert type(got) is torchax.tensor.Tensor
    np.testing.assert_allclose(got.jax(), want.detach().numpy(), rtol=1e-4, atol=1e-5)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
        self.order = nn.Buffer(torch.tensor([[2, 0, 1]]))

    def encode(self, ids, scale=1):
        positions = torch.arange(3, device=ids.device)
        return self.embed(ids.gather(1, self.order) + positions) * scale

    def forward(self, ids, squash=False):
        logits = self.head(self.encode(ids))
        return {"logits": logits.tanh() if squash else logits, "best": logits.argmax(-1)}


IDS = torch.tensor([[1, 5, 3]])


def test_a_moved_module_has_the_entries_and_the_results_of_torchax(either_mode):
    reference = Encoder()
    reference.head.bias.requires_grad_(False)
    model = moved(reference)
    ours, theirs = JittableModule(model), interop.JittableModule(model)
    assert isinstance(ours, JittableModule)
    for got, want in ((ours.params, theirs.params), (ours.buffers, theirs.buffers)):
        assert got.keys() == want.keys() and all(got[name] is want[name] for name in want)
    for _ in range(2):
        got, want = ours(moved(IDS)), reference(IDS)
        agrees(got["logits"], want["logits"]), agrees(got["best"], want["best"])
    assert got["best"].dtype == theirs(moved(IDS))["best"].dtype
    assert (ours.stats.compiles, ours.stats.eager_calls) == (1, 0)


def test_tensors_pass_in_and_out_without_a_copy(monkeypatch):
    seen, run = [], Executable.run

    def watched(self, arrays, *more):
        outputs = run(self, arrays, *more)
        seen.extend([*arrays, *outputs])
        return outputs

    monkeypatch.setattr(Executable, "run", watched)
    model, x = moved(mlp()), moved(torch.randn(2, 4))
    result = JittableModule(model)(x)
    addresses = {array.unsafe_buffer_pointer() for array in seen}
    for tensor in (x, result, *model.parameters()):
        assert tensor.jax().unsafe_buffer_pointer() in addresses


def test_methods_and_functional_calls(either_mode):
    reference, ids = Encoder(), moved(IDS)
    fast = JittableModule(moved(reference))
    fast.make_jitted("encode")
    agrees(fast.encode(ids, scale=2), reference.encode(IDS, 2))
    with env:
        doubled = {name: tensor * 2 for name, tensor in fast.params.items()}
    want = reference.encode(IDS) * 2
    agrees(fast.functional_call("encode", doubled, fast.buffers, ids), want)
    agrees(fast.functional_call(lambda m, i: m.encode(i) + 1, doubled, fast.buffers, ids), want + 1)
    assert fast.functional_call(lambda m, n: n + 1, fast.params, fast.buffers, 1) == 2
    fast.params = doubled
    agrees(fast.jittable_call("encode", ids), want)


def test_static_arguments_and_numbers_that_change():
    reference, ids = Encoder(), moved(IDS)
    fast = JittableModule(moved(reference), {"static_argnames": ("squash",)})
    for squash in (True, False):
        agrees(fast(ids, squash=squash)["logits"], reference(IDS, squash)["logits"])
    for step in range(20):
        agrees(fast.jittable_call("encode", ids, step / 4), reference.encode(IDS, step / 4))
    assert fast.stats.compiles == 4
    repeat = JittableModule(
        moved(Lambda(lambda m, x, n: x.repeat(n, 1), w=mlp())), {"static_argnums": 3}
    )
    for count in (1, 2):
        agrees(repeat(ids, count), IDS.repeat(count, 1))


def test_donation_with_tied_weights(either_mode):
    reference, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    model = moved(reference)
    for module in (reference, model):
        module[1].weight = module[0].weight
    assert len(JittableModule(model, dedup_parameters=False).params) == 4
    fast = JittableModule(model, extra_jit_args={"donate_argnums": (0, 2)})
    assert list(fast.params) == ["0.weight", "0.bias", "1.bias"]
    for _ in range(2):
        given = interop.torch_view(jnp.array(x.numpy()))
        agrees(fast(given), reference(x))
        assert given.jax().is_deleted()


def test_follows_the_module_and_updates_its_buffers():
    reference, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4)
    model = moved(reference)
    fast, snapshot = JittableModule(model), model[1].running_var.jax()
    for training in (True, True, False):
        agrees(fast.train(training)(moved(x)), reference.train(training)(x))
    for name, buffer in reference.named_buffers():
        agrees(model.get_buffer(name), buffer)
    assert (snapshot == 1).all()
    reference[0].bias = nn.Parameter(torch.ones(4))
    with env:
        model[0].bias = nn.Parameter(torch.ones(4, device="jax"))
        model[0].weight.apply_jax_(jnp.negative)
    reference[0].weight.data.neg_()
    agrees(fast(moved(x)), reference(x))


def test_an_ordinary_module_among_torchax_tensors(either_mode):
    model, x = mlp(), torch.randn(2, 4)
    fast = JittableModule(model)
    agrees(fast(moved(x)), model(x))
    assert np.allclose(fast(x).detach().numpy(), model(x).detach().numpy(), atol=1e-6)
    agrees(fast.functional_call("forward", interop.torch_view(fast.params), {}, moved(x)), model(x))
    assert not fast.stats.eager_calls


def test_code_that_names_the_jax_device():
    def body(self, x):
        return self.inner(x[:1]) + torch.ones(3, device="jax") + torch.ones(3).to("jax")

    inner, x = mlp(), torch.randn(2, 4)
    with env:
        view = moved(x)[1:]
        agrees(JittableModule(moved(Lambda(body, inner=inner)))(view), inner(x[1:]) + 2)


def test_inside_the_transformations_of_torchax(either_mode):
    reference = Encoder()
    fast, ids = JittableModule(moved(reference)), moved(IDS)
    forward = interop.jax_jit(functools.partial(fast.functional_call, "forward"))
    agrees(forward(fast.params, fast.buffers, ids)["logits"], reference(IDS)["logits"])

    def loss(params, buffers, ids):
        return fast.functional_call("forward", params, buffers, ids)["logits"].sum()

    _, gradients = interop.jax_jit(interop.jax_value_and_grad(loss))(fast.params, fast.buffers, ids)
    reference(IDS)["logits"].sum().backward()
    for name, parameter in reference.named_parameters():
        agrees(gradients[name], parameter.grad)


def test_dropout_under_jit_takes_a_key_or_warns():
    states, function = extract_jax(nn.Sequential(nn.Linear(4, 64), nn.Dropout()))
    x, jitted = jnp.ones((1, 4)), jax.jit(function)
    first, second = (jitted(states, (x,), {"rng": jax.random.key(n)}) for n in range(2))
    assert (first == 0).any() and (first != second).any()
    with pytest.warns(BridgeWarning, match="repeats the same"):
        assert (jitted(states, (x,)) == 0).any()


def test_sharded_parameters_stay_sharded():
    reference, x = nn.Linear(4, 8), torch.randn(2, 4)
    fast = JittableModule(moved(reference))
    rows = NamedSharding(Mesh(jax.devices()[:2], "model"), PartitionSpec("model"))
    fast.params = {n: tensor.apply_jax(jax.device_put, rows) for n, tensor in fast.params.items()}
    result = fast(interop.torch_view(jnp.array(x.numpy())))
    agrees(result, reference(x))
    assert len(result.jax().devices()) == 2


@pytest.mark.parametrize("prepare", [copy.deepcopy, moved])
def test_extract_jax(prepare):
    reference, ids = Encoder(), jnp.array(IDS.numpy())
    states, function = extract_jax(prepare(reference))
    theirs, _ = torchax.extract_jax(reference)
    assert jax.tree.map(jax.typeof, states) == jax.tree.map(jax.typeof, theirs)
    want = reference(IDS, True)["logits"]
    same(as_torch(function(states, (ids,), {"squash": True})["logits"]), want)
    with env:
        result = jax.jit(function)(states, (ids,))
    same(as_torch(result["logits"]), reference(IDS)["logits"])


def test_bad_state_is_refused_and_the_wrapper_stays_usable():
    reference, x = mlp(), torch.randn(2, 4)
    fast = JittableModule(moved(reference))
    with pytest.raises(BridgeError, match=r"no entry for '0\.weight'"):
        fast.functional_call("forward", {}, {}, moved(x))
    with pytest.raises(BridgeError, match="has no tensor 'typo'"):
        fast.functional_call("forward", fast.params, {"typo": moved(x)}, moved(x))
    with pytest.raises(BridgeError, match="has no method 'decode'"):
        fast.jittable_call("decode", moved(x))
    agrees(fast(moved(x)), reference(x))


def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    reference = transformers.LlamaForCausalLM(config).eval()
    fast, want = JittableModule(moved(reference)), reference(IDS)
    with env:
        got = fast(moved(IDS))
        following = fast(moved(IDS), past_key_values=got.past_key_values)
    agrees(got.logits, want.logits)
    agrees(following.logits, reference(IDS, past_key_values=want.past_key_values).logits)
