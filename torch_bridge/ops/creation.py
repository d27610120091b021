"""Operators that make, fill, copy and cast tensors."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import (
    SCALARS,
    accumulator,
    is_complex,
    is_exact,
    jax_dtype,
    torch_dtype,
)
from torch_bridge.ops.arrays import broadcast, cast, divide, full, select
from torch_bridge.ops.registry import Context, rule

# Uninitialised memory may hold anything, so it holds zeros.
_ZEROS = """
    _efficientzerotensor empty empty_like empty_permuted empty_strided new_empty new_empty_strided
    new_zeros zero zeros zeros_like prims::empty prims::empty_permuted prims::empty_strided
"""
_ONES = "new_ones ones ones_like"

# By the position of the value among the arguments.
_FILLS = {
    0: "scalar_tensor prims::scalar_tensor",
    1: "fill full full_like prims::fill prims::full prims::full_like",
    2: "new_full",
}

# Arrays are values: a copy, an alias or another memory layout is the array itself.
_COPIES = """
    _lazy_clone _to_copy alias alias_copy clone detach detach_copy lift lift_fresh lift_fresh_copy
    prims::clone prims::convert_element_type prims::copy_strided prims::device_put prims::view_of
"""


def _filling(position: int) -> Callable[..., Array]:
    return lambda ctx, *args, **options: full(ctx.shape, args[position], ctx.dtype)


rule(*_ZEROS.split())(lambda ctx, *args, **options: full(ctx.shape, 0, ctx.dtype))
rule(*_ONES.split())(lambda ctx, *args, **options: full(ctx.shape, 1, ctx.dtype))
rule(*_COPIES.split())(lambda ctx, x, *args, **options: cast(x, ctx.dtype))
for _position, _names in _FILLS.items():
    rule(*_names.split())(_filling(_position))


@rule("copy.default")
def _copy(ctx: Context, x: Array, source: Any, non_blocking: bool) -> Array:
    return broadcast(cast(source, ctx.dtype), ctx.shape)


def _widest(dtype: np.dtype) -> np.dtype:
    """The dtype in which torch computes the terms of a sequence."""
    return jax_dtype(torch_dtype(np.dtype(np.complex128 if is_complex(dtype) else np.float64)))


def _avoids_float64(ctx: Context) -> bool:
    """Then NumPy computes the terms that are known beforehand."""
    return ctx.target.float_bits == 32 and ctx.dtype not in (np.float64, np.complex128)


@rule("arange.start", "arange.start_step")
def _arange(ctx: Context, start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
    whole = not isinstance(start, float) and not isinstance(step, float)
    if is_exact(ctx.dtype):
        dtype = ctx.dtype
    elif whole:
        dtype = accumulator(ctx.dtype)
    elif _avoids_float64(ctx):
        return (start + step * np.arange(ctx.shape[0])).astype(ctx.dtype)
    else:
        dtype = _widest(ctx.dtype)
    terms = lax.iota(dtype, ctx.shape[0])
    if step != 1:
        terms = lax.mul(terms, cast(step, dtype))
    return terms if start == 0 else lax.add(terms, cast(start, dtype))


@rule("arange.default")
def _arange_from_zero(ctx: Context, end: Any, **options: Any) -> Array:
    return _arange(ctx, 0, end)


@rule("prims::iota")
def _iota(ctx: Context, length: Any, *, start: Any, step: Any, **options: Any) -> Array:
    return _arange(ctx, start, None, step)


def _spaced(start: Any, end: Any, steps: int, dtype: np.dtype) -> Array:
    """Each half counts from its own end, so that both ends are hit exactly."""
    start, end = cast(start, dtype), cast(end, dtype)
    if steps <= 1:
        return full((steps,), start, dtype)
    step = divide(end - start, cast(steps - 1, dtype))
    index = lax.iota(np.int32, steps)
    rising, falling = start + step * cast(index, dtype), end - step * cast(steps - 1 - index, dtype)
    return lax.select(index < steps // 2, rising, falling)


def _known_terms(ctx: Context, start: Any, end: Any, steps: int) -> np.ndarray | None:
    """`_spaced` in NumPy's widest type, if the ends are numbers and the chip lacks that type."""
    if not (_avoids_float64(ctx) and isinstance(start, SCALARS) and isinstance(end, SCALARS)):
        return None
    start, end = (cast(x, ctx.dtype).astype(_widest(ctx.dtype)) for x in (start, end))
    step, index = (end - start) / max(steps - 1, 1), np.arange(steps)
    rises = index < max(steps // 2, 1)
    return np.where(rises, start + step * index, end - step * (steps - 1 - index))


@rule("linspace")
def _linspace(ctx: Context, start: Any, end: Any, steps: int, **options: Any) -> Any:
    if is_exact(ctx.dtype) and (terms := _known_terms(ctx, start, end, steps)) is not None:
        return terms.astype(ctx.dtype)
    dtype = _widest(ctx.dtype) if is_exact(ctx.dtype) else accumulator(ctx.dtype)
    return cast(_spaced(cast(start, ctx.dtype), cast(end, ctx.dtype), steps, dtype), ctx.dtype)


@rule("logspace")
def _logspace(ctx: Context, start: Any, end: Any, steps: int, base: float, **options: Any) -> Any:
    if (terms := _known_terms(ctx, start, end, steps)) is not None:
        with np.errstate(all="ignore"):
            return (base**terms).astype(ctx.dtype)
    narrow = _avoids_float64(ctx) and not is_exact(ctx.dtype)  # As torch computes on a GPU.
    dtype = accumulator(ctx.dtype) if narrow else _widest(ctx.dtype)
    exponents = _spaced(cast(start, ctx.dtype), cast(end, ctx.dtype), steps, dtype)
    return cast(lax.pow(cast(base, dtype), exponents), ctx.dtype)


def _offsets(shape: tuple[Any, ...]) -> Array:
    """How far each entry of a matrix lies above the main diagonal."""
    rows, columns = (lax.broadcasted_iota(np.int32, shape[-2:], dim) for dim in (0, 1))
    return lax.sub(columns, rows)


@rule("eye")
def _eye(ctx: Context, *sizes: Any, **options: Any) -> Array:
    return _offsets(ctx.shape) == 0


def _diagonal(offset: Any) -> Array:
    limit = 2**31 - 1
    return cast(min(max(offset, -limit), limit) if isinstance(offset, int) else offset, np.int32)


@rule("tril")
def _tril(ctx: Context, x: Array, diagonal: Any) -> Array:
    return select(_offsets(x.shape) <= _diagonal(diagonal), x, 0, x.dtype)


@rule("triu")
def _triu(ctx: Context, x: Array, diagonal: Any) -> Array:
    return select(_offsets(x.shape) >= _diagonal(diagonal), x, 0, x.dtype)


@rule("tril_indices")
def _tril_indices(ctx: Context, rows: int, columns: int, offset: int, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.tril_indices(rows, offset, columns)), ctx.dtype)


@rule("triu_indices")
def _triu_indices(ctx: Context, rows: int, columns: int, offset: int, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.triu_indices(rows, offset, columns)), ctx.dtype)
