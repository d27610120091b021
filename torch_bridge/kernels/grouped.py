"""Grouped matrix products for a GPU, each as one Pallas kernel whose tiles run in parallel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from torch_bridge.kernels.sweep import Backend

Span = tuple[Any, int, Any]  # Where a tile starts along an axis, its length, and where data ends.


def _window(ref: Any, lead: tuple[Any, ...], rows: Span, columns: Span) -> tuple[Any, Array]:
    inside = [start + jnp.arange(size) < end for start, size, end in (rows, columns)]
    tile = ref.at[(*lead, pl.ds(*rows[:2]), pl.ds(*columns[:2]))]
    return tile, inside[0][:, None] & inside[1][None, :]


def _load(ref: Any, rows: Span, columns: Span, *lead: Any) -> Array:
    tile, mask = _window(ref, lead, rows, columns)
    return triton.load(tile, mask=mask, other=0)


def _store(ref: Any, value: Array, rows: Span, columns: Span, *lead: Any) -> None:
    tile, mask = _window(ref, lead, rows, columns)
    triton.store(tile, value.astype(ref.dtype), mask=mask)


@dataclasses.dataclass(frozen=True)
class InTriton:
    """Products over groups of consecutive rows. `ends` rise, and stay among the rows."""

    backend: Backend

    def _blocks(self, dtype: np.dtype, rows: int, columns: int, depth: int) -> list[int]:
        most = (128, 128, 32) if dtype.itemsize == 2 else (64, 64, 32)
        return list(map(self.backend.block, (rows, columns, depth), most))

    def _call(self, kernel: Callable[..., None], count: int, shape: Any, *arrays: Array) -> Array:
        with jax.enable_x64(False):
            return pl.pallas_call(
                kernel,
                out_shape=jax.ShapeDtypeStruct(shape, arrays[-1].dtype),
                grid=(count,),
                compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
                interpret=self.backend.interpreted,
                name="grouped_product",
            )(*arrays)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        """Each row of `x` times its group's matrix. Rows after the last group give zeros."""
        (rows, depth), width = x.shape, matrices.shape[1 if transposed else 2]
        high, wide, deep = self._blocks(x.dtype, -(-rows // len(ends)), width, depth)
        sizes = jnp.diff(ends, prepend=np.int32(0))
        counts = -(-sizes // high)
        tile_ends = jnp.cumsum(counts, dtype=np.int32)
        # Each group may end in a tile that is not full. Tiles to spare start after the last group.
        tiles = jnp.arange(min(rows, rows // high + len(ends)), dtype=np.int32)
        groups = (tiles[:, None] >= tile_ends[:-1]).sum(1, dtype=np.int32)
        firsts = (ends - sizes)[groups] + (tiles - (tile_ends - counts)[groups]) * high
        across = pl.cdiv(width, wide)

        def kernel(groups: Any, firsts: Any, ends: Any, x: Any, matrices: Any, out: Any) -> None:
            tile, column = lax.div(pl.program_id(0), across), lax.rem(pl.program_id(0), across)
            group, first = groups[tile], firsts[tile]
            own, columns = (first, high, ends[group]), (column * wide, wide, width)

            def step(number: Array, total: Array) -> Array:
                summed = number * deep, deep, depth
                spans = (columns, summed) if transposed else (summed, columns)
                factors = _load(x, own, summed), _load(matrices, *spans, group)
                return total + self.backend.dot(*factors, (1, int(transposed)))

            @pl.when(first < own[2])
            def _() -> None:
                zeros = jnp.zeros((high, wide), np.float32)
                _store(out, lax.fori_loop(0, pl.cdiv(depth, deep), step, zeros), own, columns)

        count = len(tiles) * across
        result = self._call(kernel, count, (rows, width), groups, firsts, ends, x, matrices)
        return jnp.where(jnp.arange(rows, dtype=np.int32)[:, None] < ends[-1], result, 0)

    @functools.partial(jax.jit, static_argnums=0)
    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        """For each group, the sum of the outer products of its rows."""
        (rows, height), width = left.shape, right.shape[1]
        high, wide, deep = self._blocks(left.dtype, height, width, -(-rows // len(ends)))
        down, across = pl.cdiv(height, high), pl.cdiv(width, wide)

        def kernel(bounds: Any, left: Any, right: Any, out: Any) -> None:
            line, column = lax.div(pl.program_id(0), across), lax.rem(pl.program_id(0), across)
            group = lax.div(line, down)
            first, end = bounds[group], bounds[group + 1]
            spans = (lax.rem(line, down) * high, high, height), (column * wide, wide, width)

            def step(number: Array, total: Array) -> Array:
                own = first + number * deep, deep, end
                factors = _load(left, own, spans[0]), _load(right, own, spans[1])
                return total + self.backend.dot(*factors, (0, 0))

            steps, zeros = (
                lax.div(end - first + deep - 1, deep),
                jnp.zeros((high, wide), np.float32),
            )
            _store(out, lax.fori_loop(0, steps, step, zeros), *spans, group)

        shape = len(ends), height, width
        return self._call(
            kernel, len(ends) * down * across, shape, jnp.pad(ends, (1, 0)), left, right
        )
