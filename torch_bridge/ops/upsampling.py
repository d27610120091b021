"""Interpolation. Each mode is a table of taps for one axis, worked out when the graph is lowered.

Positions are computed in the precision that torch uses, because a rounding moves a whole pixel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.windows import Taps, take


@dataclasses.dataclass(frozen=True)
class _Axis:
    size: int
    count: int
    factor: float | None
    align_corners: bool
    real: Any  # The NumPy type in which positions are computed.

    @property
    def step(self) -> Any:
        """The distance of two results, in input pixels."""
        if self.align_corners:
            return self.real(self.size - 1) / self.real(max(self.count - 1, 1)) * (self.count > 1)
        if self.factor is not None and self.factor > 0:
            return self.real(1 / self.factor)
        return self.real(self.size) / self.real(self.count)

    def sources(self) -> np.ndarray:
        """The position of each result in the input, as a column."""
        at = np.arange(self.count, dtype=float)[:, None]
        exact = self.step * at if self.align_corners else self.step * (at + 0.5) - 0.5
        return exact.astype(self.real)

    def taps(self, columns: np.ndarray, weights: Any) -> Taps:
        rows, columns = np.arange(self.count)[:, None], np.clip(columns, 0, self.size - 1)
        return Taps.of(rows, columns.astype(int), weights, (self.count, self.size))


def cubic_filter(distance: Any, a: float = -0.75, where: Any = np.where) -> Any:
    """Keys' cubic convolution kernel, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def _linear(axis: _Axis) -> Taps | None:
    if axis.size == axis.count:
        return None
    source = np.maximum(axis.sources(), 0)
    left = np.minimum(np.floor(source), axis.size - 1)
    share = np.clip(source - left, 0, 1)
    return axis.taps(left + np.arange(2), np.hstack([1 - share, share]))


def _cubic(axis: _Axis) -> Taps:
    source = axis.sources()
    left, offsets = np.minimum(np.floor(source), axis.size - 1), np.arange(-1, 3)
    return axis.taps(left + offsets, cubic_filter(abs(np.clip(source - left, 0, 1) - offsets)))


def _antialiased(radius: int, kernel: Callable[[Any], Any], axis: _Axis) -> Taps | None:
    if axis.size == axis.count:
        return None
    stretch = max(axis.step, 1)
    centre = (axis.step * (np.arange(axis.count)[:, None] + 0.5)).astype(axis.real)
    start = np.maximum((centre - radius * stretch + 0.5).astype(int), 0)
    stop = np.minimum((centre + radius * stretch + 0.5).astype(int), axis.size)
    columns = start + np.arange((stop - start).max())
    distance = abs(columns - centre + 0.5) / stretch
    weights = np.where((columns < stop) & (distance < radius), kernel(distance), 0)
    total = weights.sum(1, keepdims=True)
    return axis.taps(np.minimum(columns, stop - 1), weights / np.where(total == 0, 1, total))


def _nearest_index(axis: _Axis, exact: bool, shortcuts: bool) -> np.ndarray:
    at = np.arange(axis.count)
    if shortcuts and not exact and axis.count in (axis.size, 2 * axis.size):
        return at * axis.size // axis.count
    source = (axis.step * (at + 0.5 * exact)).astype(np.float32)
    return np.minimum(source.astype(int), axis.size - 1)


def _axes(
    source: Sequence[int], result: Sequence[int], dtype: Any, align: bool, factors: Sequence[Any]
) -> dict[int, _Axis]:
    """The resized axes, last first: the order in which torch rounds bytes."""
    real = np.float64 if dtype in (np.float64, np.uint8) else np.float32
    axes = range(-1, -len(factors) - 1, -1)
    return {at: _Axis(source[at], result[at], factors[at], align, real) for at in axes}


def _apply_to_bytes(taps: Taps, x: Array, axis: int) -> Array:
    """Images of bytes are resized in 16-bit fixed point, and rounded after each axis."""
    bits = next((n for n in range(22) if int(0.5 + taps.weight.max() * 2 ** (n + 1)) >= 2**15), 22)
    fixed = np.trunc(taps.weight * 2**bits + np.copysign(0.5, taps.weight))
    total = dataclasses.replace(taps, weight=fixed).apply(x.astype(np.int32), axis)
    return jnp.clip((total + (1 << (bits - 1))) >> bits, 0, 255).astype(np.uint8)


def _interpolate(mode: Any, ctx: Context, x: Array, _size: Any, align: bool, *factors: Any) -> Any:
    x = widen(x)
    for at, axis in _axes(x.shape, ctx.shape, x.dtype, align, factors).items():
        taps = mode(axis)
        if taps is not None and x.dtype != np.uint8:
            x = taps.apply(x, at)
        elif taps is not None and axis.size != axis.count:
            x = _apply_to_bytes(taps, x, at)
    return x


def _interpolate_backward(
    mode: Any, ctx: Context, grad: Array, _size: Any, _input: Any, align: bool, *factors: Any
) -> Array:
    grad = widen(grad)
    if grad.shape != ctx.shape:
        for at, axis in reversed(_axes(ctx.shape, grad.shape, grad.dtype, align, factors).items()):
            if (taps := mode(axis)) is not None:
                grad = taps.transposed(axis.size).apply(grad, at)
    return grad


def _nearest(exact: bool, ctx: Context, x: Array, _size: Any, *factors: Any) -> Array:
    # Only torch's kernel for small results ignores the factor where the size stays or doubles.
    shortcuts = len(factors) > 1 and sum(ctx.shape[2:]) <= 128
    dtype = np.float32 if shortcuts or x.dtype == np.uint8 else x.dtype
    for at, axis in _axes(x.shape, ctx.shape, dtype, False, factors).items():
        index, repeats = _nearest_index(axis, exact, shortcuts), axis.count // axis.size
        regular = np.array_equal(index, np.arange(axis.size).repeat(repeats))
        x = jnp.repeat(x, repeats, at) if regular else take(x, index, at)
    return x


def _nearest_backward(
    exact: bool, ctx: Context, grad: Array, _size: Any, _input: Any, *factors: Any
) -> Array:
    grad = widen(grad)
    for at, axis in _axes(ctx.shape, grad.shape, np.float32, False, factors).items():
        index = _nearest_index(axis, exact, shortcuts=True)
        grad = Taps.of(index, np.arange(axis.count), 1.0, (axis.size, axis.count)).apply(grad, at)
    return grad


_MODES = {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, 1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, 2, lambda d: cubic_filter(d, -0.5)),
    "_upsample_lanczos2d_aa": functools.partial(
        _antialiased, 3, lambda d: np.sinc(d) * np.sinc(d / 3)
    ),
}
for _name, _mode in _MODES.items():
    rule(f"{_name}.default")(functools.partial(_interpolate, _mode))
    rule(f"{_name}_backward.default")(functools.partial(_interpolate_backward, _mode))

for _name, _exact in (("upsample_nearest", False), ("_upsample_nearest_exact", True)):
    for _rank in (1, 2, 3):
        rule(f"{_name}{_rank}d.default")(functools.partial(_nearest, _exact))
        rule(f"{_name}{_rank}d_backward.default")(functools.partial(_nearest_backward, _exact))
