"""Orthogonal and spectral factorisations, and the matrix functions built on them."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.ops import jacobi
from torch_bridge.ops.arrays import cast, widen
from torch_bridge.ops.linalg_solve import LinAlgError, adjoint, from_triangle
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Fault

# As in torch, the setting for matrix products does not reach into these.
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _results(ctx: Context, *parts: Array | None) -> tuple[Array, ...]:
    """The parts, with torch's empty placeholder for each that was not asked for."""
    return tuple(
        jnp.zeros(out.shape, out.dtype) if part is None or 0 in out.shape else part
        for part, out in zip(parts, ctx.out)
    )


def _identity(out: Any) -> Array | None:
    """The orthogonal factor of an empty matrix."""
    if len(out.shape) < 2:
        return None
    return jnp.broadcast_to(jnp.eye(out.shape[-2], out.shape[-1], dtype=out.dtype), out.shape)


def _check_finite(ctx: Context, a: Array, name: str) -> None:
    message = f"{name}: the input matrix contained non-finite values"
    ctx.check(jnp.isfinite(a), message, error=LinAlgError)


@rule("linalg_qr")
def _qr(ctx: Context, a: Array, mode: str) -> tuple[Array, ...]:
    if a.size == 0:
        return _results(ctx, _identity(ctx.out[0]), None)
    return _results(ctx, *lax.linalg.qr(a, full_matrices=mode == "complete"))


@rule("geqrf")
def _geqrf(ctx: Context, a: Array) -> tuple[Array, ...]:
    if a.size == 0:
        return _results(ctx, None, None)
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


def _reflect(reflectors: Array, scales: Array, b: Array, inverse: bool) -> Array:
    """Q @ b, or Q's adjoint times b, without forming Q."""
    rows, count = reflectors.shape[-2], scales.shape[-1]
    vectors = jnp.tril(reflectors[..., :count], -1) + jnp.eye(rows, count, dtype=b.dtype)

    def apply(b: Array, reflector: tuple[Array, Array]) -> tuple[Array, None]:
        vector, scale = reflector[0][..., None], reflector[1][..., None, None]
        return b - scale * vector * _product(adjoint(vector), b), None

    steps = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales.conj() if inverse else scales, -1, 0)
    return lax.scan(apply, b, steps, reverse=not inverse)[0]


@rule("linalg_householder_product")
def _householder_product(ctx: Context, reflectors: Array, scales: Array) -> Array:
    # JAX's own primitive has no derivative, and orthogonal parametrisations are trained.
    identity: Any = _identity(ctx.out)
    return _reflect(reflectors, scales, identity, inverse=False)


@rule("ormqr")
def _ormqr(
    ctx: Context, reflectors: Array, scales: Array, b: Array, left: bool, transpose: bool
) -> Array:
    if left:
        return _reflect(reflectors, scales, b, transpose)
    return adjoint(_reflect(reflectors, scales, adjoint(b), not transpose))


def _singular(ctx: Context, a: Array, full: bool, vectors: bool = True) -> tuple[Any, ...]:
    _check_finite(ctx, a, "linalg.svd")
    if Fault.SVD_ABORTS in ctx.target.faults:
        return jacobi.svd(ctx, a, full)
    if not vectors:
        return None, jnp.linalg.svd(a, compute_uv=False), None
    return tuple(jnp.linalg.svd(a, full_matrices=full))


@rule("_linalg_svd")
def _svd(ctx: Context, a: Array, full: bool, vectors: bool, *, driver: Any) -> tuple[Array, ...]:
    if a.size == 0:
        return _results(ctx, _identity(ctx.out[0]), None, _identity(ctx.out[2]))
    return _results(ctx, *_singular(ctx, a, full and vectors, vectors))


@rule("_linalg_eigh")
def _eigh(ctx: Context, a: Array, triangle: str, _vectors: bool) -> tuple[Array, ...]:
    if a.size == 0:
        return _results(ctx, None, None)
    a = from_triangle(a, triangle.upper() == "U")
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return _results(ctx, values, vectors)


@rule("linalg_eig")
def _eig(ctx: Context, a: Array) -> tuple[Array, ...]:
    _check_finite(ctx, a, "linalg.eig")
    return tuple(jnp.linalg.eig(a)) if a.size else _results(ctx, None, None)


@rule("_linalg_eigvals")
def _eigenvalues(ctx: Context, a: Array) -> Array:
    _check_finite(ctx, a, "linalg.eigvals")
    return jnp.linalg.eigvals(a) if a.size else jnp.zeros(ctx.shape, ctx.dtype)


def _pseudo_inverse(ctx: Context, a: Array, atol: Any, rtol: Any, hermitian: bool) -> Any:
    """The pseudo-inverse, the rank and the singular values."""
    plain = lax.stop_gradient(a)
    if hermitian:
        u, values = lax.linalg.eigh(from_triangle(plain, upper=False), symmetrize_input=False)
        vh = adjoint(u)
    else:
        u, values, vh = _singular(ctx, plain, full=False)
    if ctx.target.float_bits == 32:  # torch passes tolerances in float64.
        atol, rtol = cast(atol, values.dtype), cast(rtol, values.dtype)
    floor = jnp.maximum(atol, rtol * jnp.abs(values).max(-1))
    kept = jnp.abs(values) > floor[..., None]
    inverse = _product(adjoint(vh) * jnp.where(kept, 1 / values, 0)[..., None, :], adjoint(u))

    # The derivative of the singular vectors is infinite where values repeat; this one is not.
    @jax.custom_jvp
    def attach(a: Array, inverse: Array) -> Array:
        return inverse

    def derivative(tangent: Array, _: Array, a: Array, inverse: Array) -> Array:
        left = _product(_product(inverse, adjoint(inverse)), adjoint(tangent))
        right = _product(adjoint(tangent), _product(adjoint(inverse), inverse))
        total = left - _product(_product(left, a), inverse) + right
        return total - _product(inverse, _product(a, right) + _product(tangent, inverse))

    attach.defjvps(derivative, None)
    return attach(a, inverse), kept.sum(-1), values


@rule("linalg_pinv.atol_rtol_tensor")
def _pinv(ctx: Context, a: Array, *, atol: Any, rtol: Any, hermitian: bool) -> Array:
    if a.size == 0:
        return jnp.zeros(ctx.shape, ctx.dtype)
    atol = 0 if atol is None else atol
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))
    return _pseudo_inverse(ctx, a, atol, rtol, hermitian)[0]


@rule("linalg_lstsq")
def _least_squares(ctx: Context, a: Array, b: Array, rcond: Any, *, driver: Any) -> Any:
    if a.size == 0:
        return _results(ctx, None, None, None, None)
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    a = jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:])
    rows, columns = a.shape[-2:]
    if driver == "gels":  # It assumes full rank.
        rcond = 0
    elif rcond is None or rcond < 0:
        rcond = jnp.finfo(a.dtype).eps * (max(rows, columns) if rcond is None else 0.5)
    inverse, rank, values = _pseudo_inverse(ctx, a, 0, rcond, hermitian=False)
    x = _product(inverse, b)
    residuals = (jnp.abs(_product(a, x) - b) ** 2).sum(-2)
    if driver in ("gelsd", "gelss") and rows > columns and b.size:
        ctx.guard((rank == columns).all(), 0 not in ctx.out[1].shape)
    parts = zip((x, residuals, rank, values), ctx.out)
    return _results(ctx, *(None if 0 in out.shape else p.reshape(out.shape) for p, out in parts))


@rule("linalg_matrix_exp")
def _matrix_exp(ctx: Context, a: Array) -> Array:
    """Scaling and squaring around a Taylor polynomial, which needs products only."""
    a = widen(a)
    if a.shape[-1] <= 1:
        return jnp.exp(a)
    norm = jnp.abs(lax.stop_gradient(a)).sum(-2, keepdims=True).max(-1, keepdims=True)
    squarings = jnp.maximum(jnp.ceil(jnp.log2(norm / 2)), 0)
    a, identity = a / jnp.exp2(squarings), jnp.eye(a.shape[-1], dtype=a.dtype)
    terms = 24 if jnp.finfo(a.dtype).bits == 64 else 15  # Enough for a norm of two.

    def horner(total: Array, k: Array) -> tuple[Array, None]:
        return identity + _product(a, total) / k, None

    def square(step: Array, x: Array) -> Array:
        def some(x: Array) -> Array:
            return jnp.where(step < squarings, _product(x, x), x)

        return lax.cond((step < squarings).any(), some, lambda x: x, x)

    orders = jnp.arange(terms - 1, 0, -1).astype(a.dtype)
    series, _ = lax.scan(horner, identity + a / terms, orders)
    most = 64  # A fixed count keeps the loop differentiable.
    ctx.check(~(squarings > most) | jnp.isinf(norm), "matrix_exp: the norm is above 2**65")
    return lax.fori_loop(0, most, square, series)


@rule("linalg__powsum")
def _power_sum(ctx: Context, x: Array, p: float, dims: Any, keepdim: bool, *, dtype: Any) -> Array:
    size = jnp.abs(x).astype(accumulator(ctx.dtype))
    return (size**p).sum(dims if dims and x.ndim else None, keepdims=keepdim)


@rule("_trilinear")
def _trilinear(ctx: Context, a: Array, b: Array, c: Array, *axes: Sequence[int]) -> Array:
    letters = string.ascii_letters[: a.ndim + len(axes[0])]

    def without(dims: Sequence[int]) -> str:
        dropped = {letters[dim] for dim in dims}
        return "".join(letter for letter in letters if letter not in dropped)

    *inputs, output = map(without, axes[:4])
    output = "".join(letter for letter in output if letter in "".join(inputs))
    equation = f"{','.join(inputs)}->{output}"
    return jnp.einsum(equation, a, b, c, precision=ctx.precision_for(a.dtype)).reshape(ctx.shape)
