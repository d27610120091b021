"""Products that leave out padding and rows of zeros, which only a run can find.

The rows that count are gathered, and a branch multiplies the fewest eighths that hold them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.registry import Context, rule

_EIGHTHS = (3, 4, 5, 6, 7)
_TILE = 8  # Rows, of which a branch takes a multiple.
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # In the bits of a float32.


def _kinds(x: Array) -> tuple[Array, Array]:
    """The rows of zeros, and the finite ones. XLA would store the input of a single reduction."""
    bits, zero = lax.bitcast_convert_type(x, np.int32) & _MAGNITUDE, np.int32(0)
    either, most = lax.reduce(
        (bits, bits), (zero, zero), lambda a, b: (a[0] | b[0], lax.max(a[1], b[1])), (1,)
    )
    return either == 0, most < _INFINITY


def _take(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="promise_in_bounds")


def _ranked(*groups: Array) -> tuple[Array, Array]:
    """The rows in the order of the groups that they fall into, and each row's place in that."""
    counts = jnp.cumsum(jnp.concatenate(groups), dtype=np.int32).reshape(len(groups), -1)
    places = jnp.where(jnp.stack(groups), counts - 1, 0).sum(0, dtype=np.int32)
    rows = jnp.arange(len(places), dtype=np.int32)
    return jnp.zeros_like(rows).at[places].set(rows, mode="promise_in_bounds"), places


def _fewest(needed: Array, rows: int, part: Callable[[int], Array], whole: Any) -> Array:
    sizes = sorted({-(-rows * eighths // (8 * _TILE)) * _TILE for eighths in _EIGHTHS})
    branches = [functools.partial(part, size) for size in sizes]
    return lax.switch((np.array(sizes, np.int32) < needed).sum(dtype=np.int32), [*branches, whole])


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _by_rows(
    x: Array, weight: Array, padding: Array, has_zeros: bool, axis: int, precision: Any
) -> Array:
    def product(x: Array) -> Array:
        return lax.dot_general(x, weight, (((1,), (axis,)), ((), ())), precision)

    # One row of zeros is computed for them all, so that a weight's NaN reaches them as in eager.
    zeros = jnp.logical_and(*_kinds(x)) & ~padding if has_zeros else jnp.zeros_like(padding)
    order, places = _ranked(live := ~(zeros | padding), zeros, padding)
    count = live.sum(dtype=np.int32) + zeros.any()
    places = jnp.clip(places, 0, jnp.maximum(count - 1, 0))
    return _fewest(
        count, len(x), lambda size: _take(product(_take(x, order[:size])), places),
        lambda: product(x),
    )  # fmt: skip


@functools.partial(jax.jit, static_argnums=3)
def _over_rows(left: Array, right: Array, padding: Array, precision: Any) -> Array:
    def product(pick: Callable[[Array], Array]) -> Array:
        first, second = (jnp.where(pick(padding)[:, None], 0, pick(x)) for x in (left, right))
        return lax.dot_general(first, second, (((0,), (0,)), ((), ())), precision)

    one, other = _kinds(left), _kinds(right)
    dead = padding | (one[0] & other[1]) | (other[0] & one[1])
    order, _ = _ranked(~dead, dead)
    return _fewest(
        (~dead).sum(dtype=np.int32), len(left),
        lambda size: product(lambda x: _take(x, order[:size])), lambda: product(lambda x: x),
    )  # fmt: skip


def _mask(padding: Array | None, x: Array) -> Array:
    return jnp.zeros(len(x), bool) if padding is None else padding


def linear_of_live_rows(
    ctx: Context, x: Array, weight: Array, bias: Array | None, rows: bool, padding: Array | None,
    has_zeros: bool,
) -> Array:  # fmt: skip
    """As `linear`, with anything in the rows that are `padding`."""
    precision = ctx.precision_for(x.dtype)
    y = _by_rows(x, weight, _mask(padding, x), has_zeros, int(rows), precision)
    return y if bias is None else y + bias


def sum_over_live_rows(ctx: Context, left: Array, right: Array, padding: Array | None) -> Array:
    """`left.T @ right` without the rows that are `padding`, as a weight's gradient is."""
    return _over_rows(left, right, _mask(padding, left), ctx.precision_for(left.dtype))


rule(linear_of_live_rows)(linear_of_live_rows)
rule(sum_over_live_rows)(sum_over_live_rows)
