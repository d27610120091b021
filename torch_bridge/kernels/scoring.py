"""What an attention does between its two products, and the structure that can be read from that."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.kernels.formula import COLUMN, ROW, SCORES, Term, bounds, make

# A score this low has no weight beside one above _ORDINARY, which products are taken to be.
_NEGLIGIBLE, _ORDINARY = -1e30, -1e18


class Band(NamedTuple):
    """The positions where `low <= column - row <= high`."""

    low: int
    high: int

    def covers(self, queries: int, keys: int) -> bool:
        """Whether every row has such a position."""
        return self.low <= self.high and self.high >= 0 and queries - 1 + self.low < keys


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The softmax takes `formula` where all of `visible` hold, and minus infinity elsewhere."""

    formula: Term
    visible: tuple[Term, ...]
    empty_is_nan: bool = False  # What a row that sees nothing gives. Otherwise it is zeros.
    keep: float = 1.0  # The share of the weights that dropout keeps.

    def terms(self) -> Iterator[Term]:
        """All terms, at any depth."""
        return (part for term in (self.formula, *self.visible) for part in term)

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """The formula as `scale * scores` or `cap * tanh(scale * scores / cap)`, if it is that."""
        outer, term = _factor(self.formula)
        if term.op != "tanh":
            return (outer, None) if term == SCORES else None
        inner, term = _factor(term.args[0])
        return (inner * outer, outer) if term == SCORES and outer > 0 else None

    def band(self, queries: int, keys: int) -> tuple[Band, list[Term]]:
        """`visible` as a band, and the conditions that it leaves."""
        low, high, others = 1 - queries, keys - 1, []
        for term in self.visible:
            match _difference(term):
                case (1, -1, most):
                    low = max(low, -most)
                case (-1, 1, most):
                    high = min(high, most)
                case _:
                    others.append(term)
        return Band(low, high), others

    def live(self, leaves: Sequence[Array], sizes: Sequence[int], blocks: Sequence[int]) -> Array:
        """Which tiles of [queries, keys] may have weight, as [batch or 1, rows, columns]."""
        counts = [-(-size // block) for size, block in zip(sizes, blocks)]

        @functools.cache
        def atom(term: Term) -> tuple[Any, Any]:
            if term == SCORES:
                return np.float32(_ORDINARY / 1e3), np.float32(-_ORDINARY / 1e3)
            if term.op == "leaf":
                return _extremes(lax.stop_gradient(leaves[term.args[0]]), blocks)
            axis = int(term == COLUMN)
            first = lax.broadcasted_iota(np.int32, counts, axis) * blocks[axis]
            return first, jnp.minimum(first + blocks[axis], sizes[axis]) - 1

        surely = maybe = jnp.ones((1, 1, *counts), bool)
        for term in self.visible:
            least, most = bounds(term, atom)
            surely, maybe = surely & least, maybe & most
        if self.scale_and_cap() is None:
            least, most = bounds(self.formula, atom)
            # In a row whose scores are all that low, each of them counts.
            outweighed = (surely & (least >= _ORDINARY)).any(-1, keepdims=True)
            maybe &= ~((most == -np.inf) | (outweighed & (most <= _NEGLIGIBLE)))
        return maybe.any(1)


def scoring_of(formula: Term, queries: int, keys: int, **options: Any) -> Scoring:
    """A formula, with the masks in it taken out as conditions."""

    def parted(floor: float) -> Scoring:
        rest, conditions = _without_masks(formula, floor)
        visible = dict.fromkeys(part for term in conditions for part in _conjuncts(term))
        return Scoring(rest, tuple(visible), **options)

    # The lowest finite number hides as well as minus infinity, unless it hides a whole row.
    bold = parted(_NEGLIGIBLE)
    band, others = bold.band(queries, keys)
    plain = not others and band.covers(queries, keys) and bold.scale_and_cap() is not None
    return bold if plain else parted(-math.inf)


def _factor(term: Term) -> tuple[float, Term]:
    """A term as a number times another."""
    if term.op == "mul" and term.args[0].value is not None:
        term = Term(term.op, term.dtype, term.args[::-1])
    if term.op not in ("mul", "div") or not term.args[1].value:
        return 1.0, term
    scale, rest = _factor(term.args[0])
    return scale * term.args[1].value ** (1 if term.op == "mul" else -1), rest


def _without_masks(term: Term, floor: float) -> tuple[Term, list[Term]]:
    """What a term is under some conditions, where it is at most `floor` without them."""
    if term.op == "where":
        condition, chosen, other = term.args
        if chosen.value is not None and chosen.value <= floor:
            condition, chosen, other = make("not", "bool", condition), other, chosen
        if other.value is not None and other.value <= floor:
            rest, conditions = _without_masks(chosen, floor)
            return rest, [*conditions, condition]
    elif term.op == "add":
        (left, first), (right, second) = (_without_masks(x, floor) for x in term.args)
        kept = [x for x in (left, right) if x.value != 0] or [left]
        return kept[0] if len(kept) == 1 else make("add", term.dtype, *kept), first + second
    elif term.op in ("mul", "div") and 1e-6 < (term.args[1].value or 0) < 1e6:
        rest, conditions = _without_masks(term.args[0], floor)
        return make(term.op, term.dtype, rest, term.args[1]), conditions
    return term, []


def _conjuncts(term: Term) -> list[Term]:
    if term.op == "and":
        return [part for x in term.args for part in _conjuncts(x)]
    if term.op in ("lt", "le") and term.args[0].op == "abs":
        (inner,), limit = term.args[0].args, term.args[1]
        return [make(term.op, "bool", x, limit) for x in (inner, make("neg", inner.dtype, inner))]
    if term.value is None:
        return [term]
    return [] if term.value else [Term("lt", "bool", (ROW, ROW))]  # A tile, and not a number.


def _linear(term: Term) -> Any:
    """The factors of the row, the column and 1 in an integer term, or NaNs."""
    if term.dtype == "int32" and term.op in ("add", "neg"):
        return sum(map(_linear, term.args)) * (1 if term.op == "add" else -1)
    if term.dtype == "int32" and (term in (ROW, COLUMN) or term.value is not None):
        return np.array([term == ROW, term == COLUMN, term.value or 0], float)
    return np.full(3, np.nan)


def _difference(term: Term) -> tuple[int, ...] | None:
    """(a, b, c) for a condition that says `a * row + b * column <= c`."""
    if term.op not in ("lt", "le"):
        return None
    row, column, rest = _linear(term.args[0]) - _linear(term.args[1])
    return None if np.isnan(rest) else (int(row), int(column), -int(rest) - (term.op == "lt"))


def _extremes(leaf: Array, blocks: Sequence[int]) -> tuple[Array, Array]:
    """The least and the most of each tile of an array with four axes."""
    blocks = [block if size > 1 else 1 for size, block in zip(leaf.shape[2:], blocks)]
    widths = [(0, -size % block) for size, block in zip(leaf.shape, (1, 1, *blocks))]
    leaf = jnp.pad(leaf, widths, "edge")
    tiles = leaf.reshape(*leaf.shape[:2], -1, blocks[0], leaf.shape[3] // blocks[1], blocks[1])
    least, most = tiles.min((3, 5)), tiles.max((3, 5))
    wide = np.float32 if leaf.dtype.itemsize == 2 else leaf.dtype
    return least.astype(wide), most.astype(wide)
