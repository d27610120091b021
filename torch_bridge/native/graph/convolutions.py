"""Writes a convolution as others that have no padding and no dilated input, which a head needs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_PHASES = 16


class _Phase(NamedTuple):
    """Along one axis, the results that lie a dilation apart, and the taps that meet the input."""

    taps: range
    start: int  # The input that the first tap meets for the first result. It may be padding.
    gap: int  # From there to what the next tap meets.
    stop: int


def _phases(taps: int, gap: int, low: int, spread: int, length: int) -> list[_Phase]:
    """`length` is that of the stretch of the input along which a tap moves."""
    phases, common = [], math.gcd(spread, gap)
    for phase in range(spread):
        first = next((n for n in range(taps) if (phase + n * gap - low) % spread == 0), taps)
        own, start = range(first, taps, spread // common), (phase + first * gap - low) // spread
        phases.append(
            _Phase(own, start, gap // common, start + (len(own) - 1) * (gap // common) + length)
        )
    return phases


def needs_rewriting(params: Any) -> bool:
    """Whether a convolution has padding or a dilated input."""
    return any(map(any, params["padding"])) or max(params["lhs_dilation"], default=1) > 1


def can_rewrite(params: Any) -> bool:
    """Whether `plain` takes it."""
    pairs = zip(params["lhs_dilation"], params["window_strides"])
    return math.prod(params["lhs_dilation"]) <= _MOST_PHASES and all(1 in pair for pair in pairs)


def _cut(x: Array, axes: Sequence[int], ranges: Sequence[range]) -> Array:
    for axis, part in zip(axes, ranges):
        if part != range(x.shape[axis]):
            x = lax.slice_in_dim(x, part.start, part.stop, part.step, axis)
    return x


def plain(x: Array, kernel: Array, params: Any, shape: Sequence[int]) -> Array:
    """The result, which has this shape. A dilated input's zeros are never multiplied."""
    numbers, spreads, strides = (
        params[n] for n in ("dimension_numbers", "lhs_dilation", "window_strides")
    )
    space, taps, places = (spec[2:] for spec in numbers)
    part = list(shape)
    for axis, spread in zip(places, spreads):
        part[axis] = -(-shape[axis] // spread)
    by_axis = [
        _phases(kernel.shape[tap], gap, low, spread, (part[place] - 1) * stride + 1)
        for tap, gap, (low, _), spread, place, stride in zip(
            taps, params["rhs_dilation"], params["padding"], spreads, places, strides
        )
    ]
    edges = [(0, 0, 0)] * x.ndim
    for axis, phases in zip(space, by_axis):
        low = max([0, *(-phase.start for phase in phases if phase.taps)])
        edges[axis] = low, max([0, *(p.stop - x.shape[axis] for p in phases if p.taps)]), 0
    x = lax.pad(x, np.float32(0), edges) if any(map(any, edges)) else x

    def one(phases: Sequence[_Phase]) -> Array:
        if not all(phase.taps for phase in phases):
            return jnp.zeros(part, x.dtype)
        met = [range(p.start + edges[at][0], p.stop + edges[at][0]) for p, at in zip(phases, space)]
        return lax.conv_general_dilated(
            _cut(x, space, met), _cut(kernel, taps, [phase.taps for phase in phases]), strides,
            "VALID", None, [phase.gap for phase in phases], numbers,
            params["feature_group_count"], params["batch_group_count"],
        )  # fmt: skip

    results = [one(phases) for phases in itertools.product(*by_axis)]
    for axis, spread in zip(reversed(places), reversed(spreads)):
        if spread > 1:
            groups = [results[at : at + spread] for at in range(0, len(results), spread)]
            results = [lax.collapse(jnp.stack(x, axis + 1), axis, axis + 2) for x in groups]
    return _cut(results[0], places, [range(shape[axis]) for axis in places])
