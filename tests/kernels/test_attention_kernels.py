from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, same
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import CUSTOM_CALLS, agree_with_gradients, lowered_for, outcome, small_tiles
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.kernels.shipped import JAX_SHIPS_TRITON_ATTENTION
from torch_bridge.ops import kernels

FORMS = ["mosaic", "triton", "xla"]


def attend(**options):
    return Lambda(lambda self, *given: F.scaled_dot_product_attention(*given, **options))


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def check(form, module, *inputs):
    with small_tiles(form.replace("xla", "mosaic")), mock.patch.object(kernels, "LONG", 1):
        options = {"kernels": "xla" if form == "xla" else "pallas"}
        wrapped = agree_with_gradients(module, *inputs, options=options)
        assert "stablehlo.while" in wrapped.lower(*inputs).as_text()


@pytest.mark.parametrize("form", FORMS)
def test_causal_attention_with_shared_heads(form):
    inputs = tensors((2, 4, 45, 6), (2, 2, 70, 6), (2, 2, 70, 5))
    check(form, attend(is_causal=True, enable_gqa=True, scale=0.7), *inputs)


@pytest.mark.parametrize("form", FORMS)
def test_rows_and_tiles_that_see_nothing(form):
    mask = torch.rand(2, 1, 35, 40) < 0.5
    mask[0, :, 3] = mask[1, ..., :24] = False
    check(form, attend(), *tensors((2, 2, 35, 8), (2, 2, 40, 8), (2, 2, 40, 8)), mask)


def test_a_learned_bias_gets_its_gradient():
    check("xla", attend(), *tensors((2, 3, 20, 4), (2, 3, 30, 4), (2, 3, 30, 4), (3, 1, 30)))


def test_layers_of_torch_use_the_kernel():
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    module = Lambda(lambda self, x: self.layer(x, x, x, need_weights=False)[0], layer=layer)
    check("xla", module, *tensors((2, 30, 8)))


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    batch = draw(st.sampled_from([(), (3,), (2, 2), (2, 1, 2)]))
    shared = tuple(draw(st.sampled_from([1, size])) for size in batch)
    queries, keys = (draw(st.sampled_from([1, 16, 33, 50])) for _ in "qk")
    width, values = (draw(st.sampled_from([1, 8, 20])) for _ in "de")
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    shapes = (*batch, queries, width), (*shared, keys, width), (*shared, keys, values)
    inputs = tensors(*shapes, dtype=dtype)
    masking = draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    shape = [draw(st.sampled_from([1, size])) for size in (*batch, queries, keys)]
    if masking == "boolean":
        inputs.append(torch.rand(shape) < 0.7)
    elif masking == "additive":
        inputs += tensors(shape, dtype=dtype)
    return attend(is_causal=masking == "causal"), *inputs


@pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.sweep)])
def test_random_calls(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(FORMS), calls())
    def run(form, call):
        check(form, *call)

    run()


@pytest.mark.parametrize("form", ["mosaic", "triton"])
def test_the_kernels_of_jax(form):
    if form == "triton" and not JAX_SHIPS_TRITON_ATTENTION:
        pytest.skip("this release of JAX has no Triton attention")
    inputs = tensors(*[(1, 1, 256, 64)] * 3, dtype=torch.bfloat16)
    with small_tiles(form), mock.patch.object(kernels.Attention, "__call__", None):
        agree_with_gradients(attend(is_causal=True), *inputs, options={"kernels": "pallas"})


def test_dropout_stays_with_the_generic_rule():
    query = torch.zeros(1, 1, 64, 4)
    result = JittableModule(attend(dropout_p=0.5), kernels="pallas")(query, query, query + 1)
    assert result.std() > 0.05
    assert abs(result.mean() - 1) < 0.1


def test_memory_is_linear_by_default_on_the_cpu():
    def temporary_bytes(length):
        inputs = [torch.zeros(1, 1, length, 16)] * 3
        compiled = JittableModule(attend(is_causal=True)).lower(*inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) <= 2.5 * temporary_bytes(8192) < 8192**2


def test_a_long_sequence_at_the_real_tile_size():
    module, inputs = attend(is_causal=True), tensors(*[(1, 1, 2100, 8)] * 3)
    same(outcome(JittableModule(module), inputs), outcome(module, inputs))


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize("case", ["masked", "causal", "shipped"])
def test_lowers_for_accelerators(platform, case):
    inputs = tensors((2, 4, 300, 40), (2, 2, 600, 40), (2, 2, 600, 24))
    if case == "masked":
        inputs = [*(x.bfloat16() for x in inputs), torch.ones(2, 1, 1, 600, dtype=torch.bool)]
    if case == "shipped":
        inputs = tensors(*[(1, 2, 256, 64)] * 3, dtype=torch.bfloat16)
    text = lowered_for(platform, attend(is_causal=case != "masked", enable_gqa=True), *inputs)
    assert text.count(CUSTOM_CALLS[platform]) >= 3
    is_shipped = case == "shipped" and (platform == "tpu" or JAX_SHIPS_TRITON_ATTENTION)
    assert ("attention_key_gradient" in text) != is_shipped
