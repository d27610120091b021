"""The operator that writes new keys and values to their pages, and attends over those."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.sharding import PartitionSpec

from torch_bridge.kernels.paged import Paged, Tiles
from torch_bridge.ops.kernels import backend_of
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

_NAME = "torch_bridge::paged_attention"
_WIDEST_HEAD = 256
# Query, key and value are [tokens, heads, features], and their tokens are those of the tiles.
torch.library.define(
    _NAME,
    "(Tensor query, Tensor key, Tensor value, Tensor keys, Tensor values, Tensor[] tiles, "
    "Tensor? sinks, float scale, float? cap, int? window) -> (Tensor, Tensor, Tensor)",
)
paged_attention = torch.ops.torch_bridge.paged_attention


@torch.library.register_fake(_NAME)
def _blanks(query: Any, key: Any, value: Any, keys: Any, values: Any, *_: Any) -> Any:
    result = query.new_empty(*query.shape[:2], value.shape[2])
    return result, torch.empty_like(keys), torch.empty_like(values)


def head_axes(mesh: Any, batch_axes: tuple[Any, ...], heads: int) -> tuple[Any, ...] | None:
    """The axes of a mesh that split the heads of the pages. Those that split weights come first."""
    chosen = []
    for axis in sorted(mesh.shape, key=batch_axes.__contains__):
        if heads % mesh.shape[axis] == 0:
            heads //= mesh.shape[axis]
            chosen.append(axis)
    return tuple(chosen) or None


@rule(_NAME)
def _paged_attention(
    ctx: Context, query: Array, key: Array, value: Array, keys: Array, values: Array, tiles: Any,
    sinks: Array | None, scale: float, cap: float | None, window: int | None,
) -> Any:  # fmt: skip
    tiles, page, backend = Tiles(*tiles), keys.shape[1], backend_of(ctx)
    width = max(key.shape[2], value.shape[2])
    row = width * key.dtype.itemsize * (key.shape[1] if backend.form == "mosaic" else 1)
    sizes = Paged.block_for(backend.form, page, row), key.shape[2], value.shape[2]
    is_whole = all(backend.block(size) == size for size in sizes) and sizes[0] % 16 == 0
    fits = is_whole and width <= _WIDEST_HEAD and key.dtype.name in ctx.target.pallas_dtypes
    if not (fits and ctx.has(Kernel.TILED_ATTENTION)):
        backend = dataclasses.replace(backend, form="xla")
    height, block = len(query) // len(tiles.first), Paged.block_for(backend.form, page, row)
    attend = functools.partial(_attend, Paged(backend, scale, cap, window, height, page, block))
    if (mesh := ctx.target.mesh) is not None:
        axes = head_axes(mesh, ctx.target.batch_axes, key.shape[1])
        new, stored = PartitionSpec(None, axes), PartitionSpec(None, None, axes)
        specs = new, new, new, stored, stored, PartitionSpec(), PartitionSpec(axes)
        attend = jax.shard_map(  # type: ignore[assignment]
            attend, mesh=mesh, in_specs=specs, out_specs=(new, stored, stored), check_vma=False
        )
    return attend(query, key, value, keys, values, tiles, sinks)


@functools.partial(jax.jit, static_argnums=0)
def _attend(
    paged: Paged, query: Array, key: Array, value: Array, keys: Array, values: Array, tiles: Tiles,
    sinks: Array | None,
) -> Any:  # fmt: skip
    count, heads, height = len(tiles.first), key.shape[1], paged.height
    steps = jnp.arange(height, dtype=np.int32)
    numbers, offsets = jnp.divmod(tiles.first[:, None] + steps, np.int32(paged.page))
    pages = jnp.take_along_axis(tiles.table, numbers % tiles.table.shape[1], 1, mode="clip")
    pages = jnp.where(steps < tiles.count[:, None], pages, 0)  # No sequence gets the first page.
    twice = 2 if len(key) == 1 else 1  # XLA would write a lone row as a slice, and on a copy.
    at = pages.ravel().repeat(twice), offsets.ravel().repeat(twice)
    keys, values = (
        stored.at[at].set(new.reshape(len(new), -1).repeat(twice, 0), mode="promise_in_bounds")
        for stored, new in ((keys, key), (values, value))
    )
    rows = query.reshape(count, height, heads, -1, query.shape[2]).transpose(0, 2, 3, 1, 4)
    if sinks is not None:
        sinks = sinks.repeat(height).reshape(heads, -1, 1)
    result = paged(rows.reshape(count, heads, -1, query.shape[2]), keys, values, tiles, sinks)
    result = result.reshape(*rows.shape[:-1], -1).transpose(0, 3, 1, 2, 4)
    return result.reshape(*query.shape[:2], -1), keys, values
