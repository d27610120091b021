"""The shape that all our kernels have: each output tile accumulates over the tiles of one axis."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator

Position = Mapping[str, Any]  # The number of the current tile along each axis.
Operand = tuple[Array, str]  # An array, and one letter for each of its axes.
_SMALLEST_BLOCK = 16  # Of a product in Triton, and of a bfloat16 tile on a TPU.


@dataclasses.dataclass(frozen=True)
class Backend:
    """How a sweep runs."""

    form: str  # "mosaic" or "triton", which are Pallas for a TPU and for a GPU, or "xla".
    interpreted: bool  # Then Pallas runs in its interpreter, and tiles are multiplied widened.
    precision: lax.Precision

    def block(self, size: int, most: int | None = None) -> int:
        """The length of a tile along an axis. Without `most`, one tile covers the axis."""
        if self.form == "xla":
            return size if most is None else -(-size // -(-size // most))
        if most is None and self.form == "mosaic":
            return size
        covering = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        return min(covering, most or covering)

    def dot(self, left: Array, right: Array, axes: tuple[int, int] = (1, 0)) -> Array:
        """The product of two tiles over these axes, in the dtype that it is accumulated in."""
        dtype = accumulator(right.dtype)
        left = left.astype(right.dtype)
        if self.interpreted:
            left, right = left.astype(dtype), right.astype(dtype)
        precision = self.precision if right.dtype == dtype else lax.Precision.DEFAULT
        if (self.form, precision) == ("mosaic", lax.Precision.HIGH):  # It has only the other two.
            precision = lax.Precision.HIGHEST
        return lax.dot_general(left, right, ((axes[:1], axes[1:]), ((), ())), precision, dtype)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A kernel over arrays with any number of batch axes, followed by two tiled ones.

    An input that is shorter than an axis is repeated along it, which covers broadcasts and heads
    that share keys. Other inputs are padded with zeros to whole tiles.
    """

    name: str
    sizes: Mapping[str, int]
    blocks: Mapping[str, int]  # An axis that has none is a batch axis.
    across: str  # The tiled axes that are computed independently.
    along: str  # The axis that is accumulated over.
    inputs: Sequence[Operand]
    start: Sequence[tuple[str, np.generic]]  # The axes and the first value of each accumulator.
    step: Callable[..., Sequence[Array]]  # (position, accumulators, *input tiles) -> accumulators
    finish: Callable[..., Sequence[Array]]  # (accumulators, *extra tiles) -> output tiles
    outputs: Sequence[tuple[Any, str]]  # Dtypes and axes.
    extras: Sequence[Operand] = ()
    live: Array | None = None  # If not all steps count: [first batch axis or 1, across, along].

    @property
    def batch(self) -> str:
        """The batch axes."""
        return "".join(axis for axis in self.sizes if axis not in self.blocks)

    def count(self, axis: str) -> int:
        """The number of tiles along an axis."""
        return -(-self.sizes[axis] // self.blocks.get(axis, 1))

    def extent(self, axis: str) -> int:
        """The length of an axis with its padding."""
        return self.count(axis) * self.blocks.get(axis, 1)

    def spans(self) -> list[Array]:
        """The tables for `steps`, which are flat, as a TPU's scalar memory wants them."""
        if self.live is None:
            return []
        count, places = self.live.shape[2], jnp.arange(self.live.shape[2], dtype=np.int32)
        stop = jnp.where(self.live, places + 1, np.int32(0)).max(2)
        return [jnp.where(self.live, places, np.int32(count - 1)).min(2).ravel(), stop.ravel()]

    def steps(self, position: Position, spans: Sequence[Any]) -> tuple[Any, Any]:
        """The first step of an output tile, and the one after its last."""
        if self.live is None:
            return np.int32(0), np.int32(self.count(self.along))
        place = position[self.across]
        if len(self.live) > 1:
            place += position[self.batch[0]] * self.count(self.across)
        return spans[0][place], spans[1][place]

    def first(self) -> list[Array]:
        """The accumulators before the first step."""
        return [jnp.full([self.blocks[a] for a in axes], fill) for axes, fill in self.start]  # type: ignore[arg-type]

    def padded(self) -> list[Operand]:
        """The inputs and then the extras, in whole tiles."""

        def pad(array: Array, axes: str) -> Array:
            widths = [
                (0, self.extent(axis) - size if size == self.sizes[axis] else 0)
                for axis, size in zip(axes, array.shape)
            ]
            return jnp.pad(array, widths) if any(after for _, after in widths) else array

        return [(pad(array, axes), axes) for array, axes in (*self.inputs, *self.extras)]

    def trimmed(self, results: Sequence[Array]) -> list[Array]:
        """The outputs without their padding."""
        return [
            lax.slice(result, [0] * len(axes), [self.sizes[axis] for axis in axes])
            for result, (_, axes) in zip(results, self.outputs)
        ]
