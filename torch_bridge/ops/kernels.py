"""Where the tiled kernels take the place of the generic rules."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from torch_bridge.kernels.attention import Attention
from torch_bridge.kernels.matmul import Product
from torch_bridge.kernels.shipped import shipped_attention
from torch_bridge.kernels.sweep import Backend
from torch_bridge.ops.arrays import broadcast, cast, is_float
from torch_bridge.ops.context import Context, Target
from torch_bridge.ops.registry import rule

FORMS = {"cpu": "mosaic", "tpu": "mosaic", "cuda": "triton"}
LONG = 2048 * 2048  # The number of scores for one head from which the CPU works in blocks.
_WIDEST_HEAD = 256  # A tile holds whole heads, and has to fit into fast memory.


def uses_pallas(target: Target) -> bool:
    """Whether the Pallas kernels are on. XLA cannot split one over a mesh."""
    return target.kernels == "pallas" and target.platform in FORMS and target.mesh is None


def _have_tiles(*arrays: Array) -> bool:
    return all(isinstance(size, int) and size > 0 for x in arrays for size in x.shape)


def fit_pallas(ctx: Context, *arrays: Array) -> bool:
    """Whether the kernels are on, and take these operands and the node's results."""
    dtypes = ["float32", "bfloat16", "bool"] + ["float16"] * (ctx.target.platform != "tpu")
    fit = uses_pallas(ctx.target) and _have_tiles(*arrays) and is_float(arrays[0].dtype)
    return fit and all(x.dtype.name in dtypes for x in (*arrays, *jax.tree.leaves(ctx.out)))


def backend_of(ctx: Context, pallas: bool = True) -> Backend:
    """How a kernel runs on the target."""
    platform = ctx.target.platform
    return Backend(FORMS[platform] if pallas else "xla", platform in ("cpu", "any"), ctx.precision)


@rule("mm.default", override=fit_pallas)
def _mm(ctx: Context, left: Array, right: Array) -> Array:
    return Product(backend_of(ctx)).bare(left, right)


@rule("bmm.default", override=fit_pallas)
def _bmm(ctx: Context, left: Array, right: Array) -> Array:
    return jax.vmap(Product(backend_of(ctx)).bare)(left, right)


def _plain_addmm(ctx: Context, *arrays: Array, beta: Any, alpha: Any) -> bool:
    return beta == 1 and alpha == 1 and fit_pallas(ctx, *arrays)


def _add_bias(accumulated: Array, bias: Array) -> list[Array]:
    return [(accumulated + bias.astype(np.float32)).astype(bias.dtype)]


@rule("addmm.default", override=_plain_addmm)
def _addmm(ctx: Context, bias: Array, left: Array, right: Array, **_: Any) -> Array:
    return Product(backend_of(ctx), epilogue=_add_bias)(left, right, _with_rank(bias, 2))[0]


def _with_rank(x: Array, rank: int) -> Array:
    return lax.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _attends_in_tiles(
    ctx: Context, query: Array, key: Array, value: Array, mask: Any, dropout: float, *_: Any,
    **__: Any,
) -> bool:  # fmt: skip
    if dropout or not _have_tiles(query, key, value):
        return False
    is_long = query.shape[-2] * key.shape[-2] >= LONG
    asked = ctx.target.kernels == "pallas"
    return (is_long and (asked or ctx.target.platform == "cpu")) or _attends_in_pallas(
        ctx, query, key, value, mask
    )


def _attends_in_pallas(ctx: Context, query: Array, key: Array, value: Array, mask: Any) -> bool:
    arrays = [x for x in (query, key, value, mask) if x is not None]
    return fit_pallas(ctx, *arrays) and max(key.shape[-1], value.shape[-1]) <= _WIDEST_HEAD


def _attend(
    ctx: Context, query: Array, key: Array, value: Array, mask: Any, causal: bool, scale: Any
) -> tuple[Any, list[Any]]:
    """The kernel for a call whose result is like `ctx.out`, and its arguments, with four axes."""
    *batch, heads = (1, 1, *ctx.shape[:-2])

    def flat(x: Array) -> Array:
        x = _with_rank(x, len(batch) + 3)
        if math.prod(x.shape[:-3]) > 1:
            x = broadcast(x, (*batch, *x.shape[-3:]))
        return x.reshape(-1, *x.shape[-3:])

    query = flat(broadcast(query, (*batch, heads, *query.shape[-2:])))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    backend = backend_of(ctx, _attends_in_pallas(ctx, query, key, value, mask))
    arrays = [query, flat(key), flat(value), None if mask is None else flat(mask)]
    return Attention(backend, bool(causal), scale), arrays


@rule("scaled_dot_product_attention", override=_attends_in_tiles)
def _attention(
    ctx: Context, query: Array, key: Array, value: Array, attn_mask: Any, dropout_p: float,
    is_causal: bool, *, scale: Any, enable_gqa: bool,
) -> Array:  # fmt: skip
    kernel, arrays = _attend(ctx, query, key, value, attn_mask, is_causal, scale)
    result = shipped_attention(kernel, *arrays)
    return (kernel(*arrays)[0] if result is None else result).reshape(ctx.shape)


# PyTorch's own layers, such as MultiheadAttention, reach attention through these two.


def _flash_in_tiles(ctx: Context, *args: Any, attn_mask: Any, scale: Any) -> bool:
    query, key, value, dropout, _ = args
    return _attends_in_tiles(ctx, query, key, value, attn_mask, dropout)


@rule("_scaled_dot_product_flash_attention_for_cpu", override=_flash_in_tiles)
def _flash(ctx: Context, *args: Any, attn_mask: Any, scale: Any) -> tuple[Array, Array]:
    query, key, value, _, causal = args
    kernel, arrays = _attend(ctx, query, key, value, attn_mask, causal, scale)
    return kernel(*arrays)


def _flash_backward_in_tiles(ctx: Context, *args: Any, **kwargs: Any) -> bool:
    return _flash_in_tiles(ctx, *args[1:4], *args[6:], **kwargs)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", override=_flash_backward_in_tiles)
def _flash_backward(ctx: Context, grad: Array, *args: Any, **kwargs: Any) -> Any:
    query, key, value, result, _, *options = args
    forward = dataclasses.replace(ctx, out=jax.ShapeDtypeStruct(result.shape, result.dtype))
    _, pull_back = jax.vjp(
        lambda *arrays: _flash(forward, *arrays, *options, **kwargs)[0], query, key, value
    )
    return pull_back(cast(grad, result.dtype))
