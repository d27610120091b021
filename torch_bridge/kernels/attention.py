"""Attention in memory that is linear in the sequence length, forward and backward.

The forward pass keeps a running maximum and sum for each query. The backward pass computes the
scores again, tile by tile. Axes: batch b, heads h, queries q, keys k, features d, value features e.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.kernels.runners import run
from torch_bridge.kernels.sweep import Backend, Operand, Position, Sweep

BLOCKS = {"mosaic": (256, 256), "triton": (64, 32), "xla": (512, 512)}  # Of queries and of keys.


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention over [batch, heads, length, features], with PyTorch's meaning.

    Keys and values may have fewer heads. The mask is None, boolean or additive, and broadcasts. A
    query that may see nothing gives zeros.
    """

    backend: Backend
    causal: bool
    scale: float

    def __call__(self, query: Array, key: Array, value: Array, mask: Any) -> tuple[Array, Array]:
        """The result, which has a gradient, and the log of each row's sum, which has none."""
        return _jitted(self, query, key, value, mask)


class _Tiles:
    """What the three sweeps of one attention have in common."""

    def __init__(self, attention: Attention, query: Array, key: Array, value: Array) -> None:
        self.attention, self.dot = attention, attention.backend.dot
        self.sizes = dict(zip("bhqd", query.shape), k=key.shape[2], e=value.shape[3], s=1)
        most = dict(zip("qk", BLOCKS[attention.backend.form]))
        self.blocks = {a: attention.backend.block(self.sizes[a], most.get(a)) for a in "qkde"}
        self.blocks["s"] = 1  # One statistic for each query.
        self.number = accumulator(query.dtype).type

    def run(self, name: str, across: str, along: str, *parts: Any) -> list[Array]:
        span = self._keys_seen if along == "k" else self._queries_seeing
        sweep = Sweep(name, self.sizes, self.blocks, across, along, *parts)
        if self.attention.causal:
            sweep = dataclasses.replace(sweep, span=functools.partial(span, sweep))
        return run(sweep, self.attention.backend)

    def _keys_seen(self, sweep: Sweep, position: Position) -> tuple[Any, Any]:
        last = (position["q"] + 1) * self.blocks["q"] - 1
        stop = lax.div(last, np.int32(self.blocks["k"])) + 1
        return np.int32(0), lax.min(stop, np.int32(sweep.count("k")))

    def _queries_seeing(self, sweep: Sweep, position: Position) -> tuple[Any, Any]:
        first = lax.div(position["k"] * self.blocks["k"], np.int32(self.blocks["q"]))
        return first, np.int32(sweep.count("q"))

    def scores(self, position: Position, query: Array, key: Array, masks: Sequence[Array]) -> Array:
        """A tile of scores: minus infinity where masked, and in the padding."""
        hidden = self.number(-np.inf)
        scores = self.dot(query, key, (1, 1)) * self.number(self.attention.scale)
        for mask in masks:
            boolean = mask.dtype == bool
            scores += (
                jnp.where(mask, self.number(0), hidden) if boolean else mask.astype(self.number)
            )
        places = {
            axis: lax.broadcasted_iota(np.int32, scores.shape, dim)
            + position[axis] * self.blocks[axis]
            for dim, axis in enumerate("qk")
        }
        for axis, place in places.items():
            if self.sizes[axis] % self.blocks[axis]:
                scores = jnp.where(place < self.sizes[axis], scores, hidden)
        if self.attention.causal:
            scores = jnp.where(places["q"] >= places["k"], scores, hidden)
        return scores

    def slopes(self, position: Position, *tiles: Array) -> tuple[Array, Array]:
        """A tile of the attention weights, and of the gradient of the scores."""
        grad, peak, inverse, overlap, query, key, value, *masks = tiles
        weights = lax.exp(self.scores(position, query, key, masks) - peak) * inverse
        return weights, weights * (self.dot(grad, value, (1, 1)) - overlap)


def _operands(query: Array, key: Array, value: Array, mask: Any) -> list[Operand]:
    masks = [] if mask is None else [(mask, "bhqk")]
    return [(query, "bhqd"), (key, "bhkd"), (value, "bhke"), *masks]


def _forward(attention: Attention, query: Array, key: Array, value: Array, mask: Any) -> Any:
    tiles = _Tiles(attention, query, key, value)
    number = tiles.number

    def step(position: Position, carried: Any, q: Array, k: Array, v: Array, *masks: Any) -> Any:
        result, peak, total = carried
        scores = tiles.scores(position, q, k, masks)
        higher = lax.max(peak, scores.max(1, keepdims=True))
        weights, decay = lax.exp(scores - higher), lax.exp(peak - higher)
        total = total * decay + weights.sum(1, keepdims=True)
        return result * decay + tiles.dot(weights, v), higher, total

    def finish(carried: Any) -> Any:
        result, peak, total = carried
        inverse = 1 / jnp.where(total == 0, number(1), total)
        return result * inverse, peak, inverse

    # The peak starts finite, so that a row of minus infinities gives no NaN.
    start = [("qe", number(0)), ("qs", np.finfo(number).min), ("qs", number(0))]
    outputs = [(query.dtype, "bhqe"), (number, "bhqs"), (number, "bhqs")]
    inputs = _operands(query, key, value, mask)
    result, peak, inverse = tiles.run("attention", "q", "k", inputs, start, step, finish, outputs)
    # The two statistics are kept apart: a peak from a mask of -1e38 would swallow the sum.
    kept = query, key, value, mask, result, peak, inverse
    return (result, (peak - lax.log(inverse))[..., 0]), kept


def _backward(attention: Attention, kept: Any, cotangents: Any) -> tuple[Any, ...]:
    query, key, value, mask, result, peak, inverse = kept
    tiles, grad = _Tiles(attention, query, key, value), cotangents[0]
    number, dot = tiles.number, tiles.dot
    overlap = (grad.astype(number) * result.astype(number)).sum(-1, keepdims=True)
    inputs = [(grad, "bhqe"), *((x, "bhqs") for x in (peak, inverse, overlap))]
    inputs += _operands(query, key, value, mask)

    def query_step(position: Position, carried: Any, *given: Array) -> Any:
        return [carried[0] + dot(tiles.slopes(position, *given)[1], given[5])]

    def key_step(position: Position, carried: Any, *given: Array) -> Any:
        weights, slopes = tiles.slopes(position, *given)
        return carried[0] + dot(slopes, given[4], (0, 0)), carried[1] + dot(
            weights, given[0], (0, 0)
        )

    def summed(name: str, across: str, along: str, step: Any, features: str) -> list[Array]:
        start = [(across + axis, number(0)) for axis in features]
        outputs = [(number, "bh" + across + axis) for axis in features]
        return tiles.run(name, across, along, inputs, start, step, list, outputs)

    (of_query,) = summed("attention_query_gradient", "q", "k", query_step, "d")
    of_key, of_value = summed("attention_key_gradient", "k", "q", key_step, "de")
    scale = number(attention.scale)
    learns = mask is not None and mask.dtype != bool
    return (
        _folded(of_query * scale, query),
        _folded(of_key * scale, key),
        _folded(of_value, value),
        _folded(_all_slopes(attention, inputs), mask) if learns else None,
    )


def _all_slopes(attention: Attention, inputs: Sequence[Operand]) -> Array:
    """The gradient of all scores at once. XLA drops this unless the mask needs its gradient."""
    arrays = [array for array, _ in inputs]
    batch, heads = arrays[0].shape[:2]
    tiles = _Tiles(attention, *arrays[4:7])
    tiles.blocks = tiles.sizes
    arrays = [x.repeat(batch // x.shape[0], 0).repeat(heads // x.shape[1], 1) for x in arrays]
    return jax.vmap(jax.vmap(functools.partial(tiles.slopes, {"q": 0, "k": 0})))(*arrays)[1]


def _folded(gradient: Array, like: Array) -> Array:
    """The sum over the repeats of an input that is shorter than its axes."""
    pairs = [n for size, full in zip(like.shape, gradient.shape) for n in (size, full // size)]
    return gradient.reshape(pairs).sum((1, 3, 5, 7)).astype(like.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(attention: Attention, *arrays: Any) -> tuple[Array, Array]:
    return _forward(attention, *arrays)[0]


_differentiable.defvjp(_forward, _backward)
_jitted = jax.jit(_differentiable, static_argnums=0)
