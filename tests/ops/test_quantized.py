"""Products of int8, int4 and float8 factors."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import Lambda, agree, pair, same

from torch_bridge import BridgeError, JittableModule
from torch_bridge.ops import int4

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
NEWER = pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack the CPU kernel")


def check(function, *args):
    agree(*pair(Lambda(lambda m, *given: function(*given)), strict=True), *args)


@pytest.mark.parametrize("dtype", [torch.int8, pytest.param(torch.uint8, marks=NEWER)], ids=str)
def test_integers_are_exact(dtype):
    left = torch.randint(256, (5, 2000)).to(dtype)
    right = torch.randint(256, (2000, 3)).to(torch.int8)
    left[0], right[:, 0] = torch.iinfo(dtype).max, -128
    got = JittableModule(Lambda(lambda m, a, b: torch._int_mm(a, b)), strict=True)(left, right)
    same(got, left.int() @ right.int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int8_weights(dtype):
    steps = torch.randint(-128, 128, (8, 64), dtype=torch.int8)
    x, scales = torch.randn(3, 64) * 200, torch.rand(8) / 2e4  # The sums overflow a float16.
    check(torch._weight_int8pack_mm, x.to(dtype), steps, scales.to(dtype))


@pytest.mark.parametrize(
    ("kinds", "scales", "bias", "result_scale", "dtype"),
    [
        ((E4, E4), ((), ()), False, False, torch.float32),
        ((E4, E5), ((1,), (1, 1)), True, True, torch.bfloat16),
        pytest.param((E5, E4), ((5, 1), (1, 3)), True, False, torch.float16, marks=NEWER),
        ((E4, E4), ((), ()), False, False, None),
        ((E4, E4), ((), ()), False, True, E5),
    ],
    ids=str,
)
def test_scaled_products(kinds, scales, bias, result_scale, dtype):
    left, right = torch.randn(5, 32).to(kinds[0]), torch.randn(3, 32).to(kinds[1])
    more = [torch.rand(shape) + 0.5 for shape in scales]
    more += [torch.randn(3).to(dtype) if bias else None, torch.rand(()) if result_scale else None]
    check(lambda a, b, *more: torch._scaled_mm(a, b.t(), *more, dtype).float(), left, right, *more)


@NEWER
def test_scaled_products_by_recipe():
    recipe = torch.nn.functional.ScalingType.RowWise

    def product(left, right, rows, columns):
        return torch.nn.functional.scaled_mm(left, right.t(), rows, recipe, columns, recipe)

    factors = torch.randn(5, 32).to(E4), torch.randn(3, 32).to(E4)
    check(product, *factors, torch.rand(5, 1), torch.rand(1, 3))


def test_scaled_factors_that_do_not_match():
    one, x = torch.ones(()), torch.ones(4, 8).to(E4)
    fast = JittableModule(Lambda(lambda m, x: torch._scaled_mm(x, x, one, one)))
    with pytest.raises(BridgeError, match="cannot be multiplied"):
        fast(x)


class Padded(torch.nn.Module):
    def forward(self, x):
        narrow, one = x.mul(9).to(torch.int8), torch.ones(())
        scaled = torch._scaled_mm(x.t().to(E4), x.to(E4), one, one, out_dtype=torch.float32)
        wide = torch._weight_int8pack_mm(x, narrow, x[:, 0].contiguous())
        return torch._int_mm(narrow.t().contiguous(), narrow), scaled, wide


def test_padding_does_not_enter_the_sums():
    fast, reference = pair(Padded(), buckets={"x": {0: "rows"}}, strict=True)
    for rows in (5, 6, 7):
        agree(fast, reference, torch.randint(-4, 5, (rows, 16)).float())
    assert fast.stats.compiles == 1


@pytest.mark.parametrize(
    ("count", "group", "dtype"), [(16, 32, torch.bfloat16), (112, 64, torch.float32)], ids=str
)
def test_int4_weights(count, group, dtype):
    def product(x, steps, scales):
        data = torch._convert_weight_to_int4pack_for_cpu(steps, 1)
        return data, torch._weight_int4pack_mm_for_cpu(x, data, group, scales)

    steps = torch.randint(16, (count, 128), dtype=torch.int32)
    scales = torch.randn(128 // group, count, 2).to(dtype) / 10
    check(product, torch.randn(3, 128).to(dtype), steps, scales)


@pytest.mark.parametrize("layout", int4._LAYOUTS, ids=str)
def test_unpacking_undoes_packing(layout):
    steps = torch.randint(16, (176, 6), dtype=torch.uint8)
    same(int4.unpacked(int4.packed(steps, layout), layout), steps)


@pytest.mark.sweep
def test_the_layout_without_vector_instructions_is_known():
    code = "from torch_bridge.ops.int4 import own_layout; assert not own_layout().halves"
    variables = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
