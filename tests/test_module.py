"""The wrapper as an object: its interface, its kinds of arrays, its copies."""

import collections
import copy
import dataclasses
import inspect
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import Lambda, agree, as_torch, mlp, pair, same, same_state
from torch import nn

from torch_bridge import BridgeError, JittableModule

Halves = collections.namedtuple("Halves", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: torch.Tensor
    label: str


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.config = {"width": 4}

    def forward(self, x, scale=1):
        return self.net(x) * scale

    def encode(self, x):
        return self.net[0](x)


def test_torch_and_jax_and_numpy_callers_share_one_program():
    fast, reference = pair(mlp())
    x = torch.randn(2, 4)
    want = agree(fast, reference, x)
    same(as_torch(fast(jnp.asarray(x.numpy()))), want)
    same(as_torch(fast(x.numpy())), want)
    assert (fast.stats.traces, fast.stats.compiles) == (1, 1)
    with torch.no_grad():
        fast(x)
    assert fast.stats.compiles == 1


def test_arrays_of_32_bit_jax_and_64_bit_numpy_get_the_dtypes_that_the_model_needs():
    module = Lambda(lambda self, x, y: nn.functional.cross_entropy(self.net(x), y), net=mlp())
    x, y = np.random.default_rng(0).normal(size=(2, 4)), [0, 2]
    got = JittableModule(module, strict=True)(x, jnp.array(y))
    same(as_torch(got), module(torch.tensor(x).float(), torch.tensor(y)))


def test_containers_keep_their_types_and_order():
    def forward(self, batch, point):
        low, high = batch["halves"]
        values = collections.OrderedDict(z=Halves(high, low + 1), a=[None, {3}, low.shape])
        return values, Point(point.x * 2, point.label), low.max(0), collections.deque([low], 2)

    fast, reference = pair(Lambda(forward))
    batch, point = {"halves": Halves(torch.randn(2), torch.randn(2))}, Point(torch.ones(1), "p")
    got, want = fast(batch, point), reference(batch, point)
    same((got[0], got[2]), (want[0], want[2]))
    assert got[1] == want[1]
    assert got[3].maxlen == 2 and got[3][0] is batch["halves"].low


def test_it_replaces_a_submodule():
    parent = nn.Sequential(Encoder(), nn.BatchNorm1d(3))
    reference = copy.deepcopy(parent)
    parent[0] = JittableModule(parent[0])
    assert list(dict(parent.named_parameters())) == list(dict(reference.named_parameters()))
    update = nn.Sequential(Encoder(), nn.BatchNorm1d(3)).state_dict()
    for model in (parent, reference):
        model.load_state_dict(update)
        model.eval().double()
    assert not parent[0].training
    agree(parent, reference, torch.randn(2, 4).double())
    agree(JittableModule(parent), reference, torch.randn(2, 4).double())
    same_state(parent, reference)


def test_attributes_and_signature_are_the_models():
    model = Encoder()
    fast = JittableModule(model)
    assert fast.config is model.config and fast.net is model.net
    assert list(inspect.signature(fast.forward).parameters) == ["x", "scale"]
    fast.config = 3
    assert model.config == 3
    assert list(fast.buffers()) == []
    with pytest.raises(AttributeError, match="absent"):
        _ = fast.absent


def test_other_methods_compile_over_the_same_state():
    model = Encoder()
    fast, x = JittableModule(model), torch.randn(2, 4)
    same(fast.jittable_call("encode", x), model.encode(x))
    fast.make_jitted("encode")
    fast.load_state_dict(Encoder().state_dict())
    same(fast.encode(x), model.encode(x))
    assert fast.stats.compiles == 1
    with pytest.raises(BridgeError, match="no method 'decode'"):
        fast.make_jitted("decode")


def test_no_tensor_is_a_constant_of_the_program():
    def text(size):
        closed, table = torch.randn(size), np.arange(size, dtype=np.float32)

        def forward(self, x):
            return self.net(x) * self.plain + closed + torch.tensor(table)

        module = Lambda(forward, net=nn.Linear(4, size), plain=torch.randn(size))
        return JittableModule(module).lower(torch.randn(2, 4)).as_text()

    assert len(text(900)) == len(text(300))


def test_recompiling_is_logged_with_its_cause(caplog):
    module = Lambda(lambda self, x: x * self.gain, gain=1)
    fast = JittableModule(module)
    with caplog.at_level(logging.INFO, "torch_bridge"):
        fast(torch.ones(2))
        fast(torch.ones(3))
        module.gain = 2
        fast(torch.ones(3))
    assert "float32[2] to float32[3]" in caplog.messages[0]
    assert "'gain'" in caplog.messages[1] and "from 1 to any number" in caplog.messages[1]


def test_device_option():
    device = jax.devices()[3]
    fast, reference = pair(mlp(), device=device)
    agree(fast, reference, torch.randn(2, 4))
    assert fast.params["0.weight"].devices() == fast(jnp.ones((2, 4))).devices() == {device}
    assert pickle.loads(pickle.dumps(fast)).params["0.bias"].devices() == {device}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"extra_jit_args": {"donate": 0}}, "does not take"),
        ({"extra_jit_args": {"donate_argnums": "params"}}, "positions"),
        ({"kernels": "fast"}, "not one of"),
        ({"sharding": "fsdp"}, "mesh="),
        ({"max_variants": 0}, "positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(BridgeError, match=message):
        JittableModule(mlp(), **options)


def test_only_modules_are_wrapped():
    with pytest.raises(BridgeError, match="not function"):
        JittableModule(lambda x: x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone):
    fast, reference = pair(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), write_back=False)
    agree(fast, reference, torch.randn(5, 4))
    twin, twin_reference = clone(fast), copy.deepcopy(reference)
    agree(twin, twin_reference, torch.randn(5, 4))
    same_state(twin, twin_reference)
    same_state(fast, reference)


# The options of a wrapper, as the release de5771a pickled them.
OLD_OPTIONS = (
    b"ccopy_reg\n_reconstructor\n(ctorch_bridge.options\nOptions\nc__builtin__\nobject\nNtR(d"
    b"Vextra_jit_args\n(dsVdedup_parameters\nI01\nsVdevice\nVcpu\nsVmesh\nNsVsharding\nNs"
    b"Vwrite_back\nI01\nsVchecks\nI00\nsVstrict\nI00\nsVmax_variants\nI5\nsVbuckets\nNs"
    b"Vkernels\nVauto\nsVprecision\nNsVcache_dir\nNsb"
)


@pytest.mark.parametrize("home", [b"module", b"interop"])
def test_a_wrapper_that_the_first_release_pickled_works(home):
    model = mlp()
    wrapper = b"\x80\x02ctorch_bridge.%s\nJittableModule\n)\x81" % home
    state = b"(" + pickle.dumps(model, 2)[2:-1] + OLD_OPTIONS + b"]t"
    fast = pickle.loads(wrapper + state + b"b.")
    agree(fast, model, torch.randn(2, 4))
    agree(copy.deepcopy(fast), model, torch.randn(2, 4))
    assert fast._core.options.max_variants == 5


def test_threads_lose_no_update_and_may_use_the_original_meanwhile():
    def forward(self, x):
        self.count.add_(1)
        return self.net(x)

    module = Lambda(forward, net=mlp(), count=nn.Buffer(torch.zeros(())))
    fast = JittableModule(module)

    def work(size):
        for _ in range(10):
            x = torch.ones(size, 4)
            same(fast(x), module.net(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 1, 2, 3]))
    assert module.count == 40


def test_importing_is_light_and_wrapping_changes_no_setting():
    program = """
import sys, torch_bridge
assert not {"torch", "jax", "torchax", "transformers"} & set(sys.modules)
import jax, torch
def settings():
    return dict(jax.config.values), torch.get_default_dtype(), torch.get_rng_state().tolist()
model = torch.nn.Linear(2, 2).double()
before = settings()
torch_bridge.JittableModule(model)(torch.ones(2).double())
assert settings() == before
assert not {"torchax", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


CHANGES = {
    "shape": lambda m, x, y: ((x[:1], y[:1]), {}),
    "dtype": lambda m, x, y: ((x, y.int()), {}),
    "one tensor twice": lambda m, x, y: ((x, x), {}),
    "keywords": lambda m, x, y: ((), {"y": x, "x": y}),
    "number": lambda m, x, y: ((x, 2.0), {}),
    "negated view": lambda m, x, y: ((x, y._neg_view()), {}),
    "weight": lambda m, x, y: (m.net[0].weight.data.mul_(2), ((x, y), {}))[1],
    "prepared weight": lambda m, x, y: (m.scale.data.mul_(2), ((x, y), {}))[1],
    "attribute": lambda m, x, y: (m.net.__setitem__(1, nn.ReLU()), ((x, y), {}))[1],
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_call_after_many_equal_ones_sees_each_change(change):
    def body(m, x, y):
        return {"sum": m.net(x).sum() * m.scale.exp() - y, "same": x is y}

    module = Lambda(body, net=mlp(), scale=nn.Parameter(torch.ones(4)))
    fast, x, y = JittableModule(module), torch.randn(2, 4), torch.randn(2, 4)
    for _ in range(3):
        same(fast(x, y), module(x, y))
    assert "forward" in fast._core.store.bound  # The next call may take the shortcut.
    args, kwargs = CHANGES[change](module, x, y)
    same(fast(*args, **kwargs), module(*args, **kwargs))
