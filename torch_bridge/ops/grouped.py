"""Grouped matrix products, which mixtures of experts are made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.compat import torch_private
from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

_LARGEST_TILE = 256


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Products over groups of consecutive rows, one tile of rows at a time.

    Except on a TPU, XLA expands a ragged product into one of every row with every group's matrix.
    This loop does little more than the useful work, and never reads an idle expert's weights.
    """

    precision: lax.Precision
    transposed: bool  # Whether the matrices lie in memory with the contracted axis last.

    def _dot(self, left: Array, right: Array, axes: tuple[int, int]) -> Array:
        numbers = (((axes[0],), (axes[1],)), ((), ()))
        return lax.dot_general(left, right, numbers, self.precision, accumulator(left.dtype))

    def _loop(self, ends: Array, rows: int, visit: Callable[..., Array], result: Array) -> Array:
        """Fold `visit(result, group, tile_of, start, belongs)` over the tiles."""
        mean = -(-rows // len(ends))
        height = min(rows, _LARGEST_TILE, 1 if mean == 1 and rows <= 8 else -(-mean * 5 // 32) * 8)
        sizes = jnp.diff(ends, prepend=np.int32(0))
        counts = -(-sizes // height)
        tile_ends = jnp.cumsum(counts, dtype=np.int32)

        def body(tile: Array, result: Array) -> Array:
            group = (tile >= tile_ends).sum(dtype=np.int32)
            first = ends[group] - sizes[group] + (tile - tile_ends[group] + counts[group]) * height
            start = jnp.minimum(first, rows - height)
            at = start + jnp.arange(height, dtype=np.int32)[:, None]
            tile_of = functools.partial(
                lax.dynamic_slice_in_dim, start_index=start, slice_size=height
            )
            return visit(result, group, tile_of, start, (at >= first) & (at < ends[group]))

        return lax.fori_loop(np.int32(0), tile_ends[-1], body, result)

    def apply(self, x: Array, matrices: Array, ends: Array) -> Array:
        """Each row of `x` times its group's matrix. Rows after the last group give zeros."""

        def visit(result: Array, group: Array, tile_of: Any, start: Array, belongs: Array) -> Array:
            product = self._dot(tile_of(x), matrices[group], (1, int(self.transposed)))
            product = jnp.where(belongs, product.astype(x.dtype), tile_of(result))
            return lax.dynamic_update_slice_in_dim(result, product, start, 0)

        width = matrices.shape[1 if self.transposed else 2]
        return self._loop(ends, len(x), visit, jnp.zeros((len(x), width), x.dtype))

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        """For each group, the sum of the outer products of its rows."""

        def visit(result: Array, group: Array, tile_of: Any, _: Array, belongs: Array) -> Array:
            tiles = (jnp.where(belongs, tile_of(x), 0) for x in (left, right))
            total = result[group] + self._dot(next(tiles), next(tiles), (0, 0))
            return lax.dynamic_update_index_in_dim(result, total, group, 0)

        zeros = jnp.zeros((len(ends), left.shape[1], right.shape[1]), accumulator(left.dtype))
        return self._loop(ends, len(left), visit, zeros).astype(left.dtype)


# A loop of unknown length has no automatic derivative.
_apply = jax.custom_vjp(_Tiles.apply, nondiff_argnums=(0,))
_outer = jax.custom_vjp(_Tiles.outer, nondiff_argnums=(0,))


def _apply_backward(tiles: _Tiles, saved: Any, grad: Array) -> tuple[Array, Array, None]:
    x, matrices, ends = saved
    flipped = _Tiles(tiles.precision, not tiles.transposed)
    pair = (grad, x) if tiles.transposed else (x, grad)
    return _apply(flipped, grad, matrices, ends), _outer(tiles, *pair, ends), None


def _outer_backward(tiles: _Tiles, saved: Any, grad: Array) -> tuple[Array, Array, None]:
    left, right, ends = saved
    by_rows, by_columns = _Tiles(tiles.precision, False), _Tiles(tiles.precision, True)
    return _apply(by_columns, right, grad, ends), _apply(by_rows, left, grad, ends), None


_apply.defvjp(lambda tiles, *inputs: (_apply(tiles, *inputs), inputs), _apply_backward)
_outer.defvjp(lambda tiles, *inputs: (_outer(tiles, *inputs), inputs), _outer_backward)


def _product(
    ctx: Context, left: Array, right: Array, ends: Array | None, transposed: bool = False
) -> Array:
    """torch._grouped_mm. With `transposed`, `right` holds the transposes of its matrices."""
    if ends is None:
        return jnp.matmul(left, right.mT if transposed else right, precision=ctx.precision)
    if left.size == 0 or right.size == 0:
        return jnp.zeros(ctx.shape, ctx.dtype)
    if left.ndim == 3:
        return _product(ctx, right if transposed else right.T, left, ends, True).T
    ends, rows = ends.astype(np.int32), left.shape[0 if right.ndim == 3 else 1]
    sizes = jnp.diff(ends, prepend=np.int32(0))
    ctx.check((sizes >= 0) & (ends <= rows), "grouped_mm: offsets must rise and stay in range")
    tiles = _Tiles(ctx.precision, transposed)
    if right.ndim == 2:
        return _outer(tiles, left.T, right.T if transposed else right, ends)
    if ctx.has(Kernel.RAGGED_DOT) or not isinstance(rows, int):
        return lax.ragged_dot(left, right.mT if transposed else right, sizes, ctx.precision)
    return _apply(tiles, left, right, ends)


@rule("_grouped_mm", supports=lambda left, right, ends, bias, dtype: bias is None)
def _grouped_mm(ctx: Context, left: Array, right: Array, ends: Array | None, *_: Any) -> Array:
    return _product(ctx, left, right, ends)


def grouped_mm_transposed(left: torch.Tensor, right: torch.Tensor, ends: Any) -> torch.Tensor:
    """An operator of our own, for weights that are stored transposed, as most are.

    XLA cannot move a transposition into the loop, and would copy every expert on every call.
    """
    return torch_private.grouped_mm(left, right.mT, ends)


rule(grouped_mm_transposed)(functools.partial(_product, transposed=True))
