"""Matrix products."""

from typing import Any

from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator, is_float
from torch_bridge.ops.arrays import cast, operands
from torch_bridge.ops.registry import Context, decomposition, rule


def same_dtypes(*args: Any, **_: Any) -> bool:
    """Raise as the kernels do. The shape functions let operands of mixed dtypes through."""
    dtypes = list(dict.fromkeys(arg.dtype for arg in args if hasattr(arg, "dtype")))
    if len(dtypes) > 1:
        raise RuntimeError(f"expected operands of one dtype, but got {dtypes[0]} and {dtypes[1]}")
    return True


def contract(ctx: Context, left: Array, right: Array, dimensions: Any) -> Array:
    """`dot_general` at torch's precision. The result is in the dtype that it is accumulated in."""
    dtype = accumulator(left.dtype)
    if is_float(left.dtype) and left.dtype.name not in ctx.target.narrow_products:
        left, right = cast(left, dtype), cast(right, dtype)
    return lax.dot_general(left, right, dimensions, ctx.precision, dtype)


@rule("mm.default", "bmm.default", "mv", "dot", supports=same_dtypes)
def product(ctx: Context, left: Array, right: Array) -> Array:
    """The product of matrices, of vectors, or of batches of matrices."""
    batch = tuple(range(right.ndim - 2))
    return contract(ctx, left, right, (((left.ndim - 1,), (len(batch),)), (batch, batch)))


@rule("addmm.default", "baddbmm.default", "addmv", supports=same_dtypes)
def _scaled_sum(
    ctx: Context, bias: Array, left: Array, right: Array, *, beta: Any, alpha: Any
) -> Array:
    result = product(ctx, left, right)
    if alpha != 1:
        result = lax.mul(*operands(result.dtype, result, alpha))
    if beta == 0:  # Then not even a NaN in the bias counts.
        return result
    if beta != 1:
        bias = lax.mul(*operands(result.dtype, bias, beta))
    return lax.add(*operands(result.dtype, result, bias))


@decomposition("addbmm")
def _addbmm(bias: Any, left: Any, right: Any, **scales: Any) -> Any:
    return bias.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)
