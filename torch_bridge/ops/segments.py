"""Reductions over runs of consecutive entries, as graph networks use them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import cast, divide, full, select, widen
from torch_bridge.ops.indexing import update, writer
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.sorting import bisect

# For each reduction, its name as a scatter and the result for an empty segment.
_REDUCTIONS = {
    "max": ("amax", -math.inf),
    "mean": ("sum", 0),
    "min": ("amin", math.inf),
    "prod": ("prod", 1),
    "sum": ("sum", 0),
}


def _is_known(
    x: Any, how: str, *, lengths: Any, indices: Any, offsets: Any, axis: int, **_: Any
) -> bool:
    bounds = lengths if offsets is None else offsets
    return how in _REDUCTIONS and indices is None and bounds.ndim - 1 == axis % x.ndim


@rule("segment_reduce", supports=_is_known)
def _segment_reduce(
    ctx: Context, x: Array, how: str, *, lengths: Any, offsets: Any, unsafe: bool, initial: Any,
    **_: Any,
) -> Array:  # fmt: skip
    dim = (lengths if offsets is None else offsets).ndim - 1
    size, batch, rest = x.shape[dim], math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    if offsets is None:
        offsets = jnp.pad(jnp.cumsum(lengths, dim), [(0, 0)] * dim + [(1, 0)])
        if not unsafe:
            ctx.check(offsets[..., -1] == size, f"segment_reduce: lengths must add up to {size}")
    offsets = offsets.reshape(batch, ctx.shape[dim] + 1)
    lengths = jnp.diff(offsets)[..., None]
    inside = jnp.all((offsets >= 0) & (offsets <= size))
    ctx.check(inside & jnp.all(lengths >= 0), "segment_reduce: a segment is out of range")
    rows, places = (lax.broadcasted_iota(np.int32, (batch, size), axis) for axis in (0, 1))
    segments = bisect(cast(offsets, np.int32), places, right=True) - 1
    (scatter, neutral), x = _REDUCTIONS[how], widen(x).reshape(batch, size, rest)
    start = full((batch, ctx.shape[dim], rest), neutral if initial is None else initial, x.dtype)
    result = update(writer(ctx, [0, 1], [rows, segments], 0), start, x, scatter)
    if how == "mean":
        empty = math.nan if initial is None else initial
        result = select(lengths > 0, divide(result, cast(lengths, x.dtype)), empty, x.dtype)
    return result.reshape(ctx.shape)
