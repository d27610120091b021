"""Subscripts with tensors, `x[i, :, mask]` and its assignment, and other uses of masks."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import broadcast, cast, full, select
from torch_bridge.ops.axes import is_empty
from torch_bridge.ops.binary import plus
from torch_bridge.ops.indexing import checked, narrowed, read, update, wrapped, writer
from torch_bridge.ops.registry import Context, rule

Indices = Sequence[Array | None]


def count(mask: Array) -> Array:
    """How many entries are true."""
    return lax.reduce_sum(cast(mask, np.int32), range(mask.ndim))


def ranks(mask: Array) -> Array:
    """For each true entry of the flattened mask, how many come before it."""
    return lax.cumsum(cast(jnp.ravel(mask), np.int32)) - 1


def positions(mask: Array, length: Any) -> Array:
    """The flat positions of the first `length` true entries; beyond them, the mask's size."""
    found = full((length,), mask.size, np.int32)
    if is_empty(mask.shape) or is_empty(found.shape):
        return found
    slots = select(jnp.ravel(mask), ranks(mask), length, np.int32)
    return found.at[slots].set(lax.iota(np.int32, mask.size), mode="drop")


def unravel(flat: Array, shape: Sequence[Any]) -> list[Array]:
    """The coordinates of flat positions. One past the end stays out of range."""
    coordinates = []
    for size in shape[:0:-1]:
        size = cast(1 if is_empty([size]) else size, flat.dtype)
        coordinates.append(lax.rem(flat, size))
        flat = lax.div(flat, size)
    return [flat, *coordinates[::-1]]


@dataclasses.dataclass
class _Subscript:
    """The tensors of a subscript, under the first dimension that each one indexes."""

    integers: dict[int, Array]
    masks: dict[int, Array]
    dims: list[int]  # Every dimension that is indexed.

    @classmethod
    def parse(cls, indices: Indices) -> "_Subscript":
        self, dim = cls({}, {}, []), 0
        for index in indices:
            width = 1
            if index is not None:
                if index.dtype in (bool, np.uint8):
                    self.masks[dim], width = cast(index, bool), index.ndim
                else:
                    self.integers[dim] = index
                self.dims += range(dim, dim + width)
            dim += width
        return self

    @property
    def at(self) -> int:
        """Where the indices' axes go in the result: in place if they are adjacent, else first."""
        return self.dims[0] if self.dims[-1] - self.dims[0] == len(self.dims) - 1 else 0

    @property
    def shape(self) -> tuple[Any, ...]:
        """The broadcast shape of the indices, with every mask taken to select one entry."""
        shapes = [index.shape for index in self.integers.values()]
        return lax.broadcast_shapes(*shapes, (1,) if self.masks else ())

    def lengths_agree(self, length: Any) -> Array:
        """Whether the masks select as many entries as broadcast with the rest to `length`."""
        counts = jnp.stack([count(mask) for mask in self.masks.values()])
        reached = jnp.any(counts == length) | (self.shape[-1] == length)
        return jnp.all((counts == length) | (counts == 1)) & reached

    def coordinates(self, ctx: Context, x: Array, length: Any, check: bool) -> list[Array]:
        """An integer index for each of `dims`, with every mask made `length` long."""
        found = {}
        for dim, index in self.integers.items():
            size = x.shape[dim]
            if check:
                found[dim] = checked(ctx, index, size, f"dimension {dim}", wrap=True)
            else:
                found[dim] = wrapped(narrowed(index, size), size)
        for dim, mask in self.masks.items():
            flat = positions(mask, length)
            if len(self.masks) + len(self.integers) > 1:
                flat = select(count(mask) == 1, flat[:1], flat, flat.dtype)
            found.update(enumerate(unravel(flat, mask.shape), dim))
        return [found[dim] for dim in self.dims]


@rule("index.Tensor", "index.Tensor_hacked_twin")
def _index(ctx: Context, x: Array, indices: Indices, check: bool = True) -> Array:
    subscript = _Subscript.parse(indices)
    length = None
    if subscript.masks:
        length = ctx.shape[subscript.at + len(subscript.shape) - 1]
        observed = count(next(iter(subscript.masks.values())))
        alone = len(subscript.masks) + len(subscript.integers) == 1
        ctx.guard(observed, length, None if alone else subscript.lengths_agree(length))
    coordinates = subscript.coordinates(ctx, x, length, check and not is_empty(ctx.shape))
    return read(x, subscript.dims, coordinates, subscript.at)


rule("_unsafe_index")(functools.partial(_index, check=False))


def _fit(values: Array, rank: int) -> Array:
    """The values with leading ones added or removed to make `rank` dimensions."""
    shape = (1,) * rank + values.shape
    return lax.reshape(values, shape[len(shape) - rank :])


def _put_masked(ctx: Context, x: Array, dim: int, mask: Array, values: Array, add: bool) -> Array:
    """`x[..., mask] = values`, as a selection whose shapes do not depend on the mask."""
    values = _fit(values, x.ndim - mask.ndim + 1)
    length = values.shape[dim]
    if length == 1:
        values = lax.expand_dims(values, range(dim, dim + mask.ndim - 1))
    else:
        message = f"a mask that selects {{}} entries is assigned {length} values"
        ctx.check(count(mask) == length, message, count(mask))
        values = read(values, [dim], [lax.reshape(ranks(mask), mask.shape)], dim)
    values = plus(x, values) if add else values
    mask = lax.broadcast_in_dim(mask, x.shape, range(dim, dim + mask.ndim))
    return select(mask, values, x, x.dtype)


@rule("index_put", "_index_put_impl")
def _index_put(
    ctx: Context, x: Array, indices: Indices, values: Array, accumulate: bool, unsafe: bool = False
) -> Array:
    subscript, values = _Subscript.parse(indices), cast(values, x.dtype)
    masks, at = subscript.masks, subscript.at
    if len(masks) == 1 and not subscript.integers:
        return _put_masked(ctx, x, at, masks[at], values, accumulate)
    rest = [size for dim, size in enumerate(x.shape) if dim not in subscript.dims]
    shape = subscript.shape
    values = _fit(values, len(rest) + len(shape))
    live = None
    if masks:
        length = shape[-1] if shape[-1] != 1 else values.shape[at + len(shape) - 1]
        shape = (*shape[:-1], length)
        if length == 1:
            # Only the masks know how many entries there are: make room for the most there can be.
            counts = jnp.stack([count(mask) for mask in masks.values()])
            length = jnp.where(counts.min() == 0, 0, counts.max())
            shape = (*shape[:-1], max(mask.size for mask in masks.values()))
            live = lax.iota(np.int32, shape[-1]) < length
        ctx.check(subscript.lengths_agree(length), "the masks and values do not broadcast together")
    check = not unsafe and not is_empty((*rest, *shape))
    coordinates = subscript.coordinates(ctx, x, shape[-1] if masks else None, check)
    if live is not None:
        coordinates[0] = select(live, coordinates[0], -1, coordinates[0].dtype)
    values = broadcast(values, (*rest[:at], *shape, *rest[at:]))
    return update(
        writer(ctx, subscript.dims, coordinates, at), x, values, "add" if accumulate else None
    )


rule("_unsafe_index_put")(functools.partial(_index_put, unsafe=True))


@rule("masked_scatter")
def _masked_scatter(ctx: Context, x: Array, mask: Array, source: Array) -> Array:
    mask = broadcast(cast(mask, bool), ctx.shape)
    message = f"masked_scatter has {source.size} values for a mask that selects {{}}"
    ctx.check(count(mask) <= source.size, message, count(mask))
    values = read(jnp.ravel(source), [0], [lax.reshape(ranks(mask), ctx.shape)], 0)
    return select(mask, values, x, ctx.dtype)


@rule("masked_scatter_backward")
def _masked_scatter_backward(ctx: Context, grad: Array, mask: Array, sizes: Any) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, cast(mask, bool))
    found = positions(mask, math.prod(ctx.shape))
    values = select(found < mask.size, read(jnp.ravel(grad), [0], [found], 0), 0, ctx.dtype)
    return lax.reshape(values, ctx.shape)
