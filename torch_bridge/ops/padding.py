"""Operators of our own that a padded graph uses."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_bridge.ops.indexing import narrowed, read
from torch_bridge.ops.registry import Context, rule


def picked(ctx: Context, x: Array, dim: int, places: Array) -> Array:
    """`index_select` without a check. A place out of range reads the nearest entry."""
    return read(x, [dim], [narrowed(places, x.shape[dim])], dim)


def require_range(ctx: Context, index: Array, low: Any, high: Any, message: str) -> None:
    """Raise an IndexError unless `low <= index < high`, for bounds that are inputs."""
    ctx.check_range(index, low, high, message)


def assume(ctx: Context, condition: Array) -> None:
    """A guard on sizes that depend on values."""
    ctx.guard(0, None, jnp.all(condition))


for _operator in (picked, require_range, assume):
    rule(_operator)(_operator)
