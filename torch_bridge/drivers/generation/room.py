"""How much room the arrays of a fixed cache have, and how they get more."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_bridge.ir.sizes import bucket

SMALLEST_CACHE = 256
_FINER_FROM = 4096
_SLACK = 128  # The steps after which a sliding window is moved back to the start of its room.


def capacity_for(size: int) -> int:
    """One of few sizes."""
    return bucket(size, SMALLEST_CACHE, _FINER_FROM)


def capacities(above: int, last: int) -> list[int]:
    """Those above a size and below `last`, and then that."""
    sizes = [above]
    while sizes[-1] < last:
        sizes.append(min(capacity_for(sizes[-1] + 1), last))
    return sizes[1:]


class Room(NamedTuple):
    """The arrays of a layer hold the tokens from `first` on, and have `size` places."""

    first: int
    size: int

    def for_window(self, window: int, length: int, count: int, capacity: int) -> "Room":
        """That of a sliding window, for `count` more tokens after `length`."""
        size = min(capacity, window + bucket(count, _SLACK))
        fits = length + count <= self.first + size
        return Room(self.first if fits else max(length - window + 1, self.first), size)

    def moved(self, array: Any, to: "Room", capacity: int) -> Any:
        """It grows a step at a time, so that there are no more programs for that than sizes."""
        steps: Sequence[Any] = [(0, size) for size in capacities(self.size, to.size)]
        if to.first or to.size < capacity:
            steps = [*steps, (to.first - self.first, to.size)]
        if not isinstance(array, jax.Array):  # It is a blank, for a program that is only lowered.
            return array[..., :1, :].expand(*array.shape[:-2], to.size, -1)
        return functools.reduce(lambda x, step: _part(x, np.int32(step[0]), step[1]), steps, array)


@jax.jit(static_argnums=2)
def _part(array: jax.Array, start: Any, size: int) -> jax.Array:
    longer = jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, size), (0, 0)])
    return lax.dynamic_slice_in_dim(longer, start, size, array.ndim - 2)
