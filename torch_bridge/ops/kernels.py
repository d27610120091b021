"""Where the tiled kernels take the place of the generic rules."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import is_float
from torch_bridge.kernels.attention import Attention
from torch_bridge.kernels.matmul import Product
from torch_bridge.kernels.shipped import shipped_attention
from torch_bridge.kernels.sweep import Backend
from torch_bridge.ops.arrays import broadcast
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

LONG = 2048 * 2048  # The number of scores for one head from which blocks pay.
_WIDEST_HEAD = 256  # A tile holds whole heads, and has to fit into fast memory.


def _have_tiles(*arrays: Array) -> bool:
    return all(isinstance(size, int) and size > 0 for x in arrays for size in x.shape)


def fit_pallas(ctx: Context, *arrays: Array) -> bool:
    """Whether the Pallas kernels take these operands and the node's results."""
    dtypes = {x.dtype.name for x in (*arrays, *jax.tree.leaves(ctx.out))}
    fit = _have_tiles(*arrays) and is_float(arrays[0].dtype)
    return fit and dtypes.issubset(ctx.target.pallas_dtypes)


def backend_of(ctx: Context, kernel: Kernel = Kernel.PALLAS) -> Backend:
    """How a kernel runs on the target."""
    form = ctx.target.pallas if kernel is Kernel.PALLAS else "xla"
    return Backend(form, ctx.target.interprets_pallas, ctx.precision)


@rule("mm.default", supports=fit_pallas, kernel=Kernel.PALLAS)
def _mm(ctx: Context, left: Array, right: Array) -> Array:
    return Product(backend_of(ctx)).bare(left, right)


@rule("bmm.default", supports=fit_pallas, kernel=Kernel.PALLAS)
def _bmm(ctx: Context, left: Array, right: Array) -> Array:
    return jax.vmap(Product(backend_of(ctx)).bare)(left, right)


def _plain_addmm(ctx: Context, *arrays: Array, beta: Any, alpha: Any) -> bool:
    return beta == 1 and alpha == 1 and fit_pallas(ctx, *arrays)


def _add_bias(accumulated: Array, bias: Array) -> list[Array]:
    return [(accumulated + bias.astype(np.float32)).astype(bias.dtype)]


@rule("addmm.default", supports=_plain_addmm, kernel=Kernel.PALLAS)
def _addmm(ctx: Context, bias: Array, left: Array, right: Array, **_: Any) -> Array:
    return Product(backend_of(ctx), epilogue=_add_bias)(left, right, _with_rank(bias, 2))[0]


def _with_rank(x: Array, rank: int) -> Array:
    return lax.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _attends(
    kind: Kernel, ctx: Context, query: Array, key: Array, value: Array, mask: Any, dropout: float,
    *_: Any, **__: Any,
) -> bool:  # fmt: skip
    if dropout or not _have_tiles(query, key, value):
        return False
    if kind is Kernel.BLOCKED_ATTENTION:
        return query.shape[-2] * key.shape[-2] >= LONG
    arrays = [x for x in (query, key, value, mask) if x is not None]
    return fit_pallas(ctx, *arrays) and max(key.shape[-1], value.shape[-1]) <= _WIDEST_HEAD


def _attend(
    kind: Kernel, ctx: Context, query: Array, key: Array, value: Array, mask: Any, causal: bool,
    scale: Any,
) -> tuple[Any, list[Any]]:  # fmt: skip
    """The kernel for a call whose result is like `ctx.out`, and its arguments, with four axes."""
    *batch, heads = (1, 1, *ctx.shape[:-2])

    def flat(x: Array) -> Array:
        x = _with_rank(x, len(batch) + 3)
        if math.prod(x.shape[:-3]) > 1:
            x = broadcast(x, (*batch, *x.shape[-3:]))
        return x.reshape(-1, *x.shape[-3:])

    query = flat(broadcast(query, (*batch, heads, *query.shape[-2:])))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    arrays = [query, flat(key), flat(value), None if mask is None else flat(mask)]
    return Attention(backend_of(ctx, kind), bool(causal), scale), arrays


def _attention(kind: Kernel, ctx: Context, *args: Any, scale: Any, enable_gqa: bool) -> Array:
    query, key, value, mask, _, causal = args
    kernel, arrays = _attend(kind, ctx, query, key, value, mask, causal, scale)
    result = shipped_attention(kernel, *arrays)
    return (kernel(*arrays)[0] if result is None else result).reshape(ctx.shape)


def _takes_flash(kind: Kernel, ctx: Context, *args: Any, attn_mask: Any, scale: Any) -> bool:
    query, key, value, dropout, _ = args
    return _attends(kind, ctx, query, key, value, attn_mask, dropout)


def _flash(kind: Kernel, ctx: Context, *args: Any, attn_mask: Any, scale: Any) -> Any:
    query, key, value, _, causal = args
    kernel, arrays = _attend(kind, ctx, query, key, value, attn_mask, causal, scale)
    return kernel(*arrays)


for _kind in (Kernel.PALLAS, Kernel.BLOCKED_ATTENTION):
    for _name, _takes, _lower in (
        ("scaled_dot_product_attention", _attends, _attention),
        # PyTorch's own layers, such as MultiheadAttention, reach attention through this one.
        ("_scaled_dot_product_flash_attention_for_cpu", _takes_flash, _flash),
    ):
        rule(_name, supports=partial(_takes, _kind), kernel=_kind)(partial(_lower, _kind))
