"""Dropout's coins for large matrices, as a hash of one random word for each row and each column.

A kernel can make any tile of them, and makes the same coins as the generic rules do. So a call
draws the same whether or not its attention is fused, which a backward pass relies on.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

SHORTEST_SIDE = 128
_FACTORS = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32)  # Those of MurmurHash3.


def is_hashed(shape: Sequence[Any], keep: Any) -> bool:
    """Whether coins of this shape, which fall true with the probability `keep`, are hashed."""
    large = len(shape) > 2 and all(type(n) is int and n >= SHORTEST_SIDE for n in shape[-2:])
    return large and isinstance(keep, float) and 0 < keep < 1


def words(key: Array, shape: Sequence[int]) -> list[Array]:
    """The words of the rows and of the columns. They broadcast to `shape`."""
    drawn = map(jax.random.bits, jax.random.split(key), [(*shape[:-1], 1), shape[-1:]], ["u4"] * 2)
    return [lax.bitcast_convert_type(bits, np.int32) for bits in drawn]


def coins(keep: float, rows: Array, columns: Array) -> Array:
    """True with the probability `keep`."""
    mixed = (rows ^ columns) * _FACTORS[0]
    mixed = (mixed ^ lax.shift_right_logical(mixed, np.int32(15))) * _FACTORS[1]
    return mixed < np.int32(int(keep * 2**32) - 2**31)
