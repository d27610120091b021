"""Matrix products of int8 and float8 factors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.compat import torch_quantized
from torch_bridge.mends.marks import gate_p
from torch_bridge.ops.arrays import cast
from torch_bridge.ops.matmul import contract
from torch_bridge.ops.registry import Context, decomposition, rule

_ROWS_BY_COLUMNS = ((1,), (0,)), ((), ())
_ROWS_BY_ROWS = ((1,), (1,)), ((), ())
_RESCALED = (torch.float8_e4m3fn, torch.float8_e5m2)  # The results that `scale_result` divides.
_BY_TENSOR, _BY_ROW = [0], [1]  # Recipes, as `F.ScalingType` numbers them.


def together(values: list[Any]) -> list[Any]:
    """The same values, none of them before the last is there."""
    return values


rule(together)(lambda ctx, values: gate_p.bind(*values))


@rule("_int_mm.default")
def _int_mm(ctx: Context, left: Array, right: Array) -> Array:
    if left.dtype == np.int8:
        return lax.dot_general(left, right, _ROWS_BY_COLUMNS, preferred_element_type=np.int32)
    # Accelerators have a fast product only for two signed factors.
    signed = lax.bitcast_convert_type(left ^ np.uint8(128), np.int8)
    return _int_mm(ctx, signed, right) + 128 * right.sum(0, np.int32)


@rule("_weight_int8pack_mm")
def _int8_weights(ctx: Context, x: Array, steps: Array, scales: Array) -> Array:
    sums = contract(ctx, x, cast(steps, x.dtype), _ROWS_BY_ROWS)
    return sums * cast(scales, sums.dtype)


def _has_plain_scales(
    left: Any, right: Any, left_scale: Any, right_scale: Any, bias: Any, result_scale: Any,
    dtype: Any, fast: bool,
) -> bool:  # fmt: skip
    """Whether a scale is for a whole factor, or for each row and column, and not for a block."""
    (rows, inner), (length, columns) = left.shape, right.shape
    if inner != length or (bias is not None and bias.numel() != columns):
        raise RuntimeError("the shapes of _scaled_mm's factors and bias do not match")
    # A CPU divides a float8 result by its scale, and a card does not.
    is_narrow = (dtype or left.dtype).itemsize == 1
    if result_scale is not None and is_narrow and not (left.is_cpu and dtype in _RESCALED):
        return False
    scales = [scale for scale in (left_scale, right_scale, result_scale) if scale is not None]
    if any(scale.dtype != torch.float32 for scale in scales):
        return False
    by_row = left_scale.shape == (rows, 1) and right_scale.shape == (1, columns)
    return by_row or left_scale.numel() == right_scale.numel() == 1


@rule("_scaled_mm.default", supports=_has_plain_scales)
def _scaled_mm(
    ctx: Context, left: Array, right: Array, left_scale: Array, right_scale: Array,
    bias: Array | None, result_scale: Array | None, dtype: Any, fast: bool,
) -> Array:  # fmt: skip
    """bfloat16 holds each kind of float8 exactly, and every platform multiplies it."""
    y = contract(ctx, cast(left, jnp.bfloat16), cast(right, jnp.bfloat16), _ROWS_BY_COLUMNS)
    y = y * left_scale.reshape(-1, 1) * right_scale.reshape(1, -1)
    if bias is not None:
        y += cast(bias, y.dtype).reshape(-1)
    if result_scale is not None and dtype in _RESCALED:
        y *= 1 / result_scale.reshape(())
    return y


@decomposition("_scaled_mm_v2.default")
def _scaled_mm_by_recipe(
    left: Any, right: Any, left_scales: Any, left_recipe: Any, left_swizzle: Any, right_scales: Any,
    right_recipe: Any, right_swizzle: Any, bias: Any, dtype: Any, contracted: Any, fast: bool,
) -> Any:  # fmt: skip
    is_plain = left_recipe == right_recipe and left_recipe in (_BY_TENSOR, _BY_ROW)
    if not is_plain or any([*left_swizzle, *right_swizzle]) or list(contracted) not in ([], [1, 0]):
        return NotImplemented
    scales = *left_scales, *right_scales
    return torch_quantized.scaled_mm(left, right, *scales, bias, None, dtype, fast)
