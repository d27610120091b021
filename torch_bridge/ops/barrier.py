"""The operator that keeps XLA from merging a recomputation with the original."""

from typing import Any

from jax import lax

from torch_bridge.ops.context import Context
from torch_bridge.ops.registry import rule


def barrier(values: list[Any]) -> list[Any]:
    """The same values, none of which is available before all are."""
    return values


@rule(barrier)
def _barrier(ctx: Context, values: list[Any]) -> list[Any]:
    return lax.optimization_barrier(values)
