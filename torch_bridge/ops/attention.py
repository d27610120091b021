"""Scaled dot-product attention."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.kernels.dropout import coins, is_hashed, words
from torch_bridge.ops.arrays import broadcast, cast, operands, select, widen
from torch_bridge.ops.axes import is_empty, unreduce
from torch_bridge.ops.matmul import contract
from torch_bridge.ops.registry import Context, apply_rule, rule
from torch_bridge.targets import Kernel


def _scores(ctx: Context, query: Array, key: Array, mask: Any, causal: bool, scale: Any) -> Array:
    """Masked scores, [..., heads, queries, keys]. Heads that share a key share one product."""
    rank, shares = query.ndim, key.shape[:-2] != query.shape[:-2]
    batch = tuple(range(rank - 2))
    grouped = query.reshape(*key.shape[:-2], -1, query.shape[-1]) if shares else query
    if ctx.has(Kernel.SINGLE_KEY) and key.shape[-2] == 1:
        scores = lax.reduce_sum(lax.mul(widen(grouped), widen(key)), (rank - 1,))
    else:
        scores = contract(ctx, grouped, key, (((rank - 1,), (rank - 1,)), (batch, batch)))
    scores = scores.reshape(*query.shape[:-1], key.shape[-2])
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    if scale != 1:
        scores = lax.mul(*operands(scores.dtype, scores, scale))
    if mask is not None and mask.dtype != bool:
        scores = lax.add(*operands(scores.dtype, scores, mask))
    elif mask is not None:
        scores = select(mask, scores, -np.inf, scores.dtype)
    if causal:
        rows, columns = (lax.broadcasted_iota(np.int32, scores.shape[-2:], axis) for axis in (0, 1))
        scores = select(lax.ge(rows, columns), scores, -np.inf, scores.dtype)
    return scores


def _attend(
    ctx: Context, query: Array, key: Array, value: Array, mask: Any, dropout: float, causal: bool,
    scale: Any,
) -> tuple[Array, Array]:  # fmt: skip
    """The result, and the log of each row's sum. A row that may see nothing gives zeros."""
    if is_empty(query.shape[:-1]) or is_empty(key.shape[:-1]):
        return jnp.zeros((*query.shape[:-1], value.shape[-1])), jnp.zeros(query.shape[:-1])
    scores = _scores(ctx, query, key, mask, causal, scale)
    dtype, last = scores.dtype, (scores.ndim - 1,)
    peak = lax.stop_gradient(lax.reduce_max(scores, last))
    peak = lax.max(peak, cast(float(jnp.finfo(dtype).min), dtype))
    weights = lax.exp(lax.sub(scores, unreduce(peak, last, scores.shape)))
    total = lax.reduce_sum(weights, last)
    total = select(lax.eq(total, cast(0, dtype)), 1, total, dtype)
    if dropout:
        if is_hashed(scores.shape, 1 - dropout):
            keep = coins(1 - dropout, *words(ctx.key(), scores.shape))
        else:
            keep = jax.random.uniform(ctx.key(), scores.shape, np.float32) >= dropout
        weights = select(keep, weights * (1 / (1 - dropout) if dropout < 1 else 0), 0, dtype)
    batch = tuple(range(value.ndim - 2))
    weights = cast(weights, value.dtype).reshape(*value.shape[:-2], -1, value.shape[-2])
    result = contract(ctx, weights, value, ((last, (len(batch),)), (batch, batch)))
    result = result.reshape(*query.shape[:-1], value.shape[-1])
    return lax.div(result, unreduce(total, last, result.shape)), lax.add(peak, lax.log(total))


@rule("scaled_dot_product_attention")
def attention(
    ctx: Context, query: Array, key: Array, value: Array, attn_mask: Any, dropout_p: float,
    is_causal: bool, *, scale: Any, enable_gqa: bool,
) -> Array:  # fmt: skip
    """The generic rule: two products around a softmax, with all scores in memory."""
    batch = ctx.shape[:-2]

    def spread(x: Array, shares_heads: bool) -> Array:
        shape = (*batch[:-1], x.shape[-3]) if shares_heads and x.ndim > 2 else batch
        return broadcast(x, (*shape, *x.shape[-2:]))

    query, key, value = spread(query, False), spread(key, enable_gqa), spread(value, enable_gqa)
    return _attend(ctx, query, key, value, attn_mask, dropout_p, is_causal, scale)[0]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash(
    ctx: Context, query: Array, key: Array, value: Array, dropout_p: float, is_causal: bool, *,
    attn_mask: Any, scale: Any,
) -> tuple[Array, Array]:  # fmt: skip
    return _attend(ctx, query, key, value, attn_mask, dropout_p, is_causal, scale)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_backward(ctx: Context, grad: Array, *args: Any, **kwargs: Any) -> Any:
    """By whichever rule or kernel computes the forward pass."""
    query, key, value, out, _, *options = args
    inner = dataclasses.replace(ctx, out=jax.ShapeDtypeStruct(out.shape, out.dtype))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    result, pull_back = jax.vjp(
        lambda *arrays: apply_rule(flash, inner, (*arrays, *options), kwargs)[0], query, key, value
    )
    return pull_back(cast(grad, result.dtype))
