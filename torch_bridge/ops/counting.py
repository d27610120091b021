"""Operators that find and count entries.

Where the result's size depends on values, the rule gives the size that capture saw and guards it.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import cast, divide, full, select
from torch_bridge.ops.axes import at_least_1d, axis, is_empty
from torch_bridge.ops.indexing import read
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.sorting import ascending, run_starts
from torch_bridge.ops.subscripts import count, positions, ranks, unravel


@rule("nonzero_static")
def _nonzero_static(ctx: Context, x: Array, *, size: Any, fill_value: int) -> Array:
    if not x.ndim:
        return full(ctx.shape, 0, ctx.dtype)
    flat = positions(cast(x, bool), size)
    found = jnp.stack(unravel(flat, x.shape), 1)
    return select((flat < x.size)[:, None], found, fill_value, ctx.dtype)


@rule("nonzero")
def _nonzero(ctx: Context, x: Array) -> Array:
    ctx.guard(count(cast(x, bool)), ctx.shape[0])
    return _nonzero_static(ctx, x, size=ctx.shape[0], fill_value=0)


@rule("masked_select")
def _masked_select(ctx: Context, x: Array, mask: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, cast(mask, bool))
    ctx.guard(count(mask), ctx.shape[0])
    return read(jnp.ravel(x), [0], [positions(mask, ctx.shape[0])], 0)


def _row_order(ctx: Context, rows: Array) -> Array:
    """The lexicographic order: one stable sort for each column, from the last to the first."""

    def by_column(order: Array, column: Array) -> tuple[Array, None]:
        return lax.sort_key_val(column[order], order)[1], None

    if rows.shape[1] == 1:
        return ascending(ctx, rows[:, 0], 0)[1]
    return lax.scan(by_column, lax.iota(np.int32, rows.shape[0]), rows.T, reverse=True)[0]


def _distinct(ctx: Context, x: Array, dim: int | None, *, sort: bool) -> tuple[Array, ...]:
    """The distinct slices, the inverse and the counts, as far as the operator returns them."""
    if is_empty(x.shape):
        return tuple(full(out.shape, 0, out.dtype) for out in ctx.out)
    x, dim = (jnp.ravel(x), 0) if dim is None else (at_least_1d(x), axis(x, dim))
    size, length = x.shape[dim], ctx.shape[dim] if ctx.shape else 1
    rows = lax.reshape(jnp.moveaxis(x, dim, 0), (size, x.size // size))
    order = _row_order(ctx, rows) if sort else lax.iota(np.int32, size)
    starts = jnp.any(run_starts(read(rows, [0], [order], 0), 0), 1)
    ctx.guard(count(starts), length)
    firsts = positions(starts, length)
    values = read(x, [dim], [read(order, [0], [firsts], 0)], dim)
    inverse = jnp.zeros_like(order).at[order].set(ranks(starts), unique_indices=True)
    counts = jnp.diff(firsts, append=full((1,), size, np.int32))
    return tuple(
        lax.reshape(result, out.shape) if math.prod(out.shape) else full(out.shape, 0, out.dtype)
        for result, out in zip((values, inverse, counts), ctx.out)
    )


rule("_unique", "_unique2")(lambda ctx, x, *flags: _distinct(ctx, x, None, sort=True))
rule("unique_dim")(lambda ctx, x, dim, *flags: _distinct(ctx, x, dim, sort=True))
rule("unique_consecutive")(lambda ctx, x, inverse, counts, dim: _distinct(ctx, x, dim, sort=False))
rule("unique_dim_consecutive")(lambda ctx, x, dim, *flags: _distinct(ctx, x, dim, sort=False))


@rule("bincount")
def _bincount(ctx: Context, x: Array, weights: Array | None, least: Any) -> Array:
    bins = full(ctx.shape, 0, ctx.dtype)
    if is_empty(x.shape):
        return bins
    ctx.check(x >= 0, "bincount only supports non-negative inputs, but got {}", jnp.min(x))
    x = cast(x, jnp.result_type(int))
    ctx.guard(jnp.maximum(jnp.max(x) + 1, least), ctx.shape[0])
    return bins.at[x].add(cast(1 if weights is None else weights, ctx.dtype), mode="drop")


@rule("repeat_interleave.Tensor")
def _repeat_interleave(ctx: Context, repeats: Array, *, output_size: Any) -> Array:
    ctx.check(repeats >= 0, "repeats can not be negative")
    total = jnp.sum(repeats)
    if output_size is None:
        ctx.guard(total, ctx.shape[0])
    else:
        ctx.check(total == output_size, f"the repeats add up to {{}}, not {output_size}", total)
    if is_empty(ctx.shape):
        return full(ctx.shape, 0, ctx.dtype)
    return lax.cumsum(full(ctx.shape, 0, np.int32).at[lax.cumsum(repeats)].add(1, mode="drop"))


@rule("histc", supports=lambda x, *bins: x.dtype.itemsize >= 4)  # torch bins halves in half.
def _histc(ctx: Context, x: Array, bins: int, low: Any, high: Any) -> Array:
    counts, x = full(ctx.shape, 0, np.int32), jnp.ravel(x)
    if is_empty(x.shape):
        return counts
    if low == high:
        low, high = jnp.min(x), jnp.max(x)
        ctx.check(jnp.isfinite(low) & jnp.isfinite(high), "the range of histc is not finite")
        low, high = low - (low == high), high + (low == high)
    low, high = cast(low, x.dtype), cast(high, x.dtype)
    index = jnp.minimum(cast(divide((x - low) * bins, high - low), np.int32), bins - 1)
    return counts.at[jnp.where((x >= low) & (x <= high), index, bins)].add(1, mode="drop")
