"""Sorting, order statistics and searches. As in torch, NaN is larger than every number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator, is_exact, promoted
from torch_bridge.ops.arrays import cast, common, full, select, widen
from torch_bridge.ops.axes import at_least_1d, axis, is_empty, resized
from torch_bridge.ops.indexing import checked, take_along
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

Pair = tuple[Array, Array]  # Values, and their positions in the input.

# Up to this many pairs, comparing them all is faster than sorting.
_ALL_PAIRS = 2**22


def _integer_keys(x: Array) -> Array:
    """Integers in the order of the floats, with both zeros equal and every NaN last."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.int32)
    size = bits & 0x7FFFFFFF
    return jnp.where(x != x, 0x7FFFFFFF, jnp.where(bits < 0, -size, size))


def ascending(ctx: Context, x: Array, dim: int) -> Pair:
    """A stable sort."""
    order = lax.broadcasted_iota(np.int32, x.shape, dim)
    packs = ctx.has(Kernel.PACKED_SORT) and jax.enable_x64.value and not is_empty(x.shape)
    if not packs or accumulator(x.dtype) != np.float32:
        return lax.sort_key_val(x, order, dim)
    # On the CPU, one array of integers sorts four times as fast as floats with their positions.
    packed = (cast(_integer_keys(widen(x)), np.int64) << 32) | cast(order, np.int64)
    order = cast(lax.sort(packed, dim, is_stable=False), np.int32)
    return take_along(x, order, dim), order


def run_starts(x: Array, dim: int) -> Array:
    """Where an entry differs from the one before it."""
    first = lax.broadcasted_iota(np.int32, x.shape, dim) == 0
    return first | (x != jnp.roll(x, 1, dim))


def _shaped(ctx: Context, *results: Array) -> Any:
    return tuple(lax.reshape(result, ctx.shape) for result in results)


def _pick(ctx: Context, ordered: Pair, rank: Any, dim: int) -> Pair:
    rank = jnp.broadcast_to(cast(rank, np.int32), resized(ordered[0].shape, dim, 1))
    return _shaped(ctx, *(take_along(part, rank, dim) for part in ordered))


@rule("sort.default", "sort.stable")
def _sort(ctx: Context, x: Array, dim: int, descending: bool, stable: Any = None) -> Pair:
    x, dim = at_least_1d(x), axis(x, dim)
    if not descending:
        return _shaped(ctx, *ascending(ctx, x, dim))
    # Reversing before as well as after keeps equal entries in their order.
    values, order = (lax.rev(part, [dim]) for part in ascending(ctx, lax.rev(x, [dim]), dim))
    return _shaped(ctx, values, cast(x.shape[dim] - 1, np.int32) - order)


@rule("topk")
def _topk(ctx: Context, x: Array, k: Any, dim: int, largest: bool, ordered: bool) -> Pair:
    if is_empty(ctx.shape) or not x.ndim:
        return (full(ctx.shape, 0, x.dtype) if x.ndim else x), full(ctx.shape, 0, np.int32)
    dim, key = axis(x, dim), widen(lax.stop_gradient(x))
    if is_exact(x.dtype):
        key = key if largest else ~key
    else:
        # XLA orders by bits, so a NaN goes to the end that its sign names.
        nan = np.nan if largest else -np.nan
        key = select(key != key, nan, key if largest else -key, key.dtype)
    order = jnp.moveaxis(lax.top_k(jnp.moveaxis(key, dim, -1), k)[1], -1, dim)
    return take_along(x, order, dim), order


@rule("kthvalue.default")
def _kthvalue(ctx: Context, x: Array, k: Any, dim: int, keep: bool) -> Pair:
    return _pick(ctx, ascending(ctx, at_least_1d(x), axis(x, dim)), k - 1, axis(x, dim))


def _median(skip_nan: bool) -> Callable[..., Any]:
    def lower(ctx: Context, x: Array, dim: int | None = None, keep: bool = False) -> Any:
        if dim is None:
            return (
                full((), np.nan, np.float32) if is_empty(x.shape) else lower(ctx, x.ravel(), 0)[0]
            )
        x, dim = at_least_1d(x), axis(x, dim)
        numbers = jnp.sum(x == x, dim, np.int32, keepdims=True)
        rank = jnp.maximum(numbers - 1, 0) // 2
        if not skip_nan:
            rank = jnp.where(numbers < x.shape[dim], numbers, rank)
        return _pick(ctx, ascending(ctx, x, dim), rank, dim)

    return lower


rule("median.default", "median.dim")(_median(skip_nan=False))
rule("nanmedian.default", "nanmedian.dim")(_median(skip_nan=True))


@rule("mode.default")
def _mode(ctx: Context, x: Array, dim: int, keep: bool) -> Pair:
    x, dim = at_least_1d(x), axis(x, dim)
    if is_empty(x.shape):
        return full(ctx.shape, 0, x.dtype), full(ctx.shape, 0, np.int32)
    values, order = ascending(ctx, x, dim)
    rank = lax.broadcasted_iota(np.int32, x.shape, dim)
    run = rank - lax.cummax(select(run_starts(values, dim), rank, 0, np.int32), dim)
    return _pick(ctx, (values, order), lax.expand_dims(lax.argmax(run, dim, np.int32), [dim]), dim)


def bisect(rows: Array, values: Array, right: bool) -> Array:
    """Where the values go in the rows. It probes as torch does, so NaN lands in the same place."""
    size = rows.shape[-1]

    def step(_: Any, bounds: Pair) -> Pair:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        probe = take_along(rows, middle, rows.ndim - 1)
        above = ~(probe > values if right else probe >= values) & (low < high)
        return lax.select(above, middle + 1, low), lax.select(above, high, middle)

    bounds = full(values.shape, 0, np.int32), full(values.shape, size, np.int32)
    if is_empty(rows.shape):
        return bounds[0]
    return lax.fori_loop(0, size.bit_length() if isinstance(size, int) else 31, step, bounds)[0]


@rule("searchsorted")
def _searchsorted(
    ctx: Context, rows: Array, values: Any, *, out_int32: bool, right: bool,
    side: str | None = None, sorter: Array | None = None,
) -> Array:  # fmt: skip
    if sorter is not None:
        rows = take_along(rows, checked(ctx, sorter, rows.shape[-1], "a sequence"), rows.ndim - 1)
    dtype = promoted(rows, values)
    rows, values = cast(rows, dtype), cast(values, dtype)
    values = jnp.ravel(values) if rows.ndim == 1 else values
    return lax.reshape(bisect(rows, values, right or side == "right"), ctx.shape)


@rule("bucketize")
def _bucketize(ctx: Context, values: Any, boundaries: Array, **options: Any) -> Array:
    return _searchsorted(ctx, boundaries, values, **options)


@rule("isin")
def _isin(ctx: Context, elements: Any, tests: Any, *, assume_unique: bool, invert: bool) -> Array:
    elements, tests = (jnp.ravel(x) for x in common(elements, tests))
    pairs = elements.size * tests.size
    if not isinstance(pairs, int) or pairs <= _ALL_PAIRS:
        found = jnp.any(elements[:, None] == tests, 1)
    else:
        tests = lax.sort(tests)
        found = take_along(tests, jnp.searchsorted(tests, elements), 0) == elements
    return lax.reshape(~found if invert else found, ctx.shape)
