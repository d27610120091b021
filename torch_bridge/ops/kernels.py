"""Where the tiled product takes the place of the generic rules."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from torch_bridge.ir.dtypes import is_float
from torch_bridge.kernels.matmul import Product
from torch_bridge.kernels.sweep import Backend
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel


def _have_tiles(*arrays: Array) -> bool:
    return all(isinstance(size, int) and size > 0 for x in arrays for size in x.shape)


def fit_pallas(ctx: Context, *arrays: Array) -> bool:
    """Whether the Pallas kernels take these operands and the node's results."""
    dtypes = {x.dtype.name for x in (*arrays, *jax.tree.leaves(ctx.out))}
    fit = _have_tiles(*arrays) and is_float(arrays[0].dtype)
    return fit and dtypes.issubset(ctx.target.pallas_dtypes)


def backend_of(ctx: Context) -> Backend:
    """How a Pallas kernel runs on the target."""
    return Backend(ctx.target.pallas, ctx.target.interprets_pallas, ctx.precision)


@rule("mm.default", supports=fit_pallas, kernel=Kernel.PALLAS)
def _mm(ctx: Context, left: Array, right: Array) -> Array:
    return Product(backend_of(ctx)).bare(left, right)


@rule("bmm.default", supports=fit_pallas, kernel=Kernel.PALLAS)
def _bmm(ctx: Context, left: Array, right: Array) -> Array:
    return jax.vmap(Product(backend_of(ctx)).bare)(left, right)


def _plain_addmm(ctx: Context, *arrays: Array, beta: Any, alpha: Any) -> bool:
    return beta == 1 and alpha == 1 and fit_pallas(ctx, *arrays)


def _add_bias(accumulated: Array, bias: Array) -> list[Array]:
    return [(accumulated + bias.astype(np.float32)).astype(bias.dtype)]


@rule("addmm.default", supports=_plain_addmm, kernel=Kernel.PALLAS)
def _addmm(ctx: Context, bias: Array, left: Array, right: Array, **_: Any) -> Array:
    return Product(backend_of(ctx), epilogue=_add_bias)(left, right, with_rank(bias, 2))[0]


def with_rank(x: Array, rank: int) -> Array:
    """The array with leading axes of length 1."""
    return lax.reshape(x, (1,) * (rank - x.ndim) + x.shape)
