"""The linear layers that passes put in the place of `mm` and `addmm`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import cast, operands
from torch_bridge.ops.matmul import contract
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

_ROWS_BY_ROWS = ((1,), (1,)), ((), ())
_FEW_ROWS, _PARTS = 32, 16
_LARGE, _HUGE = 2**16, 2**25  # The elements of a weight.


def _plus_column(y: Array, bias: Array | None) -> Array:
    return y if bias is None else lax.add(y, cast(bias, y.dtype)[:, None])


def linear(ctx: Context, x: Array, weight: Array, bias: Array | None, rows: bool) -> Array:
    """`x @ weight + bias`, where the weight is [out, in] if `rows` and else [in, out]."""
    count = x.shape[0]
    is_large = ctx.has(Kernel.FEW_ROWS) and rows and weight.size >= _LARGE
    is_large = is_large and not ctx.target.is_native(weight.dtype)
    if is_large and 1 < count <= _FEW_ROWS:
        # XLA packs the right factor on each call, so that had better be the small one. Without
        # the barrier it would swap them back.
        x = lax.pad(x, cast(0, x.dtype), [(0, -count % 16 if count > 16 else 0, 0), (0, 0, 0)])
        y = lax.optimization_barrier(contract(ctx, weight, x, _ROWS_BY_ROWS))
        return _plus_column(y, bias).T[:count]
    has_parts = is_large and weight.size <= _HUGE and len(weight) % _PARTS == 0
    if has_parts and count == 1 and ctx.target.mesh is None:
        # Each thread then reads its own rows of the weight from end to end.
        parts, each = weight.reshape(_PARTS, -1, x.shape[1]), lax.broadcast(x[0], (_PARTS,))
        y = contract(ctx, parts, each, (((2,), (1,)), ((0,), (0,)))).reshape(1, -1)
    else:
        y = contract(ctx, x, weight, (((1,), (int(rows),)), ((), ())))
    return y if bias is None else lax.add(*operands(y.dtype, y, bias))


def quantized_linear(ctx: Context, x: Array, steps: Array, scale: Array, bias: Any) -> Array:
    """`x @ (steps * scale).T + bias`, for int8 steps, as a product of integers.

    Each row of x becomes two rows of int8, the second for what the first rounds off. One would
    not do: a language model's activations have outliers that leave few steps for the rest.
    """
    x = cast(x, np.float32)
    unit = jnp.maximum(jnp.abs(x).max(1, keepdims=True) / 127, 1e-30)
    coarse = jnp.round(x / unit)
    fine = jnp.round((x / unit - coarse) * 254)
    digits = jnp.concatenate([coarse, fine]).astype(np.int8)
    sums = lax.dot_general(steps, digits, _ROWS_BY_ROWS, preferred_element_type=np.int32)
    of_coarse, of_fine = jnp.split(sums.astype(np.float32), 2, axis=1)
    unit += (x * 0).sum(1, keepdims=True)  # Integers have no NaN, so it travels here.
    return _plus_column((of_coarse + of_fine / 254) * scale * unit.T, bias).T


rule(linear)(linear)
rule(quantized_linear)(quantized_linear)
