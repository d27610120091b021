"""A mixture of experts in which each device sorts its own tokens, its own experts' first.

Arrays in that order have a block for each device. Along the axis that splits the experts, all
devices have the same tokens, and each gives results only for those of its own experts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.grouped import apply_groups, way_on_device
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Target


def blocks(target: Target) -> PartitionSpec:
    """The layout of an array in the sorted order."""
    return PartitionSpec((*target.batch_axes, *_expert_axes(target)))


def _expert_axes(target: Target) -> tuple[Any, ...]:
    return () if target.expert_axis is None else (target.expert_axis,)


def _each(target: Target, function: Callable[..., Any], given: str, gives: str) -> Any:
    """A function on each device. Arrays are split by "tokens", by "experts", or are "sorted"."""
    specs = {
        "tokens": PartitionSpec(target.batch_axes or None),
        "experts": PartitionSpec(target.expert_axis),
        "sorted": blocks(target),
    }
    takes = tuple(map(specs.get, given.split()))
    return jax.shard_map(
        function, mesh=target.mesh, in_specs=takes, out_specs=specs[gives], check_vma=False
    )


def routed(ctx: Context, ids: Array, experts: int) -> list[Array]:
    """The ids sorted, their places among the device's, which are its own, and its groups' ends."""
    ctx.check((ids >= 0), "a token is sent to an expert with a negative number")
    axes = _expert_axes(ctx.target)

    def sort(ids: Array) -> list[Array]:
        shards = lax.axis_size(axes) if axes else 1
        count, narrow = experts // shards, jnp.minimum(ids, experts).astype(np.int32)
        first = (lax.axis_index(axes) if axes else 0) * np.int32(count)
        # A token that is sent to no expert goes with those of the last.
        is_own = (narrow >= first) & ((narrow < first + count) | (first + count == experts))
        keys = jnp.where(is_own, narrow - first, count + 1)
        keys, places = lax.sort((keys, lax.iota(np.int32, len(ids))), num_keys=1)
        ends = (keys <= jnp.arange(count, dtype=np.int32)[:, None]).sum(1, dtype=np.int32)
        return [ids[places], places, keys <= count, ends]

    return _each(ctx.target, sort, "tokens", "sorted")(ids)


def taken(ctx: Context, x: Array, places: Array) -> Array:
    """Rows of the tokens, in the sorted order."""

    def take(x: Array, places: Array) -> Array:
        return x.at[places.astype(np.int32)].get(mode="clip")

    return _each(ctx.target, take, "tokens sorted", "sorted")(x, places)


def returned(ctx: Context, rows: Array, places: Array) -> Array:
    """For each token, the sum of the rows that have its place."""
    target, axes = ctx.target, _expert_axes(ctx.target)

    def give(rows: Array, places: Array) -> Array:
        count = ctx.shape[0] // (lax.axis_size(target.batch_axes) if target.batch_axes else 1)
        sums = jnp.zeros((count, *rows.shape[1:]), widen(rows).dtype)
        sums = sums.at[places.astype(np.int32)].add(widen(rows), mode="clip").astype(rows.dtype)
        return lax.psum(sums, axes) if axes else sums

    return _each(target, give, "sorted sorted", "tokens")(rows, places)


@dataclasses.dataclass(frozen=True)
class _Own:
    """Another way on each device, for its own block and its own experts."""

    way: Any
    target: Target

    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        def own(*arrays: Array) -> Array:
            return self.way.apply(transposed, *arrays)

        return _each(self.target, own, "sorted experts sorted", "sorted")(x, matrices, ends)

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        def own(*arrays: Array) -> Array:
            sums, axes = self.way.outer(*arrays), self.target.batch_axes
            return lax.psum(widen(sums), axes).astype(sums.dtype) if axes else sums

        return _each(self.target, own, "sorted sorted sorted", "experts")(left, right, ends)


def routed_product(ctx: Context, x: Array, matrices: Array, ends: Array, transposed: bool) -> Array:
    """Each device's rows times the matrices of their experts."""
    way = _Own(way_on_device(ctx, len(x), x.dtype, True), ctx.target)
    return apply_groups(way, transposed, x, matrices, ends)


for _operator in (routed, taken, returned, routed_product):
    rule(_operator)(_operator)
