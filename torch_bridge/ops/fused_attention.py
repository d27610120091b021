"""The operator that the pass `attention` makes, and which kernel computes it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from torch_bridge.kernels import dropout
from torch_bridge.kernels.attention import Attention
from torch_bridge.kernels.scoring import Scoring
from torch_bridge.kernels.shipped import Cudnn, Splash
from torch_bridge.ops.arrays import broadcast, select
from torch_bridge.ops.kernels import backend_of, with_rank
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla.varying import vary, varying

LARGEST_POSITION, MOST_SUMS = 2**26, 16  # So that no sum in a mask leaves 32 bits.
_WIDEST_HEAD = 256  # A tile holds whole heads, and has to fit into fast memory.
_SHIPPED: dict[Kernel, Any] = {Kernel.SPLASH_ATTENTION: Splash, Kernel.CUDNN_ATTENTION: Cudnn}


def fused_attention(
    ctx: Context, query: Array, key: Array, value: Array, leaves: Sequence[Array], scoring: Scoring
) -> Array:
    """`softmax(scoring(query @ key.mT)) @ value`. Keys and values may have fewer heads."""
    *batch, heads = (1, 1, *ctx.shape[:-2])

    def flat(x: Array) -> Array:
        x = with_rank(x, len(batch) + 3)
        if math.prod(x.shape[:-3]) > 1:
            x = broadcast(x, (*batch, *x.shape[-3:]))
        return x.reshape(-1, *x.shape[-3:])

    query = broadcast(query, (*batch, heads, *query.shape[-2:]))
    leaves = list(leaves)
    for number, leaf in enumerate(leaves):
        if leaf.dtype.kind in "iu":
            leaves[number], fits = _narrowed(ctx, leaf, scoring)
            if not ctx.target.checks:
                query = select(fits, query, np.nan, query.dtype)
    if scoring.keep < 1:
        leaves += dropout.words(ctx.key(), (*ctx.shape[:-1], key.shape[-2]))
    axes = varying([query, key, value, *leaves])
    arrays = [flat(vary(x, axes)) for x in (query, key, value, *leaves)]
    return _kernel(ctx, scoring, arrays)(*arrays).reshape(ctx.shape)


rule(fused_attention)(fused_attention)


def _narrowed(ctx: Context, leaf: Array, scoring: Scoring) -> tuple[Array, Array]:
    """Positions or ids as int32, and whether they fit."""
    if leaf.dtype.itemsize < 4:
        return leaf.astype(np.int32), jnp.array(True)
    sums = any(term.op == "add" and term.dtype == "int32" for term in scoring.terms())
    limit = LARGEST_POSITION if sums else 2**31 - 2
    fits = jnp.all((leaf > -limit) & (leaf < limit))
    ctx.check(
        fits,
        f"an attention mask is made from integers beyond {limit}, which fused attention does not "
        "take. Use smaller ids, or pass skip_passes='attention'",
    )
    return leaf.astype(np.int32), fits


def _kernel(ctx: Context, scoring: Scoring, arrays: Sequence[Array]) -> Callable[..., Array]:
    """The target's first kernel that takes the call. Blocks in plain XLA take any."""
    target, backend = ctx.target, backend_of(ctx)
    dtypes = {x.dtype.name for x in arrays} | {term.dtype for term in scoring.terms()}
    fits = max(x.shape[3] for x in arrays[:3]) <= _WIDEST_HEAD and not varying(arrays)
    for kind in target.kernels if fits and dtypes <= {"int32", *target.pallas_dtypes} else ():
        if kind is Kernel.TILED_ATTENTION:
            return _on_each_device(target, Attention(backend, scoring), arrays)
        if kind in _SHIPPED:
            shipped = _SHIPPED[kind](scoring, backend.interpreted)
            if shipped.takes(*arrays):
                return _on_each_device(target, shipped, arrays)
    return Attention(dataclasses.replace(backend, form="xla"), scoring)


def _on_each_device(target: Target, kernel: Any, arrays: Sequence[Array]) -> Any:
    """XLA cannot split a kernel. The mesh's batch axes take the batch, and the others the heads."""
    if target.mesh is None:
        return kernel
    axes: list[tuple[Any, ...]] = [(), ()]
    left = [math.gcd(*(x.shape[dim] for x in arrays if x.shape[dim] > 1)) for dim in (0, 1)]
    for axis, size in target.mesh.shape.items():
        for dim in (0, 1) if axis in target.batch_axes else (1, 0):
            if left[dim] and left[dim] % size == 0:
                left[dim], axes[dim] = left[dim] // size, (*axes[dim], axis)
                break
    specs = tuple(
        PartitionSpec(*(axes[dim] or None if x.shape[dim] > 1 else None for dim in (0, 1)))
        for x in arrays
    )
    return jax.shard_map(
        kernel, mesh=target.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
    )
