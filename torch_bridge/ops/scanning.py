"""A loop of known length over one body, and the ways in which a round reads its own inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from torch_bridge.mends.marks import gate_p
from torch_bridge.ops.registry import Context, rule


def looked_up(table: Sequence[int], position: Array) -> Array:
    """`table[position]`. Where it can, it is arithmetic, which XLA's passes on loops can follow."""
    step = table[1] - table[0] if len(table) > 1 else 0
    if all(entry == table[0] + n * step for n, entry in enumerate(table)):
        return position * np.int32(step) + np.int32(table[0])
    return lax.dynamic_index_in_dim(jnp.asarray(table, np.int32), position, keepdims=False)


def scan(ctx: Context, count: int, body: fx.Graph, state: Any, constants: Any) -> list[Array]:
    """Repeat `*state, *results = body(round, *state, *constants)`.

    It gives the last state, and then the results of all rounds, stacked.
    """

    def step(carry: Any, _: None) -> Any:
        position, values, earlier = carry
        status = ctx.status.inner()
        status.include(earlier)
        results = ctx.lower(body, [position, *values, *constants], status)
        return (position + 1, results[: len(state)], status.array()), results[len(state) :]

    start = np.int32(0), state, ctx.status.inner().array()
    (_, last, status), stacks = lax.scan(step, start, length=count)
    ctx.status.include(status)
    return [*last, *stacks]


def row(ctx: Context, stack: Array, rows: Sequence[int], position: Array) -> Array:
    """`stack[rows[position]]`."""
    index = looked_up(rows, position)
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def positions(ctx: Context, rounds: Array) -> list[Array]:
    """The numbers of a scan's rounds, each in a value that XLA cannot take for a constant."""
    return list(gate_p.bind(*jnp.unstack(rounds)))


def unstacked(ctx: Context, stack: Array, position: Array) -> Array:
    """`stack[position]`, in a way that lets XLA compile one update for the weights of all layers.

    It would fuse a constant into each update, or all the updates that read one stack into one.
    """
    part = lax.dynamic_index_in_dim(stack, position, keepdims=False, allow_negative_indices=False)
    return lax.optimization_barrier(part)


def pick(ctx: Context, options: Any, which: Sequence[int], position: Array) -> list[Array]:
    """The list `options[which[position]]`.

    A stack of the layers' weights would be a second copy of the model. This copies one layer's.
    """
    branches = [functools.partial(jax.tree.map, lambda x: x, option) for option in options]
    return list(lax.switch(looked_up(which, position), branches))


for _operator in (scan, row, positions, unstacked, pick):
    rule(_operator)(_operator)
