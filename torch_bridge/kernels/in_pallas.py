"""A sweep as a Pallas kernel.

A TPU walks its grid in order, so there the steps are the last axis of the grid and accumulate in
scratch memory. A GPU runs its grid in parallel, so there they are a loop inside the kernel.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from torch_bridge.kernels.sweep import Backend, Sweep


def run_in_pallas(sweep: Sweep, backend: Backend) -> list[Array]:
    """The padded outputs of a sweep."""
    grid = sweep.batch + sweep.across
    if backend.form == "mosaic":
        semantics: Any = ("parallel",) * len(grid) + ("arbitrary",)
        grid += sweep.along
        kernel, parameters = _step_of_grid, tpu.CompilerParams(dimension_semantics=semantics)
        scratch = [
            tpu.VMEM(tuple(sweep.blocks[axis] for axis in axes), fill.dtype)
            for axes, fill in sweep.start
        ]
    else:
        from jax.experimental.pallas import triton  # Not every JAX has it.

        kernel, parameters, scratch = _all_steps, triton.CompilerParams(num_stages=2), []  # type: ignore[assignment]
    outputs = [
        (jax.ShapeDtypeStruct([sweep.extent(axis) for axis in axes], dtype), axes)
        for dtype, axes in sweep.outputs
    ]
    operands, spans = sweep.padded(), sweep.spans()
    specs: dict[str, Any] = {
        "grid": tuple(map(sweep.count, grid)),
        "in_specs": [_block_spec(sweep, grid, x.shape, axes) for x, axes in operands],
        "out_specs": [_block_spec(sweep, grid, x.shape, axes) for x, axes in outputs],
        "scratch_shapes": scratch,
    }
    if backend.form == "mosaic":
        specs = {"grid_spec": tpu.PrefetchScalarGridSpec(len(spans), **specs)}
    else:
        specs["in_specs"][:0] = [pl.BlockSpec()] * len(spans)
    with jax.enable_x64(False):  # Neither compiler takes 64-bit indices.
        return pl.pallas_call(
            functools.partial(kernel, sweep, grid),
            out_shape=[struct for struct, _ in outputs],
            compiler_params=parameters,
            interpret=backend.interpreted,
            name=sweep.name,
            **specs,
        )(*spans, *(array for array, _ in operands))


def _block_spec(sweep: Sweep, grid: str, shape: Sequence[int], axes: str) -> Any:
    def index(*given: Any) -> tuple[Any, ...]:
        position, spans = dict(zip(grid, given)), given[len(grid) :]
        if spans and sweep.along in axes:  # A skipped step fetches no new tile.
            first, stop = sweep.steps(position, spans)
            position[sweep.along] = lax.max(lax.min(position[sweep.along], stop - 1), first)

        def along(axis: str, size: int) -> Any:
            if axis not in position or size == 1:
                return 0
            repeats = sweep.extent(axis) // size
            return lax.div(position[axis], repeats) if repeats > 1 else position[axis]

        return tuple(map(along, axes, shape))

    block = [
        None if axis in sweep.batch else min(size, sweep.blocks[axis]) if axis in grid else size
        for axis, size in zip(axes, shape)
    ]
    return pl.BlockSpec(block, index)


def _parts(sweep: Sweep, refs: Sequence[Any]) -> list[Sequence[Any]]:
    """The references to the spans, the inputs, the extras, the outputs and the scratch memory."""
    counts = 2 * (sweep.live is not None), *map(len, (sweep.inputs, sweep.extras, sweep.outputs))
    ends = 0, *itertools.accumulate(counts), None
    return [refs[start:stop] for start, stop in itertools.pairwise(ends)]


def _read(refs: Sequence[Any]) -> list[Array]:
    return [ref[...] for ref in refs]


def _write(refs: Sequence[Any], tiles: Sequence[Array]) -> None:
    for ref, tile in zip(refs, tiles, strict=True):
        ref[...] = tile.astype(ref.dtype)


def _step_of_grid(sweep: Sweep, grid: str, *refs: Any) -> None:
    spans, inputs, extras, outputs, carried = _parts(sweep, refs)
    position = {axis: pl.program_id(number) for number, axis in enumerate(grid)}
    count, (first, stop) = position[sweep.along], sweep.steps(position, spans)

    @pl.when(count == 0)
    def start() -> None:
        _write(carried, sweep.first())

    @pl.when((first <= count) & (count < stop))
    def step() -> None:
        _write(carried, sweep.step(position, _read(carried), *_read(inputs)))

    @pl.when(count == sweep.count(sweep.along) - 1)
    def finish() -> None:
        _write(outputs, sweep.finish(_read(carried), *_read(extras)))


def _all_steps(sweep: Sweep, grid: str, *refs: Any) -> None:
    spans, inputs, extras, outputs, _ = _parts(sweep, refs)
    here = {axis: pl.program_id(number) for number, axis in enumerate(grid)}
    block = sweep.blocks[sweep.along]

    def step(count: Array, carried: Any) -> list[Array]:
        def tile(ref: Any, axes: str) -> Array:
            window = [
                pl.ds(count * block, block) if axis == sweep.along and size > 1 else slice(None)
                for axis, size in zip(axes[-2:], ref.shape)
            ]
            return ref[tuple(window)]

        tiles = (tile(ref, axes) for ref, (_, axes) in zip(inputs, sweep.inputs))
        return list(sweep.step(here | {sweep.along: count}, carried, *tiles))

    carried = lax.fori_loop(*sweep.steps(here, spans), step, sweep.first())
    _write(outputs, sweep.finish(carried, *_read(extras)))
