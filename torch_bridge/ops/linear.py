"""The linear layer that the products pass puts in the place of `mm` and `addmm`."""

import os

from jax import Array, lax

from torch_bridge.ops.arrays import operands
from torch_bridge.ops.context import Context
from torch_bridge.ops.matmul import contract
from torch_bridge.ops.registry import rule


def linear(ctx: Context, x: Array, weight: Array, bias: Array | None, rows: bool) -> Array:
    """`x @ weight + bias`, where the weight is [out, in] if `rows` and else [in, out]."""
    if rows and os.environ.get("FORM") == "WX":
        y = contract(ctx, weight, x, (((1,), (1,)), ((), ())))
        y = lax.optimization_barrier(y).T
    else:
        y = contract(ctx, x, weight, (((1,), (int(rows),)), ((), ())))
    return y if bias is None else lax.add(*operands(y.dtype, y, bias))


rule(linear)(linear)
