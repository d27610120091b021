"""Holds values inside a program to a layout on the mesh."""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Target


def constrained(target: Target, value: Array, layout: PartitionSpec) -> Array:
    """The value in that layout. An export's target has no mesh, whatever its wrapper has."""
    if target.mesh is None:
        return value
    return jax.lax.with_sharding_constraint(value, NamedSharding(target.mesh, layout))


def laid_out(value: Any) -> Any:
    """The same value, in a node of its own that has a "layout"."""
    return value


@rule(laid_out)
def _laid_out(ctx: Context, value: Array) -> Array:
    return value
