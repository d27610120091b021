"""Reads and writes at indices along one dimension: embedding, gather, scatter and their kin."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import is_exact
from torch_bridge.ops.arrays import broadcast, cast, extreme, full, select, widen
from torch_bridge.ops.axes import Shape, at_least_1d, axis, is_empty, resized
from torch_bridge.ops.binary import times
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel

# write(primitive, x, updates) applies one of lax's scatters at indices that it holds.
Write = Callable[[Callable[..., Array], Array, Array], Array]

_SCATTERS: dict[str | None, Callable[..., Array]] = {
    None: lax.scatter,
    "add": lax.scatter_add,
    "amax": lax.scatter_max,
    "amin": lax.scatter_min,
    "mean": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "prod": lax.scatter_mul,
    "sum": lax.scatter_add,
}


def narrowed(index: Array, size: Any) -> Array:
    """An index as 32 bits where they suffice, since 64 are slow on accelerators."""
    return index if isinstance(size, int) and size >= 2**31 else cast(index, np.int32)


def checked(ctx: Context, index: Array, size: Any, what: str, *, wrap: bool = False) -> Array:
    """An index that makes the call raise if it is out of range. `wrap` allows negative ones."""
    message = f"index {{}} is out of range for {what} of size {size}"
    ctx.check_range(index, -size if wrap else 0, size, message)
    index = narrowed(index, size)
    return wrapped(index, size) if wrap else index


def wrapped(index: Array, size: Any) -> Array:
    """An index with its negative entries counted from the end."""
    return lax.select(index < 0, lax.add(index, cast(size, index.dtype)), index)


def _points(coordinates: Sequence[Array]) -> Array:
    shape = lax.broadcast_shapes(*(index.shape for index in coordinates))
    dtype = np.result_type(*(index.dtype for index in coordinates))
    columns = [
        lax.broadcast_in_dim(cast(index, dtype), (*shape, 1), range(len(shape))[-index.ndim :])
        if index.ndim
        else full((*shape, 1), index, dtype)
        for index in coordinates
    ]
    return lax.concatenate(columns, len(shape))


def _window_dims(x: Array, dims: Sequence[int], points: Array, at: int) -> tuple[int, ...]:
    rank = points.ndim - 1
    return tuple(dim if dim < at else dim + rank for dim in range(x.ndim - len(dims)))


def read(x: Array, dims: Sequence[int], coordinates: Sequence[Array], at: int) -> Array:
    """The slices of `x` at coordinates along `dims`. The coordinates' own axes start at `at`."""
    points = _points(coordinates)
    if is_empty(x.shape):
        rest = [size for dim, size in enumerate(x.shape) if dim not in dims]
        return full((*rest[:at], *points.shape[:-1], *rest[at:]), 0, x.dtype)
    window = _window_dims(x, dims, points, at)
    numbers = lax.GatherDimensionNumbers(window, tuple(dims), tuple(dims))
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return lax.gather(x, points, numbers, sizes, mode="clip")


def writer(ctx: Context, dims: Sequence[int], coordinates: Sequence[Array], at: int) -> Write:
    """The counterpart of `read`. It drops updates whose coordinates are out of range."""
    points = _points(coordinates)

    def write(primitive: Callable[..., Array], x: Array, updates: Array) -> Array:
        if primitive is lax.scatter and all(size == 1 for size in points.shape[:-1]):
            replace = _scatter_one if _would_be_copied(ctx, x, dims) else _replace_one
            return replace(x, dims, lax.reshape(points, (len(dims),)), updates)
        window = _window_dims(x, dims, points, at)
        numbers = lax.ScatterDimensionNumbers(window, tuple(dims), tuple(dims))
        return primitive(x, points, updates, numbers, mode="drop")

    return write


def _replace_one(x: Array, dims: Sequence[int], point: Array, update: Array) -> Array:
    """A write of one slice, as in a decoding step, which XLA does in place in any layout."""
    starts: list[Any] = [np.zeros((), point.dtype)] * x.ndim
    inside: Any = True
    for column, dim in enumerate(dims):
        starts[dim] = lax.index_in_dim(point, column, keepdims=False)
        inside = inside & (starts[dim] >= 0) & (starts[dim] < x.shape[dim])
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    old = lax.dynamic_slice(x, starts, shape, allow_negative_indices=False)
    update = lax.select(inside, lax.reshape(update, shape), old)
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


def _would_be_copied(ctx: Context, x: Array, dims: Sequence[int]) -> bool:
    """For a reader that drops an axis of size one, XLA repeats the write on a copy."""
    is_plain = ctx.target.mesh is None and isinstance(x.size, int) and x.size < 2**30
    return ctx.has(Kernel.SCATTERED_SLICE) and is_plain and len(dims) == 1 and 1 in x.shape


def _scatter_one(x: Array, dims: Sequence[int], point: Array, update: Array) -> Array:
    """The same as rows, with one beyond the end: XLA would turn a lone one into a slice."""
    outer, size = math.prod(x.shape[: dims[0]]), x.shape[dims[0]]
    numbers = np.arange(outer + 1, dtype=np.int32)
    rows = jnp.where(
        (point >= 0) & (point < size), numbers * size + cast(point, np.int32), ~numbers
    )
    update = jnp.pad(update.reshape(outer, -1), ((0, 1), (0, 0)))
    form, flat = lax.ScatterDimensionNumbers((1,), (0,), (0,)), x.reshape(outer * size, -1)
    written = lax.scatter(flat, rows[:, None], update, form, unique_indices=True, mode="drop")
    return written.reshape(x.shape)


def update(
    write: Write, x: Array, updates: Array, reduce: str | None = None, include_self: bool = True
) -> Array:
    """`x` with the updates written over its entries, or combined with them by `reduce`."""
    if is_empty(x.shape) or is_empty(updates.shape):
        return x
    updates = cast(updates, x.dtype)
    if reduce is None:
        return write(lax.scatter, x, updates)
    primitive = _SCATTERS[reduce]
    if x.dtype == bool:
        primitive = lax.scatter_min if reduce in ("amin", "multiply", "prod") else lax.scatter_max
    x, updates = widen(x), widen(updates)
    if not include_self:
        ordered = reduce in ("amax", "amin")
        neutral = extreme(x.dtype, reduce == "amin") if ordered else int(reduce == "prod")
        x = write(lax.scatter, x, full(updates.shape, neutral, x.dtype))
    x = write(primitive, x, updates)
    if reduce != "mean" or x.dtype == bool:
        return x
    counts = full(x.shape, include_self, np.int32)
    counts = jnp.maximum(write(lax.scatter_add, counts, full(updates.shape, 1, np.int32)), 1)
    return x // counts if is_exact(x.dtype) else x / cast(counts, x.dtype)


@rule("embedding")
def _embedding(ctx: Context, weight: Array, index: Array, *options: Any) -> Array:
    return read(weight, [0], [checked(ctx, index, weight.shape[0], "an embedding")], 0)


@rule("embedding_dense_backward")
def _embedding_backward(
    ctx: Context, grad: Array, index: Array, rows: Any, padding: Any, scale_by_frequency: bool
) -> Array:
    index, grad = narrowed(index, rows), widen(grad)
    if scale_by_frequency:
        counts = full((rows,), 0, grad.dtype).at[index].add(1)
        grad = grad / counts[index][..., None]
    if padding >= 0:
        index = select(index == padding, rows, index, index.dtype)
    return update(writer(ctx, [0], [index], 0), full(ctx.shape, 0, grad.dtype), grad, "add")


@rule("index_select.default")
def _index_select(ctx: Context, x: Array, dim: int, index: Array) -> Array:
    x, dim = at_least_1d(x), axis(x, dim)
    index = checked(ctx, index, x.shape[dim], f"dimension {dim}")
    return lax.reshape(read(x, [dim], [index], dim), ctx.shape)


def _update_slices(
    ctx: Context, x: Array, dim: int, index: Array, source: Any, *how: Any, wrap: bool = False
) -> Array:
    x, dim, index = at_least_1d(x), axis(x, dim), at_least_1d(index)
    index = checked(ctx, index, x.shape[dim], f"dimension {dim}", wrap=wrap)
    source = broadcast(source, resized(x.shape, dim, index.shape[0]))
    return lax.reshape(update(writer(ctx, [dim], [index], dim), x, source, *how), ctx.shape)


rule("index_copy.default")(_update_slices)


@rule("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(ctx: Context, x: Array, dim: int, index: Array, value: Any) -> Array:
    return _update_slices(ctx, x, dim, index, cast(value, x.dtype), wrap=True)


@rule("index_add.default")
def _index_add(ctx: Context, x: Array, dim: int, index: Array, source: Array, *, alpha: Any) -> Any:
    source = source if alpha == 1 else times(source, cast(alpha, source.dtype))
    return _update_slices(ctx, x, dim, index, source, "add")


@rule("index_reduce")
def _index_reduce(
    ctx: Context, x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool
) -> Array:
    return _update_slices(ctx, x, dim, index, source, how, include_self)


@rule("take")
def _take(ctx: Context, x: Array, index: Array) -> Array:
    return read(jnp.ravel(x), [0], [checked(ctx, index, x.size, "a tensor", wrap=True)], 0)


@rule("put")
def _put(ctx: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    how = "add" if accumulate else None
    flat, index, source = jnp.ravel(x), jnp.ravel(index), jnp.ravel(source)
    return _update_slices(ctx, flat, 0, index, source, how, wrap=True)


def _corner(x: Array, shape: Shape) -> Array:
    return x if x.shape == tuple(shape) else lax.slice(x, [0] * x.ndim, shape)


def take_along(x: Array, index: Array, dim: int) -> Array:
    """The entries of `x` at `index` along `dim`. Their other dimensions are equal."""
    others = tuple(other for other in range(x.ndim) if other != dim)
    numbers = lax.GatherDimensionNumbers((), (dim,), (dim,), others, others)
    return lax.gather(x, lax.expand_dims(index, [x.ndim]), numbers, [1] * x.ndim, mode="clip")


@rule("gather.default")
def _gather(ctx: Context, x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    if is_empty(index.shape):
        return full(ctx.shape, 0, ctx.dtype)
    x, dim, index = at_least_1d(x), axis(x, dim), at_least_1d(index)
    index = checked(ctx, index, x.shape[dim], f"dimension {dim}")
    if is_empty(x.shape):
        return full(ctx.shape, 0, ctx.dtype)
    x = _corner(x, resized(index.shape, dim, x.shape[dim]))
    return lax.reshape(take_along(x, index, dim), ctx.shape)


@rule("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce")
def _scatter(
    ctx: Context, x: Array, dim: int, index: Array, source: Any, reduce: str | None = None,
    include_self: bool = True,
) -> Array:  # fmt: skip
    if is_empty(index.shape):
        return x
    x, dim, index = at_least_1d(x), axis(x, dim), at_least_1d(index)
    index = checked(ctx, index, x.shape[dim], f"dimension {dim}")
    source = cast(source, x.dtype)
    source = _corner(source, index.shape) if source.ndim else broadcast(source, index.shape)
    others = tuple(other for other in range(x.ndim) if other != dim)
    numbers = lax.ScatterDimensionNumbers((), (dim,), (dim,), others, others)

    def write(primitive: Callable[..., Array], x: Array, updates: Array) -> Array:
        return primitive(x, lax.expand_dims(index, [x.ndim]), updates, numbers, mode="drop")

    corner = _corner(x, resized(index.shape, dim, x.shape[dim]))
    result = cast(update(write, corner, source, reduce, include_self), x.dtype)
    if result.shape != x.shape:
        result = lax.dynamic_update_slice(x, result, [0] * x.ndim)
    return lax.reshape(result, ctx.shape)


@rule("scatter_add.default")
def _scatter_add(ctx: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(ctx, x, dim, index, source, "add")
