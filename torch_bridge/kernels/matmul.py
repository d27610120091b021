"""A tiled matrix product that hands each finished tile to an epilogue."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from torch_bridge.kernels.portable import evaluate, fits_in_kernel
from torch_bridge.kernels.runners import run
from torch_bridge.kernels.sweep import Backend, Sweep

# (float32 accumulator, *operands) -> results. It is elementwise, so it takes tiles of any size.
Epilogue = Callable[..., Sequence[Array]]

BLOCKS = {"mosaic": {"m": 256, "n": 256, "k": 512}, "triton": {"m": 64, "n": 64, "k": 32}}


def _as_it_is(accumulated: Array) -> list[Array]:
    return [accumulated]


@dataclasses.dataclass(frozen=True)
class Product:
    """`epilogue(left @ right, *operands)`, where operands are [rows or 1, columns or 1].

    `contracted` names the axis of each factor that is summed over, so that neither has to be
    transposed in memory.
    """

    backend: Backend
    contracted: tuple[int, int] = (1, 0)
    epilogue: Epilogue = _as_it_is

    def __call__(self, left: Array, right: Array, *operands: Array) -> Sequence[Array]:
        """The epilogue's results. They are differentiable in reverse mode."""
        return _jitted(self, left, right, *operands)

    def bare(self, left: Array, right: Array) -> Array:
        """The product without the epilogue."""
        return Product(self.backend, self.contracted)(left, right)[0]


def _forward(product: Product, left: Array, right: Array, *operands: Array) -> list[Array]:
    backend, (first, second) = product.backend, product.contracted
    sizes = {"m": left.shape[1 - first], "n": right.shape[1 - second], "k": left.shape[first]}
    whole = jax.ShapeDtypeStruct((sizes["m"], sizes["n"]), np.float32)
    with jax.enable_x64(False):
        jaxpr = jax.make_jaxpr(product.epilogue)(whole, *operands)
    if not fits_in_kernel(jaxpr, backend.form):
        return list(product.epilogue(product.bare(left, right), *operands))

    def step(_: Any, carried: Sequence[Array], *tiles: Array) -> list[Array]:
        return [carried[0] + backend.dot(tiles[0], tiles[1], product.contracted)]

    def finish(carried: Sequence[Array], *tiles: Array) -> list[Array]:
        given = [*carried, *tiles]
        return evaluate(jax.make_jaxpr(product.epilogue)(*given), backend.form, given)

    sweep = Sweep(
        name="matmul",
        sizes=sizes,
        blocks={a: backend.block(sizes[a], most) for a, most in BLOCKS[backend.form].items()},
        across="mn",
        along="k",
        inputs=[(left, "mk" if first else "km"), (right, "nk" if second else "kn")],
        start=[("mn", np.float32(0))],
        step=step,
        finish=finish,
        outputs=[(result.dtype, "mn") for result in jaxpr.out_avals],
        extras=[(operand, "mn") for operand in operands],
    )
    return run(sweep, backend)


def _backward(product: Product, inputs: Any, cotangents: Any) -> tuple[Any, ...]:
    """The accumulator is computed again, rather than written out on every forward pass."""
    left, right, *operands = inputs
    backend, (first, second) = product.backend, product.contracted
    _, pull_back = jax.vjp(
        lambda *given: list(product.epilogue(*given)), product.bare(left, right), *operands
    )
    middle, *others = pull_back(cotangents)
    middle = middle.astype(left.dtype)
    of_left = Product(backend, (1, 1 - second)).bare(middle, right).astype(left.dtype)
    of_right = Product(backend, (1 - first, 0)).bare(left, middle).astype(right.dtype)
    return of_left if first else of_left.T, of_right.T if second else of_right, *others


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: Product, *arrays: Array) -> list[Array]:
    return _forward(product, *arrays)


_differentiable.defvjp(lambda product, *arrays: (_forward(product, *arrays), arrays), _backward)
_jitted = jax.jit(_differentiable, static_argnums=0)
