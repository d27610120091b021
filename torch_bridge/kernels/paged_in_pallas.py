"""Paged attention as a Pallas kernel.

A TPU walks over the blocks as an axis of its grid, and fetches all heads of the next meanwhile. On
a GPU each tile and head is a program of its own, with a loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu


def in_pallas(paged: Any, query: Array, keys: Array, values: Array, tiles: Any) -> list[Array]:
    """What `paged.step` has accumulated at the end. Keys and values are [blocks, b, features]."""
    rows = query.shape[2]
    query = jnp.pad(query, [(0, 0), (0, 0), (0, paged.backend.block(rows, 2**30) - rows), (0, 0)])
    features = values.shape[2] // query.shape[1]
    with jax.enable_x64(False):  # Neither compiler takes 64-bit indices.
        outputs = jax.eval_shape(lambda: paged.start(query, features))
        form = _for_mosaic if paged.backend.form == "mosaic" else _for_triton
        kernel, options = form(paged, query, keys, values, tiles, outputs)
        results = pl.pallas_call(
            kernel, outputs, interpret=paged.backend.interpreted, name="paged_attention", **options
        )(tiles.table.ravel(), tiles.first, tiles.count, query, keys, values)
    return [result[:, :, :rows] for result in results]


def _for_mosaic(
    paged: Any, query: Array, keys: Array, values: Array, tiles: Any, outputs: Any
) -> tuple[Any, dict[str, Any]]:
    heads, width = query.shape[1], tiles.table.shape[1]

    def of_tile(x: Any) -> Any:
        return pl.BlockSpec((None, *x.shape[1:]), lambda tile, *_: (tile, 0, 0, 0))

    def block(tile: Any, step: Any, table: Any, firsts: Any, counts: Any) -> Any:
        low, high = paged.span(firsts[tile], counts[tile])
        number = lax.max(lax.min(low + step, high - 1), 0)  # A skipped step fetches nothing new.
        return paged.place(table, width, tile, number), 0, 0

    def kernel(_: Any, firsts: Any, counts: Any, rows: Any, k: Any, v: Any, *carried: Any) -> None:
        tile, step = pl.program_id(0), pl.program_id(1)
        first, count = firsts[tile], counts[tile]
        low, high = paged.span(first, count)

        @pl.when(step == 0)
        def start() -> None:
            for ref, value in zip(carried, paged.start(rows, carried[0].shape[-1])):
                ref[...] = value

        @pl.when(low + step < high)
        def take() -> None:
            for head in range(heads):
                pair = (x[:, pl.ds(head * (size := x.shape[1] // heads), size)] for x in (k, v))
                before = [ref[head] for ref in carried]
                after = paged.step(first, count, low + step, before, rows[head], *pair)
                for ref, value in zip(carried, after):
                    ref[head] = value

    low, high = paged.span(tiles.first, tiles.count)
    blocks = [pl.BlockSpec((None, *x.shape[1:]), block) for x in (keys, values)]
    grid = len(query), jnp.maximum((high - low).max(), 1)
    specs = [of_tile(query), *blocks], list(map(of_tile, outputs))
    return kernel, {
        "grid_spec": tpu.PrefetchScalarGridSpec(3, grid, *specs),
        "compiler_params": tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    }


def _for_triton(
    paged: Any, query: Array, keys: Array, values: Array, tiles: Any, outputs: Any
) -> tuple[Any, dict[str, Any]]:
    from jax.experimental.pallas import triton  # Not every JAX has it.

    heads, width = query.shape[1], tiles.table.shape[1]
    height = min(query.shape[2], max(paged.height, 64))

    def of_tile(x: Any) -> Any:
        return pl.BlockSpec((None, None, height, x.shape[3]), lambda *at: (*at, 0))

    def of_head(x: Any) -> Any:
        return pl.BlockSpec((*x.shape[:2], x.shape[2] // heads), lambda _, head, __: (0, 0, head))

    def kernel(table: Any, firsts: Any, counts: Any, rows: Any, k: Any, v: Any, *out: Any) -> None:
        tile, own = pl.program_id(0), rows[...]
        first, count = firsts[tile], counts[tile]

        def step(number: Array, carried: Any) -> list[Array]:
            place = paged.place(table, width, tile, number)
            return paged.step(first, count, number, carried, own, k[place], v[place])

        start = paged.start(own, v.shape[2])
        low, high = paged.span(first, count)
        for ref, value in zip(out, lax.fori_loop(low, high, step, start)):
            ref[...] = value

    return kernel, {
        "grid": (len(query), heads, query.shape[2] // height),
        "in_specs": [*[pl.BlockSpec()] * 3, of_tile(query), of_head(keys), of_head(values)],
        "out_specs": list(map(of_tile, outputs)),
        "compiler_params": triton.CompilerParams(num_stages=2),
    }
