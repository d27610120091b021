"""Causal attention over keys and values that lie in pages, of which it reads only the live ones.

A tile is a few consecutive tokens of one sequence. Axes: tiles n, heads of the keys h, rows r (the
queries of a tile that share such a head), the tokens of a block b, features d, value features e.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.kernels.sweep import Backend

# The most tokens that are read at once, and the most bytes of their keys in fast memory.
BLOCKS = {"mosaic": (512, 2**20), "triton": (64, 2**14), "xla": (64, 2**40)}
_BLOCKS_AT_ONCE = 16


class Tiles(NamedTuple):
    """Where the tiles' sequences are. All are int32."""

    table: Any  # [n, width]: a sequence's pages. After the last it goes on in the first.
    first: Any  # [n]: the position of a tile's first token.
    count: Any  # [n]: how many of its tokens are not padding.


@dataclasses.dataclass(frozen=True)
class Paged:
    """The keys are [pages, tokens of a page, h * d], and have the tiles' own tokens already."""

    backend: Backend
    scale: float
    cap: float | None
    window: int | None
    height: int  # The tokens of a tile, a power of two.
    page: int
    block: int

    @classmethod
    def block_for(cls, form: str, page: int, row_bytes: int) -> int:
        """The tokens that are read at once."""
        most, room = BLOCKS[form]
        most = min(most, max(1 << (room // row_bytes).bit_length() >> 1, 16))
        return page if page <= most else math.gcd(page, most)

    def span(self, first: Any, count: Any) -> tuple[Any, Any]:
        """The first block that a tile sees, and the one after its last."""
        block = np.int32(self.block)
        oldest = first * 0 if self.window is None else jnp.maximum(first - self.window + 1, 0)
        return lax.div(oldest, block), lax.div(first + count + block - 1, block)

    def place(self, table: Any, width: int, tile: Any, number: Any) -> Any:
        """Where a tile's block lies among all blocks. The table is flat."""
        parts = np.int32(self.page // self.block)
        page = table[tile * width + lax.rem(lax.div(number, parts), np.int32(width))]
        return page * parts + lax.rem(number, parts)

    def start(self, query: Any, features: int) -> list[Array]:
        """The weighted values, the highest score and the sum of the weights, before any block."""
        number, rows = accumulator(query.dtype).type, query.shape[:-1]
        fills = (features, 0), (1, np.finfo(number).min), (1, 0)
        return [jnp.full((*rows, size), number(fill)) for size, fill in fills]

    def step(
        self, first: Any, count: Any, number: Any, carried: Sequence[Array], query: Array,
        key: Array, value: Array,
    ) -> list[Array]:  # fmt: skip
        """Take in one block, for one head. What is not the sequence's may hold anything."""
        result, peak, total = carried
        kind = result.dtype.type

        def is_seen(shape: Any, axis: int, lowest: Any, highest: Any) -> Array:
            column = lax.broadcasted_iota(np.int32, shape, axis) + number * self.block
            seen = column <= jnp.minimum(highest, first + count - 1)
            return seen if self.window is None else seen & (column > lowest - self.window)

        scores = self.backend.dot(query, key, (1, 1)) * kind(self.scale)
        if self.cap is not None:
            scores = jnp.tanh(scores / kind(self.cap)) * kind(self.cap)
        row = first + (lax.broadcasted_iota(np.int32, scores.shape, 0) & (self.height - 1))
        scores = jnp.where(is_seen(scores.shape, 1, row, row), scores, kind(-np.inf))
        value = jnp.where(is_seen(value.shape, 0, first, first + count), value, 0)
        higher = lax.max(peak, scores.max(1, keepdims=True))
        weights, decay = lax.exp(scores - higher), lax.exp(peak - higher)
        total = total * decay + weights.sum(1, keepdims=True)
        return [result * decay + self.backend.dot(weights, value), higher, total]

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(
        self, query: Array, keys: Array, values: Array, tiles: Tiles, sinks: Array | None
    ) -> Array:
        """[n, h, r, e] from queries [n, h, r, d]. Sinks are [h, r, 1]."""
        keys, values = (x.reshape(-1, self.block, x.shape[2]) for x in (keys, values))
        if self.backend.form == "xla":
            result, peak, total = _in_xla(self, query, keys, values, tiles)
        else:
            from torch_bridge.kernels.paged_in_pallas import in_pallas  # Slow to import.

            result, peak, total = in_pallas(self, query, keys, values, tiles)
        if sinks is not None:
            total += lax.exp(sinks.astype(peak.dtype) - peak)
        return (result / jnp.where(total == 0, 1, total)).astype(query.dtype)


def _in_xla(paged: Paged, query: Array, keys: Array, values: Array, tiles: Tiles) -> list[Array]:
    """The live blocks of all tiles are one list. A loop takes several at once, and merges them."""
    count, heads = query.shape[:2]
    features, group = values.shape[2] // heads, min(2 * count, _BLOCKS_AT_ONCE)
    low, high = paged.span(tiles.first, tiles.count)
    ends = jnp.cumsum(high - low, dtype=np.int32)

    def one_block(tile: Array, number: Array, *blocks: Array) -> list[Array]:
        pair = (x.reshape(paged.block, heads, -1) for x in blocks)
        one_head = functools.partial(paged.step, tiles.first[tile], tiles.count[tile], number)
        rows = query[tile]
        return jax.vmap(one_head, (0, 0, 1, 1))(paged.start(rows, features), rows, *pair)

    def step(turn: Array, carried: list[Array]) -> list[Array]:
        items = turn * group + np.arange(group, dtype=np.int32)
        owners = (items[:, None] >= ends).sum(1, dtype=np.int32)  # None beyond the list's end.
        own = jnp.minimum(owners, count - 1)
        numbers = jnp.maximum(jnp.minimum(items - ends[own], -1) + high[own], 0)
        places = paged.place(tiles.table.ravel(), tiles.table.shape[1], own, numbers)
        blocks = (x.at[places].get(mode="promise_in_bounds") for x in (keys, values))
        result, peak, total = jax.vmap(one_block)(own, numbers, *blocks)
        higher = carried[1].at[owners].max(peak, mode="drop")
        decay, share = lax.exp(carried[1] - higher), lax.exp(peak - higher[own])
        result, total = (
            (old * decay).at[owners].add(new * share, mode="drop")
            for old, new in ((carried[0], result), (carried[2], total))
        )
        return [result, higher, total]

    rounds = (ends[-1] + group - 1) // group
    return lax.fori_loop(np.int32(0), rounds, step, paged.start(query, features))
