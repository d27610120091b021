"""Sums, means and maxima over bags of embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.registry import Context, rule

_SUM, _MEAN, _MAX = range(3)


def _bag_of(indices: Array, offsets: Array) -> Array:
    starts = jnp.zeros(indices.shape, np.int32).at[offsets].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=np.int32) - 1


def _members(indices: Array, offsets: Array, bags: int, padding: int) -> tuple[Array, Array]:
    """The bag of each index, out of range for those that count in none, and the bags' sizes."""
    bag = jnp.where(indices == padding, bags, _bag_of(indices, offsets))
    return bag, jax.ops.segment_sum(jnp.ones_like(bag), bag, bags)


def _rows(table: Array, index: Array) -> Array:
    return widen(table.at[index].get(mode="fill", fill_value=0))


def _fit(x: Array, like: Any) -> Array:
    """A result that only the gradient reads. Its length varies with torch's choice of kernel."""
    if x.ndim != len(like.shape):
        return jnp.zeros(like.shape, like.dtype)
    return lax.pad(x, np.zeros((), x.dtype), [(0, n - m, 0) for n, m in zip(like.shape, x.shape)])


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    ctx: Context, weight: Array, indices: Array, offsets: Array, _by_frequency: bool, mode: int,
    _sparse: bool, scales: Array | None, _with_last_offset: bool, padding: int,
) -> tuple[Array, ...]:  # fmt: skip
    ctx.check_range(indices, 0, weight.shape[0], "embedding_bag: index {} is out of range")
    ordered = (offsets[:1] == 0).all() & (jnp.diff(offsets, append=indices.shape[0]) >= 0).all()
    ctx.check(ordered, "embedding_bag: offsets must rise from 0 to at most the number of indices")
    bags = ctx.shape[0]
    bag, sizes = _members(indices, offsets, bags, padding)
    rows, winners = _rows(weight, indices), sizes
    if mode == _MAX and indices.shape[0]:
        plain, places = lax.stop_gradient(rows), jnp.arange(indices.shape[0])[:, None]
        # As in torch, a NaN wins only as the first of its bag, and the first of equals wins.
        leads = places == jnp.take(jax.ops.segment_min(places, bag, bags), bag, 0, mode="clip")
        plain = jnp.where(jnp.isnan(plain), jnp.where(leads, np.inf, -np.inf), plain)
        best = jnp.take(jax.ops.segment_max(plain, bag, bags), bag, 0, mode="clip")
        first = jax.ops.segment_min(jnp.where(plain == best, places, len(places)), bag, bags)
        filled = sizes[:, None] > 0
        result = jnp.where(filled, jnp.take_along_axis(rows, first, 0, mode="clip"), 0)
        winners = jnp.where(filled, jnp.take(indices, first, mode="clip"), 0)
    else:
        rows = rows if scales is None else rows * widen(scales)[:, None]
        result = jax.ops.segment_sum(rows, bag, bags)
        if mode == _MEAN:
            result /= jnp.maximum(sizes, 1)[:, None].astype(result.dtype)
    return result, *map(_fit, (_bag_of(indices, offsets), sizes, winners), ctx.out[1:])


def _is_plain(*args: Any) -> bool:
    """Neither scaled by frequency, for which torch's kernels disagree, nor sparse."""
    return not args[7] and not args[9]


@rule("_embedding_bag_backward", supports=_is_plain)
def _embedding_bag_backward(
    ctx: Context, grad: Array, indices: Array, offsets: Array, _bag: Array, _sizes: Array,
    winners: Array, _count: int, _by_frequency: bool, mode: int, _sparse: bool,
    scales: Array | None, padding: int,
) -> Array:  # fmt: skip
    grad = widen(grad)
    bag, sizes = _members(indices, offsets, grad.shape[0], padding)
    zeros = jnp.zeros(ctx.shape, grad.dtype)
    if mode == _MAX:
        return zeros.at[winners, jnp.arange(grad.shape[1])].add(jnp.where(sizes[:, None], grad, 0))
    if mode == _MEAN:
        grad /= jnp.maximum(sizes, 1)[:, None].astype(grad.dtype)
    rows = _rows(grad, bag)
    return zeros.at[indices].add(rows if scales is None else rows * widen(scales)[:, None])


@rule("_embedding_bag_per_sample_weights_backward")
def _scales_backward(
    ctx: Context, grad: Array, weight: Array, indices: Array, offsets: Array, _bag: Array,
    _mode: int, padding: int,
) -> Array:  # fmt: skip
    bag, _ = _members(indices, offsets, grad.shape[0], padding)
    return (_rows(grad, bag) * _rows(weight, indices)).sum(1)


@rule("embedding_renorm")
def _renorm(ctx: Context, weight: Array, indices: Array, most: float, p: float) -> Array:
    """What `max_norm` does to the rows that a lookup reads."""
    size = weight.shape[0]
    ctx.check_range(indices, -size, size, "embedding: index {} is out of range")
    rows = widen(weight[indices.ravel()])
    norms = jnp.linalg.norm(rows, p, axis=1, keepdims=True)
    rows = jnp.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return weight.at[indices.ravel()].set(rows.astype(weight.dtype))
