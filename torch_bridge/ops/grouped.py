"""Grouped matrix products, which mixtures of experts are made of."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import PartitionSpec

from torch_bridge.compat import torch_private
from torch_bridge.ir.dtypes import accumulator
from torch_bridge.kernels.sweep import Backend
from torch_bridge.ops.arrays import cast, widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel
from torch_bridge.xla.varying import vary, varying

_LARGEST_TILE = 256


def _sizes(ends: Array) -> Array:
    return jnp.diff(ends, prepend=np.int32(0))


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Products over groups of consecutive rows, one tile of rows at a time.

    Except on a TPU, XLA expands a ragged product into one of every row with every group's matrix.
    This loop does little more than the useful work, and never reads an idle expert's weights.
    """

    precision: lax.Precision

    def _dot(self, left: Array, right: Array, axes: tuple[int, int]) -> Array:
        numbers = (((axes[0],), (axes[1],)), ((), ()))
        return lax.dot_general(left, right, numbers, self.precision, accumulator(left.dtype))

    def _loop(self, visit: Callable[..., Array], result: Array, *inputs: Array) -> Array:
        """Fold `visit(result, group, tile_of, start, belongs)` over the tiles."""
        rows, ends = len(inputs[0]), inputs[-1]
        mean = -(-rows // len(ends))
        height = min(rows, _LARGEST_TILE, 1 if mean == 1 and rows <= 8 else -(-mean * 5 // 32) * 8)
        sizes = _sizes(ends)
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

        return lax.fori_loop(np.int32(0), tile_ends[-1], body, vary(result, varying(inputs)))

    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        """Each row of `x` times its group's matrix. Rows after the last group give zeros.

        If `transposed`, the matrices lie in memory with the contracted axis last.
        """

        def visit(result: Array, group: Array, tile_of: Any, start: Array, belongs: Array) -> Array:
            product = self._dot(tile_of(x), matrices[group], (1, int(transposed)))
            product = jnp.where(belongs, product.astype(x.dtype), tile_of(result))
            return lax.dynamic_update_slice_in_dim(result, product, start, 0)

        width = matrices.shape[1 if transposed else 2]
        return self._loop(visit, jnp.zeros((len(x), width), x.dtype), x, matrices, ends)

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        """For each group, the sum of the outer products of its rows."""

        def visit(result: Array, group: Array, tile_of: Any, _: Array, belongs: Array) -> Array:
            tiles = (jnp.where(belongs, tile_of(x), 0) for x in (left, right))
            total = result[group] + self._dot(next(tiles), next(tiles), (0, 0))
            return lax.dynamic_update_index_in_dim(result, total, group, 0)

        zeros = jnp.zeros((len(ends), left.shape[1], right.shape[1]), accumulator(left.dtype))
        return self._loop(visit, zeros, left, right, ends).astype(left.dtype)


@dataclasses.dataclass(frozen=True)
class _Ragged:
    """The same by XLA's own operator, which leaves open what becomes of rows in no group."""

    precision: lax.Precision

    def _dot(self, left: Array, right: Array, ends: Array, axes: tuple[int, int]) -> Array:
        summed = ((axes[0],), (axes[1],)), ((), ())
        numbers = lax.RaggedDotDimensionNumbers(summed, [0], [0] if right.ndim == 3 else [])
        # A TPU's kernel has no float16, and computes float32 in one pass or in full.
        dtype = np.dtype(np.float32) if left.dtype == np.float16 else left.dtype
        precision = (
            lax.Precision.HIGHEST if self.precision == lax.Precision.HIGH else self.precision
        )

        @jax.custom_batching.sequential_vmap  # JAX can map it only over all its operands at once.
        def dot(left: Array, right: Array, sizes: Array) -> Array:
            return lax.ragged_dot_general(left, right, sizes, numbers, precision, dtype)

        return dot(left.astype(dtype), right.astype(dtype), _sizes(ends)).astype(left.dtype)

    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        return _in_groups(self._dot(x, matrices, ends, (1, 1 + transposed)), ends)

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        sums = self._dot(_in_groups(left, ends), _in_groups(right, ends), ends, (0, 0))
        return jnp.where(_sizes(ends)[:, None, None] > 0, sums, 0)


def _in_groups(x: Array, ends: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(np.int32, x.shape, 0) < ends[-1], x, 0)


@dataclasses.dataclass(frozen=True)
class _Split:
    """Another way on each device of a mesh, for its share of the rows and with all the matrices."""

    way: Any
    mesh: Any

    def _map(self, function: Any, ends: Array, *arrays: Array, splits_result: bool) -> Array:
        axes = self.mesh.axis_names

        def own(ends: Array, *arrays: Array) -> Array:
            rows = len(arrays[0])
            result = function(*arrays, jnp.clip(ends - lax.axis_index(axes) * rows, 0, rows))
            return result if splits_result else lax.psum(widen(result), axes).astype(result.dtype)

        split, whole = PartitionSpec(axes), PartitionSpec()
        return jax.shard_map(
            own,
            mesh=self.mesh,
            in_specs=(whole, split, whole if splits_result else split),
            out_specs=split if splits_result else whole,
            check_vma=False,
        )(ends, *arrays)

    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        function = functools.partial(self.way.apply, transposed)
        return self._map(function, ends, x, matrices, splits_result=True)

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        return self._map(self.way.outer, ends, left, right, splits_result=False)


@dataclasses.dataclass(frozen=True)
class _Experts:
    """Another way on each device of a mesh, with only the matrices that `axis` gives it.

    Rows are sorted by group, so a block of them would keep few devices busy. The other axes deal
    them out in turn instead, which gives each device an equal part of each of its groups.
    """

    way: Any
    mesh: Any
    axis: Any

    @property
    def _others(self) -> tuple[Any, ...]:
        return tuple(axis for axis in self.mesh.axis_names if axis != self.axis)

    @property
    def _hands(self) -> int:
        return self.mesh.size // self.mesh.shape[self.axis]

    def _own_groups(self, ends: Array) -> tuple[Array, Array]:
        """Among this device's rows, where its groups start, and their ends from there."""
        hand = lax.axis_index(self._others) if self._hands > 1 else np.int32(0)
        bounds = lax.div(jnp.pad(ends, (1, 0)) + (self._hands - 1 - hand), np.int32(self._hands))
        count = len(ends) // self.mesh.shape[self.axis]
        own = lax.dynamic_slice_in_dim(bounds, lax.axis_index(self.axis) * count, count + 1)
        return own[0], own[1:] - own[0]

    def _exchange(self, x: Array) -> Array:
        return lax.all_to_all(x, self._others, 0, 0) if self._hands > 1 else x

    def _deal(self, block: Array, start: Array) -> Array:
        """From each device's block, the rows of this one's hand, those of its own groups first."""
        width = block.shape[1]
        hand = self._exchange(block.reshape(-1, self._hands, width).swapaxes(0, 1))
        return _rotated(lax.all_gather(hand, self.axis, axis=1).reshape(-1, width), start)

    def _collect(self, x: Array, start: Array) -> Array:
        """The reverse. Each row is zero on all devices but one, so the sum rounds nothing."""
        width = x.shape[1]
        x = _rotated(x, len(x) - start).reshape(self._hands, self.mesh.shape[self.axis], -1, width)
        hand = lax.psum_scatter(x, self.axis, scatter_dimension=1)
        return self._exchange(hand).swapaxes(0, 1).reshape(-1, width)

    def _map(self, function: Any, ends: Array, *arrays: Array, rank: int) -> Array:
        """Matrices are split by their groups, and rows in blocks over all devices."""
        specs = {2: PartitionSpec((*self._others, self.axis)), 3: PartitionSpec(self.axis)}
        lacking = -len(arrays[0]) % (self.mesh.size * self._hands)
        padded = [jnp.pad(x, ((0, lacking), (0, 0))) if x.ndim == 2 else x for x in arrays]
        return jax.shard_map(
            lambda ends, *arrays: function(*self._own_groups(ends), *arrays),
            mesh=self.mesh,
            in_specs=(PartitionSpec(), *(specs[x.ndim] for x in arrays)),
            out_specs=specs[rank],
            check_vma=False,
        )(ends, *padded)

    def apply(self, transposed: bool, x: Array, matrices: Array, ends: Array) -> Array:
        def own(start: Array, ends: Array, x: Array, matrices: Array) -> Array:
            product = self.way.apply(transposed, self._deal(x, start), matrices, ends)
            return self._collect(product, start)

        return self._map(own, ends, x, matrices, rank=2)[: len(x)]

    def outer(self, left: Array, right: Array, ends: Array) -> Array:
        def own(start: Array, ends: Array, left: Array, right: Array) -> Array:
            sums = self.way.outer(self._deal(left, start), self._deal(right, start), ends)
            total = lax.psum(widen(sums), self._others)
            return total.astype(sums.dtype)

        return self._map(own, ends, left, right, rank=3)


def _rotated(x: Array, first: Array) -> Array:
    return lax.dynamic_slice_in_dim(jnp.concatenate([x, x]), first, len(x))


# Neither a loop of unknown length nor a kernel has an automatic derivative.
apply_groups = jax.custom_vjp(lambda way, *inputs: way.apply(*inputs), nondiff_argnums=(0, 1))
_outer = jax.custom_vjp(lambda way, *inputs: way.outer(*inputs), nondiff_argnums=(0,))


def _apply_backward(way: Any, transposed: bool, saved: Any, grad: Array) -> tuple[Any, ...]:
    x, matrices, ends = saved
    pair = (grad, x) if transposed else (x, grad)
    return apply_groups(way, not transposed, grad, matrices, ends), _outer(way, *pair, ends), None


def _outer_backward(way: Any, saved: Any, grad: Array) -> tuple[Any, ...]:
    left, right, ends = saved
    return (
        apply_groups(way, True, right, grad, ends),
        apply_groups(way, False, left, grad, ends),
        None,
    )


apply_groups.defvjp(lambda *inputs: (apply_groups(*inputs), inputs[2:]), _apply_backward)
_outer.defvjp(lambda *inputs: (_outer(*inputs), inputs[1:]), _outer_backward)


def way_on_device(ctx: Context, rows: Any, dtype: np.dtype, alone: bool) -> Any:
    """The target's own way. It may be a kernel if it runs `alone`, and XLA need not split it."""
    target, precision = ctx.target, ctx.precision_for(dtype)
    if not isinstance(rows, int) or (ctx.has(Kernel.RAGGED_DOT) and dtype.itemsize <= 4):
        return _Ragged(precision)
    if ctx.has(Kernel.TILED_GROUPS) and alone and dtype.name in target.pallas_dtypes:
        from torch_bridge.kernels.grouped import InTriton  # Pallas is slow to import.

        return InTriton(Backend(target.pallas, target.interprets_pallas, precision))
    return _Tiles(precision)


def _way(ctx: Context, rows: Any, groups: Any, dtype: np.dtype) -> Any:
    """What computes the products over so many rows."""
    target, mesh = ctx.target, ctx.target.mesh
    # Where a pattern has split the weights, XLA does best to leave them so.
    splits = ctx.has(Kernel.SPLIT_GROUPS) and mesh is not None and rows % mesh.size == 0
    if splits and target.expert_axis is None:
        splits = math.prod(mesh.shape[axis] for axis in target.batch_axes) == mesh.size
    by_expert = target.expert_axis is not None and groups % mesh.shape[target.expert_axis] == 0
    alone = by_expert or splits or (mesh is None and jax.sharding.get_abstract_mesh().empty)
    way = way_on_device(ctx, rows, dtype, alone)
    if by_expert:
        return _Experts(way, mesh, target.expert_axis)
    return _Split(way, mesh) if splits else way


def _product(
    ctx: Context, left: Array, right: Array, ends: Array | None, transposed: bool = False
) -> Array:
    """torch._grouped_mm. With `transposed`, `right` holds the transposes of its matrices."""
    if ends is None:
        precision = ctx.precision_for(left.dtype)
        return jnp.matmul(left, right.mT if transposed else right, precision=precision)
    if left.size == 0 or right.size == 0:
        return jnp.zeros(ctx.shape, ctx.dtype)
    if left.ndim == 3:
        return _product(ctx, right if transposed else right.T, left, ends, True).T
    ends, rows = ends.astype(np.int32), left.shape[0 if right.ndim == 3 else 1]
    message = "grouped_mm: offsets must rise and stay in range"
    ctx.check((_sizes(ends) >= 0) & (ends <= rows), message)
    way = _way(ctx, rows, ends.shape[0], left.dtype)
    if not isinstance(way, _Tiles):  # The program runs on after a failed check.
        ends = lax.cummax(jnp.clip(ends, 0, cast(rows, np.int32)))
    if right.ndim == 2:
        return _outer(way, left.T, right.T if transposed else right, ends)
    return apply_groups(way, transposed, left, right, ends)


@rule("_grouped_mm", supports=lambda left, right, ends, bias, dtype: bias is None)
def _grouped_mm(ctx: Context, left: Array, right: Array, ends: Array | None, *_: Any) -> Array:
    return _product(ctx, left, right, ends)


def grouped_mm_transposed(left: torch.Tensor, right: torch.Tensor, ends: Any) -> torch.Tensor:
    """An operator of our own, for weights that are stored transposed, as most are.

    XLA cannot move a transposition into the loop, and would copy every expert on every call.
    """
    return torch_private.grouped_mm(left, right.mT, ends)


rule(grouped_mm_transposed)(functools.partial(_product, transposed=True))
