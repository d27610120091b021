"""Sliding windows and weighted taps along one axis: what pooling and resampling are made of."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import widen

# Above this many taps, one operation over all of them compiles and runs faster than one for each.
FEW_TAPS = 32


def pull_back(function: Callable[[Array], Array], x: Array, grad: Array) -> Array:
    """The gradient of `function` at `x`, accumulated wide."""
    result, backward = jax.vjp(function, widen(x))
    return backward(grad.astype(result.dtype).reshape(result.shape))[0]


def per_axis(values: Any, rank: int) -> list[int]:
    """An argument that holds either one number or one for each axis, as the latter."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * rank if len(values) == 1 else values


def along(table: np.ndarray, axis: int) -> np.ndarray:
    """`table` shaped to broadcast with its last dimension at `axis`, which is negative."""
    return table.reshape(table.shape + (1,) * (-axis - 1))


def take(x: Array, index: Any, axis: int) -> Array:
    """`x` at indices that are known to be in range."""
    index = index.astype(np.int32)
    return x.at[(slice(None),) * (axis % x.ndim) + (index,)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


@dataclasses.dataclass(frozen=True)
class Window:
    """A window that slides along one axis."""

    axis: int  # Negative, so that it holds with and without a batch dimension.
    size: int
    count: int
    kernel: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def margins(self) -> tuple[int, int]:
        """The padding before and after the axis that lets every window fit."""
        reach = (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return self.padding, max(reach - self.padding - self.size, 0)

    def positions(self) -> np.ndarray:
        """Where each window's taps lie, padding included: (count, kernel)."""
        starts = np.arange(self.count) * self.stride - self.padding
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def slices(self, padded: Array) -> list[Array]:
        """One strided slice for each tap."""
        span = (self.count - 1) * self.stride + 1
        starts = range(0, self.kernel * self.dilation, self.dilation)
        axis = padded.ndim + self.axis
        return [lax.slice_in_dim(padded, at, at + span, self.stride, axis) for at in starts]


def pad_for(x: Array, windows: Sequence[Window], fill: Any) -> Array:
    """`x` with the margins that the windows need."""
    config = [(0, 0, 0)] * x.ndim
    for window in windows:
        config[window.axis] = (*window.margins, 0)
    return lax.pad(x, np.array(fill, x.dtype), config)


def all_slices(x: Array, windows: Sequence[Window], fill: Any) -> list[Array]:
    """One array for each tap of the kernel, in row-major order."""
    taps = [pad_for(x, windows, fill)]
    for window in windows:
        taps = [part for tap in taps for part in window.slices(tap)]
    return taps


@dataclasses.dataclass(frozen=True)
class Taps:
    """A sparse linear map along one axis, with the same number of slots for every result."""

    index: np.ndarray  # (results, slots)
    weight: np.ndarray
    used: np.ndarray

    @staticmethod
    def of(rows: Any, columns: Any, weights: Any, shape: tuple[int, int]) -> "Taps":
        """From the entries of the matrix. Repeated entries add up."""
        rows, columns, weights = (a.ravel() for a in np.broadcast_arrays(rows, columns, weights))
        cells, cell_of = np.unique(rows * shape[1] + columns, return_inverse=True)
        rows, columns = np.divmod(cells, max(shape[1], 1))
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        size = (shape[0], slots.max(initial=0) + 1)
        taps = Taps(np.zeros(size, np.int32), np.zeros(size), np.zeros(size, bool))
        taps.index[rows, slots] = columns
        taps.weight[rows, slots] = np.bincount(cell_of, weights)
        taps.used[rows, slots] = True
        return taps

    def transposed(self, size: int) -> "Taps":
        """The map that takes gradients back to an axis of `size` elements."""
        rows = np.nonzero(self.used)[0]
        return Taps.of(self.index[self.used], rows, self.weight[self.used], (size, len(self.index)))

    def apply(self, x: Array, axis: int) -> Array:
        """The map along the negative `axis`.

        A dense matrix product would spread one infinity or NaN over the whole axis.
        """

        def term(slot: int | slice) -> Array:
            values = take(x, self.index[:, slot], axis)
            if not self.used[:, slot].all():
                values = jnp.where(along(self.used[:, slot], axis), values, 0)
            return values * along(self.weight[:, slot], axis).astype(x.dtype)

        slots = self.index.shape[1]
        if slots > FEW_TAPS:
            return term(slice(None)).sum(axis, dtype=x.dtype)
        return functools.reduce(operator.add, map(term, range(slots)))
