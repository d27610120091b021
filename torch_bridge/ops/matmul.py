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


def _summed(left: Array, right: Array, dimensions: Any) -> Array:
    """`dot_general` as a sum of elementwise products, which XLA fuses."""
    (summed, batch), factors = dimensions, []
    for side, x in enumerate((left, right)):
        kept = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batch[side])]
        factors.append((lax.transpose(x, (*batch[side], *kept, *summed[side])), len(kept)))
    (left, rows), (right, columns), first = *factors, len(batch[0])
    left = lax.expand_dims(left, range(first + rows, first + rows + columns))
    right = lax.expand_dims(right, range(first, first + rows))
    return lax.reduce_sum(lax.mul(left, right), range(first + rows + columns, left.ndim))


def contract(ctx: Context, left: Array, right: Array, dimensions: Any, dtype: Any = None) -> Array:
    """`dot_general` at torch's precision. The result is in `dtype`, or as it is accumulated."""
    precision, wide = ctx.precision_for(left.dtype), accumulator(left.dtype)
    if left.dtype.name in ctx.target.summed_products:
        return _summed(left, right, dimensions)
    if is_float(left.dtype) and left.dtype.name not in ctx.target.narrow_products:
        left, right = cast(left, wide), cast(right, wide)
    return lax.dot_general(left, right, dimensions, precision, wide if dtype is None else dtype)


@rule("mm.default", "bmm.default", "mv", "dot", supports=same_dtypes)
def product(ctx: Context, left: Array, right: Array, is_scaled: bool = False) -> Array:
    """The product of matrices, of vectors, or of batches of matrices."""
    batch = tuple(range(right.ndim - 2))
    dimensions = ((left.ndim - 1,), (len(batch),)), (batch, batch)
    # Before it is scaled, a sum may be too large for float16.
    rounds = ctx.target.rounds_products and left.dtype == ctx.dtype and not is_scaled
    return contract(ctx, left, right, dimensions, ctx.dtype if rounds else None)


@rule("addmm.default", "baddbmm.default", "addmv", supports=same_dtypes)
def _scaled_sum(
    ctx: Context, bias: Array, left: Array, right: Array, *, beta: Any, alpha: Any
) -> Array:
    result = product(ctx, left, right, is_scaled=alpha != 1)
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
