"""A sweep as two nested XLA loops. Batch axes stay whole, so that a mesh can split them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.kernels.sweep import Position, Sweep
from torch_bridge.xla.varying import vary, varying


def run_in_xla(sweep: Sweep) -> list[Array]:
    """The padded outputs of a sweep with one axis `across`, which is the rows of every output."""
    if sweep.live is not None:  # The whole batch takes its steps together.
        sweep = dataclasses.replace(sweep, live=sweep.live.any(0, keepdims=True))
    operands, split, spans = sweep.padded(), len(sweep.inputs), sweep.spans()

    def tile(position: Position, array: Array, axes: str) -> Array:
        for dim, axis in enumerate(axes[-2:]):
            if axis in position and array.shape[dim] > 1:
                block = sweep.blocks[axis]
                array = lax.dynamic_slice_in_dim(array, position[axis] * block, block, dim)
        return array

    def one_matrix(*arrays: Array) -> list[Array]:
        matrices = [(array, axes) for array, (_, axes) in zip(arrays, operands)]

        def one_tile(number: Array) -> list[Array]:
            here = {sweep.across: number}

            def step(count: Array, carried: Any) -> list[Array]:
                position = here | {sweep.along: count}
                tiles = (tile(position, *matrix) for matrix in matrices[:split])
                return list(sweep.step(position, carried, *tiles))

            first = [vary(x, varying(arrays)) for x in sweep.first()]
            carried = lax.fori_loop(*sweep.steps(here, spans), step, first)
            results = sweep.finish(carried, *(tile(here, *matrix) for matrix in matrices[split:]))
            return [result.astype(dtype) for result, (dtype, _) in zip(results, sweep.outputs)]

        stacks = lax.map(one_tile, jnp.arange(sweep.count(sweep.across), dtype=np.int32))
        return [stack.reshape(-1, stack.shape[-1]) for stack in stacks]

    function: Callable[..., list[Array]] = one_matrix
    arrays = [array for array, _ in operands]
    for dim, axis in reversed(list(enumerate(sweep.batch))):
        size = sweep.sizes[axis]
        mapped = [x.shape[dim] > 1 or size == 1 for x in arrays]
        arrays = [
            jnp.repeat(x, size // x.shape[dim], dim) if varies else x.squeeze(dim)
            for x, varies in zip(arrays, mapped)
        ]
        function = jax.vmap(function, [0 if varies else None for varies in mapped])
    return function(*arrays)
