"""The attention kernels of each platform, interpreted on the CPU, against eager PyTorch."""

import copy
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, as_torch, same
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    CUSTOM_CALLS,
    agree_with_gradients,
    attention_of,
    final_graphs,
    lowered_for,
    outcome,
    squares,
)
from mask_cases import MASKS, STRUCTURED, mask_for, rising_ids
from torch import nn

import torch_bridge as tb
from torch_bridge import BridgeError, JittableModule
from torch_bridge.kernels import dropout, shipped
from torch_bridge.targets import Kernel

sweep = pytest.mark.sweep
FORMS = {"mosaic": ("tpu", Kernel.TILED_ATTENTION), "triton": ("cuda", Kernel.TILED_ATTENTION)}
FORMS |= {"xla": ("cpu",), "splash": ("tpu",), "cudnn": ("cuda",)}
OURS = ["mosaic", "triton", "xla"]


def attend(**options):
    return Lambda(lambda self, *given: F.scaled_dot_product_attention(*given, **options))


def masked(name, **options):
    def body(self, query, key, value, ids):
        mask = mask_for(name, query, key, ids)
        mask = mask.to(query.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    return Lambda(body)


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def check(form, module, *inputs, options=None, may_pass_on=False):
    # The math backend: PyTorch's flash kernel has wrong gradients for a row of lowest numbers.
    with attention_of(*FORMS[form]) as used, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        agree_with_gradients(module, *inputs, options=options)
    assert used
    assert may_pass_on or set(used) == {form}


def quick(form):
    """Our forms, all but one of them behind the marker."""
    return [each if each == form else pytest.param(each, marks=pytest.mark.slow) for each in OURS]


@pytest.mark.parametrize("form", quick("triton"))
def test_causal_attention_with_shared_heads(form):
    inputs = tensors((2, 4, 45, 6), (2, 2, 70, 6), (2, 2, 70, 5))
    check(form, attend(is_causal=True, enable_gqa=True, scale=0.7), *inputs)


@pytest.mark.parametrize("form", quick("mosaic"))
def test_rows_and_tiles_that_see_nothing(form):
    mask = torch.rand(2, 1, 35, 40) < 0.5
    mask[0, :, 3] = mask[1, ..., :24] = mask[0, :, 32:] = False
    check(form, attend(), *tensors((2, 2, 35, 8), (2, 2, 40, 8), (2, 2, 40, 8)), mask)


@pytest.mark.parametrize("shape", [(3, 1, 30), pytest.param((2, 1, 20, 30), marks=sweep)])
def test_a_learned_bias_gets_its_gradient(shape):
    check("xla", attend(), *tensors((2, 3, 20, 4), (2, 3, 30, 4), (2, 3, 30, 4), shape))


@pytest.mark.slow
def test_layers_of_torch_use_the_kernel():
    def body(self, x, padding):
        later = torch.ones(30, 30, dtype=torch.bool).triu(1)
        return self.layer(x, x, x, padding, need_weights=False, attn_mask=later)[0]

    module = Lambda(body, layer=nn.MultiheadAttention(8, 2, batch_first=True))
    padding = torch.arange(30) >= torch.tensor([[30], [11]])
    with attention_of("cpu") as used, final_graphs() as graphs:
        agree_with_gradients(module, *tensors((2, 30, 8)), padding)
    assert used and not any(squares(graph, 30, 30) for graph in graphs)


@sweep
def test_the_flash_operator_of_the_cpu_by_its_name():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    module = Lambda(lambda self, *given: flash(*given, is_causal=True)[0])
    check("xla", module, *tensors(*[(2, 2, 30, 4)] * 3))


QUICK = {("xla", "lowest"), ("splash", "packed")}


@pytest.mark.parametrize(
    ("form", "name"),
    [
        pytest.param(form, name, marks=[] if (form, name) in QUICK else sweep)
        for form in (*OURS, "splash")
        for name in (STRUCTURED if form == "splash" else MASKS)
    ],
)
def test_a_mask_is_never_built(form, name):
    dtype, (queries, keys) = torch.float32, (70, 90)
    if form == "splash":
        dtype, (queries, keys) = torch.bfloat16, (300, 340)
    inputs = tensors((2, 2, queries, 8), *[(2, 1, keys, 8)] * 2, dtype=dtype)
    with final_graphs() as graphs:
        check(form, masked(name, enable_gqa=True), *inputs, rising_ids(2, keys))
    assert not any(squares(graph, queries, keys) for graph in graphs)


@pytest.mark.parametrize(
    "form", ["triton", *(pytest.param(form, marks=sweep) for form in ("mosaic", "xla", "splash"))]
)
@pytest.mark.parametrize("name", ["packed", pytest.param("window", marks=sweep)])
def test_empty_tiles_are_skipped(form, name):
    """A tile that is computed spreads a NaN among its values, even with weights of zero."""
    query, key, value = (torch.randn(1, 1, 384, 8).bfloat16() for _ in "qkv")
    ids, module = torch.arange(384)[None] // 128, masked(name)
    want = module(query, key, value, ids)
    value[..., 0, :] = float("nan")
    with attention_of(*FORMS[form]) as used:
        got = JittableModule(module)(query, key, value, ids)
    assert set(used) == {form}
    same(got[..., 256:, :], want[..., 256:, :])


@pytest.mark.parametrize("name", ["window", pytest.param("causal", marks=sweep)])
def test_cudnn_is_asked_for_the_same_mask(name):
    inputs = tensors((1, 4, 100, 8), *[(1, 2, 100, 8)] * 2, dtype=torch.bfloat16)
    check("cudnn", masked(name, enable_gqa=True), *inputs, rising_ids(1, 100))


def test_cudnn_is_used_where_it_is_installed():
    inputs = tensors((1, 4, 256, 64), *[(1, 2, 256, 64)] * 2, dtype=torch.bfloat16)
    call = masked("window", enable_gqa=True), *inputs, rising_ids(1, 256)
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with mock.patch(version, side_effect=RuntimeError("cuDNN is not detected.")):
        assert "triton" in lowered_for("cuda", *call)
    with mock.patch(version, return_value=91200):
        text = lowered_for("cuda", *call)
    shipped._jitted.clear_cache()
    assert "__cudnn$fmhaSoftmaxBackward" in text and "triton" not in text


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    batch = draw(st.sampled_from([(), (3,), (2, 2), (2, 1, 2)]))
    shared = tuple(draw(st.sampled_from([1, size])) for size in batch)
    queries, keys = (draw(st.sampled_from([1, 16, 33, 50, 140])) for _ in "qk")
    width, values = (draw(st.sampled_from([1, 8, 20])) for _ in "de")
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    shapes = (*batch, queries, width), (*shared, keys, width), (*shared, keys, values)
    inputs = tensors(*shapes, dtype=dtype)
    masking = draw(st.sampled_from(["none", "causal", "boolean", "additive", "built"]))
    shape = [draw(st.sampled_from([1, size])) for size in (*batch, queries, keys)]
    if masking == "built" and batch == (2, 2) and queries <= keys:
        return masked(draw(st.sampled_from(list(MASKS)))), *inputs, rising_ids(2, keys)
    if masking == "boolean":
        inputs.append(torch.rand(shape) < 0.7)
    elif masking == "additive":
        inputs += tensors(shape, dtype=dtype)
    return attend(is_causal=masking == "causal"), *inputs


@pytest.mark.parametrize("examples", [2, pytest.param(120, marks=sweep)])
def test_random_calls(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(FORMS)), calls())
    def run(form, call):
        check(form, *call, may_pass_on=True)

    run()


@pytest.mark.parametrize("form", quick("mosaic"))
@pytest.mark.slow
def test_dropout_draws_what_the_generic_rule_draws(form):
    module, inputs = attend(dropout_p=0.3, is_causal=True), tensors(*[(2, 1, 130, 4)] * 3)

    def seeded(**options):
        torch.manual_seed(1)
        return outcome(JittableModule(module, **options), inputs)

    with attention_of(*FORMS[form]) as used:
        same(seeded(), seeded(skip_passes="attention"))
    assert set(used) == {form}


def test_hashed_coins_are_fair_and_independent():
    words = dropout.words(jax.random.key(0), (4, 512, 512))
    coins = np.asarray(dropout.coins(0.7, *words)) - 0.7
    limit = 5 * 0.21 / 1024  # Five standard deviations of a mean of products.
    assert abs(coins.mean()) < 5 * 0.21**0.5 / 1024
    for axes in ((0,), (1,), (2,), (1, 2)):
        assert abs((coins * np.roll(coins, 1, axes)).mean()) < limit
    corners = coins * np.roll(coins, 1, 1)
    assert abs((corners * np.roll(corners, 1, 2)).mean()) < limit * 0.21
    assert 0.9 < coins.sum(1).var() / (512 * 0.21) < 1.1


@pytest.mark.slow
def test_ids_beyond_32_bits_are_refused_and_the_way_out_works():
    module, inputs = masked("packed"), [torch.randn(1, 1, 40, 4)] * 3
    ids = (torch.arange(40)[None] // 20) << 32
    with attention_of("cpu"):
        with pytest.raises(BridgeError, match="skip_passes='attention'"):
            JittableModule(module)(*inputs, ids)
        assert JittableModule(module, checks=False)(*inputs, ids).isnan().all()
        same(JittableModule(module, skip_passes="attention")(*inputs, ids), module(*inputs, ids))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.attend = nn.Linear(8, 48), masked("packed")

    def forward(self, x, ids):
        return self.attend(*self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4), ids)


@pytest.mark.parametrize(
    ("form", "batch"),
    [
        ("triton", 2),
        *(pytest.param(f, n, marks=sweep) for f in ("mosaic", "splash") for n in (3, 4)),
    ],
)
@pytest.mark.slow
def test_each_device_of_a_mesh_runs_its_part(form, batch):
    dtype = torch.bfloat16 if form == "splash" else torch.float32
    mesh, by_output = jax.make_mesh((2, 2), ("data", "model")), jax.P("model")
    options = {"mesh": mesh, "sharding": {"qkv.weight": by_output}}
    inputs = *tensors((batch, 40, 8), dtype=dtype), rising_ids(batch, 40)
    with mock.patch.object(jax, "shard_map", wraps=jax.shard_map) as shard_map:
        check(form, Layer().to(dtype), *inputs, options=options)
    split = jax.P(None, ("data", "model")) if batch == 3 else jax.P("data", "model")
    assert shard_map.call_args.kwargs["out_specs"] == split


@sweep
@pytest.mark.parametrize("remat", [None, "attend"])
def test_a_train_step(remat):
    model, inputs = Layer(), (torch.randn(2, 40, 8), rising_ids(2, 40))
    reference = copy.deepcopy(model)
    reference(*inputs).square().mean().backward()
    with attention_of("cuda"), final_graphs() as graphs:
        fast = JittableModule(model)
        step = fast.train_step(lambda m, *x: m(*x).square().mean(), optax.sgd(1.0), remat=remat)
        step(*inputs)
    same(fast.state_dict()["qkv.weight"], reference.qkv.weight - reference.qkv.weight.grad)
    assert not any(squares(graph, 40, 40) for graph in graphs)


@pytest.mark.parametrize("how", ["shard_map", pytest.param("jit", marks=sweep)])
def test_a_pure_function_that_its_caller_splits(how):
    module, (x,) = masked("causal"), tensors((2, 2, 40, 4))
    module(x, x, x, None).sum().backward()
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    with attention_of("tpu") as used:
        apply, *state = tb.to_jax(module)
        gradient = jax.grad(lambda x: apply(*state, x, x, x, None)[0].sum())
        if how == "shard_map":
            gradient = jax.shard_map(
                gradient, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
            )
        split = jax.device_put(x.detach().numpy(), jax.NamedSharding(mesh, jax.P("data")))
        same(as_torch(jax.jit(gradient)(split)), x.grad)
    assert set(used) == {"xla"}


def test_a_train_step_runs_each_kernel_once():
    with torch.device("meta"):
        fast = JittableModule(Layer().bfloat16(), mesh=jax.sharding.AbstractMesh((2,), ("data",)))
    step = fast.train_step(lambda m, *x: m(*x).square().mean(), optax.sgd(1.0))
    text = step.lower(torch.zeros(2, 1024, 8).bfloat16(), rising_ids(2, 1024)).as_text()
    assert text.count("@tpu_custom_call") == text.count('kernel_name = "splash') == 3
    assert "1024x1024" not in text and "f64" not in text


@sweep
@pytest.mark.parametrize("form", ["mosaic", "triton", "splash"])
def test_under_vmap(form):
    module, ids = masked("packed"), rising_ids(4, 40).view(2, 2, 40)
    x = torch.randn(2, 2, 1, 40, 4).bfloat16()
    with attention_of(*FORMS[form]) as used, mock.patch.object(jax, "device_count", lambda: 1):
        apply, *state = tb.to_jax(module)
        run = jax.vmap(lambda x, ids: apply(*state, x, x, x, ids)[0].astype("float32"))
        got = run(jax.numpy.asarray(x.float().numpy(), "bfloat16"), ids.numpy())
    same(as_torch(got).bfloat16(), torch.stack([module(x, x, x, ids) for x, ids in zip(x, ids)]))
    assert set(used) == {form}


@pytest.mark.slow
def test_memory_is_linear_by_default_on_the_cpu():
    def temporary_bytes(length):
        inputs = *[torch.zeros(1, 1, length, 16)] * 3, rising_ids(1, length)
        compiled = JittableModule(masked("packed")).lower(*inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) <= 2.5 * temporary_bytes(8192) < 8192**2


@pytest.mark.slow
def test_a_long_sequence_at_the_real_tile_size():
    module, inputs = attend(is_causal=True), tensors(*[(1, 1, 2100, 8)] * 3)
    same(outcome(JittableModule(module), inputs), outcome(module, inputs))


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize(
    "name", [n if n in ("packed", "lowest") else pytest.param(n, marks=sweep) for n in MASKS]
)
def test_lowers_for_accelerators(platform, name):
    inputs = tensors((2, 2, 600, 40), (2, 1, 700, 40), (2, 1, 700, 24), dtype=torch.bfloat16)
    text = lowered_for(platform, masked(name, enable_gqa=True), *inputs, rising_ids(2, 700))
    assert text.count(CUSTOM_CALLS[platform]) >= 3
    assert ("splash" in text) == (platform == "tpu" and name in STRUCTURED)
    assert "600x700" not in text
