"""Inside a caller's `jax.shard_map`, an array's type says over which axes of the mesh it varies."""

from collections.abc import Iterable
from typing import Any

import jax


def varying(arrays: Iterable[Any]) -> frozenset[Any]:
    """The axes over which any of the arrays varies."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary(array: Any, axes: frozenset[Any]) -> Any:
    """The array, typed as varying over these axes too."""
    missing = axes and axes - varying([array])
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array
