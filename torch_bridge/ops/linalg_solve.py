"""Linear systems: LU and Cholesky factors, solves, inverses and determinants."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.errors import BridgeError
from torch_bridge.ops.registry import Context, decomposition, rule


class LinAlgError(BridgeError, torch.linalg.LinAlgError):  # type: ignore[name-defined]
    """A factorisation failed. Code written for eager PyTorch catches it by torch's class."""


def adjoint(a: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return a.mT.conj()


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _first(bad: Array) -> Array:
    """LAPACK's status: the position, from one, of the first true value, or zero."""
    size = bad.shape[-1]
    return jnp.where(bad, jnp.arange(1, size + 1), size + 1).min(-1, initial=size + 1) % (size + 1)


def _over(batch: tuple[Any, ...], a: Array, rank: int = 2) -> Array:
    return jnp.broadcast_to(a, (*batch, *a.shape[a.ndim - rank :]))


def _substitute(a: Array, b: Array, left: bool = True, **options: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return lax.linalg.triangular_solve(_over(batch, a), _over(batch, b), left_side=left, **options)


@rule("_linalg_check_errors")
def _check_errors(ctx: Context, info: Array, name: str, *, is_matrix: bool = True) -> None:
    if "cholesky" in name:
        why = "the input is not positive-definite (the leading minor of order {} is not)"
    elif any(word in name for word in ("inv", "solve", "factor")):
        why = "the input matrix is singular (the diagonal element {} is zero)"
    else:
        why = "the algorithm failed with status {}"
    ctx.check(info == 0, f"{name}: {why}", info.max(initial=0), LinAlgError)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """The packed factors, the row swaps counted from one, and the status."""
    if a.size == 0:
        factors, swaps = a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), np.int32)
    else:
        factors, swaps, _ = lax.linalg.lu(a)
    return factors, swaps + 1, _first(_diagonal(factors) == 0)


def _permutation(swaps: Array, size: int) -> Array:
    if swaps.size == 0:
        return _over(swaps.shape[:-1], jnp.arange(size), 1)
    return lax.linalg.lu_pivots_to_permutation(swaps - 1, size)


def _unpack(factors: Array, swaps: Array) -> tuple[Array, Array, Array]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    permutation = _permutation(swaps, rows)[..., None, :] == jnp.arange(rows)[:, None]
    return permutation, lower, jnp.triu(factors[..., :rank, :])


def _lu_solve(factors: Array, swaps: Array, b: Array, left: bool, conjugate: bool) -> Array:
    if not left:
        return adjoint(_lu_solve(factors, swaps, adjoint(b), True, not conjugate))
    batch = jnp.broadcast_shapes(factors.shape[:-2], b.shape[:-2])
    order = _over(batch, _permutation(swaps, factors.shape[-1])[..., None])
    if conjugate:
        b = _substitute(adjoint(factors), b, lower=True)
        b = _substitute(adjoint(factors), b, unit_diagonal=True)
        return jnp.take_along_axis(b, jnp.argsort(order, -2), -2)
    b = jnp.take_along_axis(_over(batch, b), order, -2)
    return _substitute(factors, _substitute(factors, b, lower=True, unit_diagonal=True))


def _pivots(*_: Any, pivot: bool, **__: Any) -> bool:
    return pivot


@rule("linalg_lu_factor_ex", supports=_pivots)
def _lu_factor(ctx: Context, a: Array, *, pivot: bool, check_errors: bool) -> tuple[Array, ...]:
    factors, swaps, info = _lu(a)
    if check_errors:
        _check_errors(ctx, info, "linalg.lu_factor_ex")
    return factors, swaps, info


@rule("linalg_lu", supports=_pivots)
def _lu_unpacked(ctx: Context, a: Array, *, pivot: bool) -> tuple[Array, ...]:
    return _unpack(*_lu(a)[:2])


def _check_swaps(ctx: Context, swaps: Array, rows: int) -> None:
    ctx.check((swaps >= 1) & (swaps <= rows), "LU pivots must lie between 1 and the number of rows")


@rule("lu_unpack")
def _lu_unpack(ctx: Context, factors: Array, swaps: Array, data: bool, pivots: bool) -> Any:
    if pivots:
        _check_swaps(ctx, swaps, factors.shape[-2])
    parts = zip(_unpack(factors, swaps), (pivots, data, data), ctx.out)
    return tuple(part if wanted else jnp.zeros(out.shape) for part, wanted, out in parts)


@rule("linalg_lu_solve")
def _lu_solve_rule(
    ctx: Context, factors: Array, swaps: Array, b: Array, *, left: bool, adjoint: bool
) -> Array:
    _check_swaps(ctx, swaps, factors.shape[-2])
    return _lu_solve(factors, swaps, b, left, adjoint)


@rule("_linalg_solve_ex")
def _solve(ctx: Context, a: Array, b: Array, *, left: bool, check_errors: bool) -> Any:
    factors, swaps, info = _lu_factor(ctx, a, pivot=True, check_errors=check_errors)
    vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(factors, swaps, b[..., None] if vector else b, left, False)
    return x.reshape(ctx.shape), factors, swaps, info


@rule("linalg_inv_ex")
def _inverse(ctx: Context, a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    identity = _over(a.shape[:-2], jnp.eye(a.shape[-1], dtype=a.dtype))
    inverse, _, _, info = _solve(ctx, a, identity, left=True, check_errors=check_errors)
    return inverse, info


def _signed_pivots(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # Torch factors the transpose when that saves a copy, and its gradient makes the same test.
    transposed = a.is_contiguous() and not a.is_complex()
    factors, swaps, _ = torch.linalg.lu_factor_ex(a.mT if transposed else a)
    odd = (swaps != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1) % 2
    return 1 - 2 * odd, factors.diagonal(0, -2, -1), factors, swaps


@decomposition("_linalg_det")
def _det(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    sign, diagonal, factors, swaps = _signed_pivots(a)
    return sign * diagonal.prod(-1), factors, swaps


@decomposition("_linalg_slogdet")
def _slogdet(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    sign, diagonal, factors, swaps = _signed_pivots(a)
    return sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), factors, swaps


def _cholesky_until_failure(a: Array) -> tuple[Array, Array]:
    """The columns that can be factored, and the order of the first minor that cannot."""
    at = jnp.arange(a.shape[-1])

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, info = state
        pivot = a[..., j, j].real
        info = jnp.where((info == 0) & ~(pivot > 0), j + 1, info).astype(np.int32)
        column = jnp.where(at >= j, a[..., :, j], 0) / jnp.sqrt(pivot)[..., None]
        rest = a - column[..., :, None] * column[..., None, :].conj()
        rest = jnp.where(at == j, column[..., None], jnp.where(at > j, rest, a))
        return jnp.where((info == 0)[..., None, None], rest, a), info

    a, info = lax.fori_loop(0, len(at), eliminate, (a, jnp.zeros(a.shape[:-2], np.int32)))
    return jnp.tril(a), info


@rule("linalg_cholesky_ex")
def _cholesky_ex(ctx: Context, a: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    a = from_triangle(a, upper)
    factor, info = a, jnp.zeros(a.shape[:-2], np.int32)
    if a.size:
        factor = lax.linalg.cholesky(a, symmetrize_input=False)
        # JAX marks a failure with NaNs and does not tell where it happened.
        failed = jnp.isnan(_diagonal(factor)).any(-1)
        partial, info = lax.cond(
            failed.any(), _cholesky_until_failure, lambda a: (a, info), lax.stop_gradient(a)
        )
        factor = jnp.where(failed[..., None, None], partial, factor)
    if check_errors:
        _check_errors(ctx, info, "linalg.cholesky")
    return adjoint(factor) if upper else factor, info


@jax.custom_jvp
def _hermitian(a: Array) -> Array:
    return jnp.tril(a) + adjoint(jnp.tril(a, -1))


# The value reads one triangle and yet the gradient is symmetric, as in torch.
_hermitian.defjvps(lambda tangent, *_: (tangent + adjoint(tangent)) / 2)


def from_triangle(a: Array, upper: bool) -> Array:
    """The Hermitian matrix of which `a` holds one triangle."""
    return _hermitian(adjoint(a) if upper else a)


@rule("cholesky")
def _cholesky(ctx: Context, a: Array, upper: bool) -> Array:
    return _cholesky_ex(ctx, a, upper=upper, check_errors=True)[0]


@rule("cholesky_solve", "_cholesky_solve_helper")
def _cholesky_solve(ctx: Context, b: Array, factor: Array, upper: bool) -> Array:
    factor = adjoint(factor) if upper else factor
    return _substitute(adjoint(factor), _substitute(factor, b, lower=True))


@rule("cholesky_inverse")
def _cholesky_inverse(ctx: Context, factor: Array, upper: bool) -> Array:
    _check_errors(ctx, _first(_diagonal(factor) == 0), "linalg.inv")
    return _cholesky_solve(ctx, jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@rule("linalg_solve_triangular")
def _solve_triangular(
    ctx: Context, a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool
) -> Array:
    return _substitute(a, b, left, lower=not upper, unit_diagonal=unitriangular)


@rule("triangular_solve")
def _triangular_solve(
    ctx: Context, b: Array, a: Array, upper: bool, transpose: bool, unit: bool
) -> tuple[Array, Array]:
    x = _substitute(a, b, lower=not upper, transpose_a=transpose, unit_diagonal=unit)
    return x, _over(x.shape[:-2], a)
