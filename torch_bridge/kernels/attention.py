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

from torch_bridge.ir.dtypes import accumulator, is_float
from torch_bridge.kernels.dropout import coins
from torch_bridge.kernels.formula import COLUMN, ROW, SCORES, Term, carrier, evaluate
from torch_bridge.kernels.runners import run
from torch_bridge.kernels.scoring import Scoring
from torch_bridge.kernels.sweep import Backend, Operand, Position, Sweep

# The longest tiles across and along a sweep, and the most bytes in a tile of queries or of keys.
# With those of "triton", a kernel stays within the 99 KiB of shared memory of the smallest cards.
BLOCKS = {"mosaic": (512, 512, 2**17), "triton": (128, 64, 2**14), "xla": (512, 512, 2**40)}


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention over [batch, heads, length, features]. Keys and values may have fewer heads.

    The leaves are those of the scoring, then dropout's words. They have four axes, and broadcast.
    """

    backend: Backend
    scoring: Scoring

    def __call__(self, query: Array, key: Array, value: Array, *leaves: Array) -> Array:
        """The result, which has a gradient."""
        return _jitted(self, query, key, value, *leaves)


class _Tiles:
    """One sweep over the scores, with an output tile for each tile of the axis `across`."""

    def __init__(
        self, attention: Attention, arrays: Sequence[Array], across: str, backward: bool = True
    ) -> None:
        self.backend, self.scoring = attention.backend, attention.scoring
        query, key, value, *self.leaves = arrays
        self.number, self.dot = accumulator(query.dtype).type, self.backend.dot
        self.across, self.along = across, "qk"[across == "q"]
        self.sizes = dict(zip("bhqd", query.shape), k=key.shape[2], e=value.shape[3], s=1)
        self.blocks = {axis: self.backend.block(self.sizes[axis]) for axis in "de"}
        *longest, room = BLOCKS[self.backend.form]
        row = max(self.blocks.values()) * query.dtype.itemsize
        fitting = 1 << (room // row).bit_length() - 1
        if self.backend.form == "triton" and backward:  # It holds twice as many tiles.
            longest[1] = min(longest[1], fitting) // 2
        for axis, most in zip((self.across, self.along), longest):
            self.blocks[axis] = self.backend.block(self.sizes[axis], max(min(most, fitting), 16))
        self.blocks["s"] = 1  # One statistic for each query.
        self.inputs = [(query, "bhqd"), (key, "bhkd"), (value, "bhke")]
        self.inputs += [(self._laid_out(leaf), "bhqk") for leaf in self.leaves]

    def _laid_out(self, leaf: Array) -> Array:
        """A TPU spreads only 32-bit values over a tile, and only along one of its axes."""
        if 1 not in leaf.shape[2:]:
            return leaf
        if leaf.shape[2:] == (1, 1):
            leaf = leaf.repeat(self.sizes["k"], 3)
        return leaf.astype(np.int32 if leaf.dtype == bool else carrier(leaf.dtype))

    def run(self, name: str, first: Sequence[Operand], *parts: Any) -> list[Array]:
        """The outputs. A step gets the tiles of `first`, then of query, key, value and leaves."""
        inputs, live = [*first, *self.inputs], None
        if self.scoring.visible or self.leaves:
            sizes, blocks = ([table[axis] for axis in "qk"] for table in (self.sizes, self.blocks))
            live = self.scoring.live(self.leaves, sizes, blocks)
            live = live if self.across == "q" else live.mT
        sweep = Sweep(name, self.sizes, self.blocks, self.across, self.along, inputs, *parts)
        return run(dataclasses.replace(sweep, live=live), self.backend)

    def scores(self, position: Position, product: Array, leaves: Sequence[Array]) -> Array:
        """A tile of scores: minus infinity where masked, and in the padding."""

        @functools.cache
        def atom(term: Term) -> Array:
            if term == SCORES:
                return product
            if term.op == "leaf":
                leaf = leaves[term.args[0]]
                wide = leaf.astype(np.int32 if term.dtype == "bool" else carrier(term.dtype))
                wide = jnp.broadcast_to(wide, product.shape)
                return wide != 0 if term.dtype == "bool" else wide
            axis = "qk"[term == COLUMN]
            places = lax.broadcasted_iota(np.int32, product.shape, "qk".index(axis))
            return places + position[axis] * self.blocks[axis]

        scores = jnp.broadcast_to(evaluate(self.scoring.formula, atom), product.shape)
        seen = [evaluate(term, atom) for term in self.scoring.visible]
        for axis, term in (("q", ROW), ("k", COLUMN)):
            if self.sizes[axis] % self.blocks[axis]:
                seen.append(atom(term) < self.sizes[axis])
        scores = scores.astype(self.number)
        if seen:
            return jnp.where(functools.reduce(lax.bitwise_and, seen), scores, self.number(-np.inf))
        if self.scoring.formula.op in ("mul", "div") and self.scoring.scale_and_cap() is None:
            # Fused with the subtraction of the peak, a product near -1e38 would not cancel.
            return jnp.where(scores == scores, scores, self.number(np.nan))
        return scores

    def dropped(self, tile: Array, leaves: Sequence[Array]) -> Array:
        """A tile after dropout."""
        if (keep := self.scoring.keep) == 1:
            return tile
        kept = coins(keep, *(jnp.broadcast_to(words, tile.shape) for words in leaves[-2:]))
        return jnp.where(kept, tile * self.number(1 / keep), self.number(0))

    def slopes(self, position: Position, tiles: Sequence[Array], of: int | None = None) -> Any:
        """A tile of the attention weights, and of the gradient of the product or of a leaf."""
        grad, peak, inverse, overlap, query, key, value, *leaves = tiles
        product = self.dot(query, key, (1, 1))

        def scores_from(x: Array) -> Array:
            given = [x if number == of else leaf for number, leaf in enumerate(leaves)]
            return self.scores(position, x if of is None else product, given)

        scores, pull_back = jax.vjp(scores_from, product if of is None else leaves[of])
        weights = lax.exp(scores - peak) * inverse
        slopes = weights * (self.dropped(self.dot(grad, value, (1, 1)), leaves) - overlap)
        return self.dropped(weights, leaves), pull_back(slopes)[0]


def _sweep_forward(attention: Attention, arrays: Sequence[Array], statistics: bool) -> list[Array]:
    tiles = _Tiles(attention, arrays, "q", backward=False)
    number = tiles.number

    def step(position: Position, carried: Any, q: Array, k: Array, v: Array, *leaves: Any) -> Any:
        result, peak, total = carried
        scores = tiles.scores(position, tiles.dot(q, k, (1, 1)), leaves)
        higher = lax.max(peak, scores.max(1, keepdims=True))
        weights, decay = lax.exp(scores - higher), lax.exp(peak - higher)
        total = total * decay + weights.sum(1, keepdims=True)
        return result * decay + tiles.dot(tiles.dropped(weights, leaves), v), higher, total

    def finish(carried: Any) -> Any:
        result, peak, total = carried
        empty = number(np.nan if attention.scoring.empty_is_nan else 1)
        inverse = 1 / jnp.where(total == 0, empty, total)
        return [result * inverse, peak, inverse][: len(outputs)]

    # The peak starts finite, so that a row of minus infinities gives no NaN.
    start = [("qe", number(0)), ("qs", np.finfo(number).min), ("qs", number(0))]
    # The two statistics are kept apart: a peak from a mask of -1e38 would swallow the sum.
    outputs = [(arrays[0].dtype, "bhqe"), *[(number, "bhqs")] * 2 * statistics]
    return tiles.run("attention", [], start, step, finish, outputs)


def _forward(attention: Attention, *arrays: Array) -> Any:
    result, peak, inverse = _sweep_forward(attention, arrays, True)
    return result, (arrays, result, peak[..., 0], inverse[..., 0])


def _backward(attention: Attention, kept: Any, grad: Array) -> tuple[Any, ...]:
    arrays, result, peak, inverse = kept
    rows, columns = _Tiles(attention, arrays, "q"), _Tiles(attention, arrays, "k")
    number, dot = rows.number, rows.dot
    overlap = (grad.astype(number) * result.astype(number)).sum(-1)
    first = [(grad, "bhqe"), *((x[..., None], "bhqs") for x in (peak, inverse, overlap))]

    def query_step(position: Position, carried: Any, *given: Array) -> Any:
        return [carried[0] + dot(rows.slopes(position, given)[1], given[5])]

    def key_step(position: Position, carried: Any, *given: Array) -> Any:
        weights, slopes = columns.slopes(position, given)
        of_key, of_value = dot(slopes, given[4], (0, 0)), dot(weights, given[0], (0, 0))
        return carried[0] + of_key, carried[1] + of_value

    def summed(name: str, tiles: _Tiles, step: Any, features: str, *like: Array) -> list[Array]:
        start = [(tiles.across + axis, number(0)) for axis in features]
        outputs = [
            (x.dtype if x.shape[:2] == grad.shape[:2] else number, "bh" + tiles.across + axis)
            for x, axis in zip(like, features)
        ]
        return list(map(_folded, tiles.run(name, first, start, step, list, outputs), like))

    return (
        *summed("attention_query_gradient", rows, query_step, "d", arrays[0]),
        *summed("attention_key_gradient", columns, key_step, "de", *arrays[1:3]),
        *(
            _leaf_gradient(attention, first, arrays, number) if is_float(leaf.dtype) else None
            for number, leaf in enumerate(arrays[3:])
        ),
    )


def _leaf_gradient(attention: Attention, first: Sequence[Operand], arrays: Any, of: int) -> Array:
    """That of a learned bias, from some rows of scores at a time. XLA drops an unused one."""
    backend = dataclasses.replace(attention.backend, form="xla")
    tiles, leaf = _Tiles(Attention(backend, attention.scoring), arrays, "q"), arrays[3 + of]
    tiles.blocks["k"] = tiles.sizes["k"]
    height = tiles.blocks["q"]

    def rows(number: Array) -> Array:
        given = []
        for x, axes in (*first, *tiles.inputs):
            if axes[2] == "q" and x.shape[2] > 1:
                x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % height), (0, 0)])
                x = lax.dynamic_slice_in_dim(x, number * height, height, 2)
            batch, heads = (tiles.sizes[axis] // size for axis, size in zip("bh", x.shape))
            given.append(x.repeat(batch, 0).repeat(heads, 1))
        given[7 + of] = given[7 + of].astype(tiles.number)
        slopes = jax.vmap(jax.vmap(lambda *x: tiles.slopes({"q": number, "k": 0}, x, of)[1]))(
            *given
        )
        return slopes.sum([axis for axis in (0, 1, 3) if leaf.shape[axis] == 1], keepdims=True)

    parts = lax.map(rows, jnp.arange(-(-tiles.sizes["q"] // height), dtype=np.int32))
    if leaf.shape[2] == 1:
        return parts.sum(0).astype(leaf.dtype)
    whole = jnp.moveaxis(parts, 0, 2).reshape(*leaf.shape[:2], -1, leaf.shape[3])
    return whole[:, :, : leaf.shape[2]].astype(leaf.dtype)


def _folded(gradient: Array, like: Array) -> Array:
    """The sum over the repeats of an input that is shorter than its axes."""
    pairs = [n for size, full in zip(like.shape, gradient.shape) for n in (size, full // size)]
    return gradient.reshape(pairs).sum((1, 3, 5, 7)).astype(like.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(attention: Attention, *arrays: Array) -> Array:
    return _sweep_forward(attention, arrays, False)[0]


_differentiable.defvjp(_forward, _backward)
_jitted = jax.jit(_differentiable, static_argnums=0)
