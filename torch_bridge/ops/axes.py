"""Shapes and axes as torch understands them, for the rules to share."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

Shape = Sequence[Any]  # Sizes are ints, or symbolic dimensions in an export.


def is_empty(shape: Shape) -> bool:
    """Whether an array of this shape has no elements."""
    return any(isinstance(size, int) and size == 0 for size in shape)


def axis(x: Any, dim: int) -> int:
    """The non-negative form of `dim`. As in torch, a 0-d array has an axis 0."""
    return dim % max(x.ndim, 1)


def axes(x: Any, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The sorted axes that a reduction runs over: all, if none is named."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def at_least_1d(x: Any) -> Any:
    """A 0-d array as a vector of one, which is how torch indexes, sorts and scans it."""
    return x if x.ndim else lax.reshape(x, (1,))


def resized(shape: Shape, dim: int, size: Any) -> tuple[Any, ...]:
    """The shape with another size along the non-negative `dim`."""
    return (*shape[:dim], size, *shape[dim + 1 :])


def unreduce(x: Any, dims: Sequence[int], shape: Shape) -> Array:
    """The result of a reduction over `dims`, broadcast back to `shape`."""
    return lax.broadcast_in_dim(x, shape, [dim for dim in range(len(shape)) if dim not in dims])
