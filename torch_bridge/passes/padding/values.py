"""A padded tensor, and where its true entries lie."""

import dataclasses
import functools
import math
from typing import Any

import sympy
import torch

from torch_bridge.passes.padding.bounds import Size, is_symbolic, plain

# The factors of an axis, the slowest first. Each has its own padding, so that merging [batch, time]
# into rows moves nothing. An axis of one factor is "in order": all its padding is at the end.
Axis = tuple[Size, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """`tensor` has no data, and room for each of `axes`."""

    tensor: torch.Tensor
    axes: tuple[Axis, ...]

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        """The true sizes."""
        return tuple(map(size_of, self.axes))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def dtype(self) -> torch.dtype:
        """That of the tensor."""
        return self.tensor.dtype

    def varies(self, *dims: int) -> bool:
        """Whether one of these axes has padding. A 0-d tensor has none."""
        return bool(self.axes) and any(is_symbolic(self.shape[dim]) for dim in dims)


@functools.lru_cache(maxsize=4096)
def size_of(factors: tuple[Size, ...]) -> Size:
    """The product of sizes."""
    return plain(math.prod(factors))


def joined(factors: Any) -> Axis:
    """The same axis in the fewest factors: a fixed one continues the one before it."""
    found: list[Size] = []
    for factor in factors:
        if found and (not is_symbolic(factor) or found[-1] == 1):
            found[-1] = size_of((found[-1], factor))
        else:
            found.append(factor)
    return (0,) if 0 in found else tuple(found) or (1,)


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, part: Size) -> Size | None:
    """`size / part`, if that is a whole number by its form."""
    if not is_symbolic(size):
        return None if is_symbolic(part) or size % part else size // part
    ratio = sympy.cancel(size / part)
    return plain(ratio) if sympy.denom(ratio) == 1 else None


def dims_of(x: Padded, dims: Any) -> list[int]:
    """The non-negative axes that an argument names: all, if it names none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))
