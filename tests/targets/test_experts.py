"""Each platform's grouped product equals eager's, forward and backward, for any routing."""

import re

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, as_torch, same
from jax.sharding import PartitionSpec
from other_targets import ACCELERATORS, absent_tpu, running_as, wrapped
from torch import nn

from torch_bridge import BridgeError, JittableModule, to_jax

ROWS = 80
ROUTINGS = [20, 40, 60, 80], [0, 75, 75, 80], [3, 3, 50, 51], [0, 0, 0, 0]


def _two_layers(x, up, down, ends):
    hidden = F.grouped_mm(x, up.mT, offs=ends)
    return F.grouped_mm(hidden, down, offs=ends)


def _by_hand(x, up, down, ends):
    """Eager leaves the rows after the last group as it finds them."""
    parts = x.float().tensor_split(ends.tolist())
    rows = [
        (part @ a.float().T).to(x.dtype).float() @ b.float() for part, a, b in zip(parts, up, down)
    ]
    return torch.cat([*rows, torch.zeros_like(parts[-1])]).to(x.dtype)


def _with_gradients(function, inputs, ends):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs, torch.tensor(ends, dtype=torch.int32))
    return result, torch.autograd.grad(result, inputs, torch.ones_like(result) / 8)


def _check(name, dtype, **options):
    inputs = [(torch.randn(s) / 4).to(dtype) for s in [(ROWS, 40), (4, 72, 40), (4, 72, 40)]]
    with running_as(name):
        fast = wrapped(_two_layers, strict=True, **options)
    for ends in ROUTINGS:
        inputs[0][ends[-1] :] = torch.nan  # Rows in no group have no effect.
        same(_with_gradients(fast, inputs, ends), _with_gradients(_by_hand, inputs, ends))
    with pytest.raises(BridgeError, match="offsets"):
        _with_gradients(fast, inputs, [50, -9, 999, 60])
    assert fast.stats.traces == 1


@pytest.mark.slow
def test_any_routing_on_a_gpu():
    _check("cuda", torch.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("devices", [1, 3, 4])
@pytest.mark.parametrize("name", ACCELERATORS)
def test_every_dtype_and_mesh(name, devices, dtype):
    mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
    _check(name, dtype, mesh=mesh if devices > 1 else None)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["cpu", *ACCELERATORS])
def test_inside_a_callers_vmap_and_shard_map(name):
    weights = {name: nn.Parameter(torch.randn(4, 16, 8) / 4) for name in ("up", "down")}
    with running_as(name):
        model = Lambda(lambda m, x, ends: _two_layers(x, m.up, m.down, ends), **weights)
        apply, params, buffers = to_jax(model, checks=False)
    x, ends = torch.randn(2, ROWS, 8), torch.tensor(ROUTINGS[:2], dtype=torch.int32)
    sum(model(*batch).tanh().sum() for batch in zip(x, ends)).backward()

    def gradient(params, x, ends):
        return jax.grad(lambda p: jax.lax.tanh(apply(p, buffers, x, ends)[0]).sum())(params)["up"]

    split = jax.shard_map(
        lambda params, x, ends: gradient(params, x[0], ends[0]),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("data",)),
        in_specs=(PartitionSpec(), PartitionSpec("data"), PartitionSpec("data")),
        out_specs=PartitionSpec(),
    )
    arrays = params, x.numpy(), ends.numpy()
    for got in jax.vmap(gradient, (None, 0, 0))(*arrays).sum(0), jax.jit(split)(*arrays):
        same(as_torch(got) / ROWS, model.up.grad / ROWS)


@pytest.mark.slow
def test_any_routing_on_a_mesh_of_tpus():
    _check("tpu", torch.float32, mesh=jax.make_mesh((2, 4), ("data", "more")))


def _by_expert(shape, axes=("data", "model")):
    return {"mesh": jax.make_mesh(shape, axes), "sharding": "auto"}


@pytest.mark.slow
def test_any_routing_with_experts_on_their_own_devices():
    _check("cpu", torch.float32, **_by_expert((3, 2)))  # The rows do not divide.


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 2), ("data", "model")),
        ((4,), ("model",)),
        ((1, 2), ("data", "model")),
        ((2, 2, 2), ("data", "model", "more")),
        ((1, 8), ("data", "model")),  # More devices than experts.
    ],
)
@pytest.mark.parametrize("name", ["cpu", *ACCELERATORS])
def test_every_way_with_experts_on_their_own_devices(name, shape, axes, dtype):
    _check(name, dtype, **_by_expert(shape, axes))


@pytest.mark.parametrize(
    "name",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.sweep)],
)
def test_a_step_never_holds_all_experts_on_one_device(name):
    weights = {name: nn.Parameter(torch.zeros(6, 72, 40)) for name in ("up", "down")}
    model = Lambda(lambda m, x, ends: _two_layers(x, m.up, m.down, ends), **weights)
    with running_as(name):
        fast = JittableModule(model, **_by_expert((2, 2)))
    step = fast.train_step(lambda m, *batch: m(*batch).square().sum(), optax.sgd(0.1))
    text = step.compile(torch.ones(ROWS, 40), torch.arange(6, dtype=torch.int32)).as_text()
    assert set(re.findall(r"f32\[(\d+),(?:72|36),(?:40|20)\]", text)) - {"1"} == {"3"}
    exchanged = re.findall(r"= f32\[([\d,]+),(?:72|40)\]\S* all-gather", text)
    assert exchanged and f"{ROWS}" not in exchanged and "all-to-all" in text


def test_a_tpu_multiplies_its_own_experts():
    weights = {name: nn.Parameter(torch.zeros(6, 16, 8)) for name in ("up", "down")}
    model = Lambda(lambda m, x, ends: _two_layers(x, m.up, m.down, ends), **weights)
    mesh = jax.sharding.AbstractMesh((4, 2), ("data", "model"))
    step = JittableModule(model, mesh=mesh, sharding="auto").train_step(
        lambda m, *batch: m(*batch).sum(), optax.sgd(0.1)
    )
    text = step.lower(torch.ones(96, 8), torch.arange(6, dtype=torch.int32)).as_text()
    products = re.findall(r"chlo\.ragged_dot.*", text)
    assert len(products) == 5
    own = "<3x16x8x" if jax.__version_info__ >= (0, 10, 2) else "<3x(16x8|8x16)x"  # Transposed.
    assert all("<24x" in line and re.search(own, line) for line in products)


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "DEFAULT"), ("float32", "HIGHEST")])
def test_a_tpu_trains_with_its_own_operator(dtype, precision):
    weights = {name: nn.Parameter(torch.zeros(4, 16, 8)) for name in ("up", "down")}
    model = Lambda(lambda m, x, ends: _two_layers(x, m.up, m.down, ends), **weights)
    fast = JittableModule(model.to(getattr(torch, dtype)), mesh=absent_tpu(2))
    step = fast.train_step(lambda m, *batch: m(*batch).sum(), optax.sgd(0.1))
    text = step.lower(*map(jax.ShapeDtypeStruct, [(ROWS, 8), (4,)], [dtype, "int32"])).as_text()
    products = re.findall(r"chlo\.ragged_dot.*", text)
    assert len(products) == 5 and "stablehlo.while" not in text
    assert all(f"precision {precision}>" in line and f"<{ROWS // 2}x" in line for line in products)
