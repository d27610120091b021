"""The singular value decomposition by one-sided Jacobi rotations, for targets without their own."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.linalg_solve import LinAlgError, adjoint
from torch_bridge.ops.registry import Context

_MOST_SWEEPS = 60  # Ten are usual.


def _inner(x: Array, y: Array) -> Array:
    return (x.conj() * y).sum(-1, keepdims=True)


def _peak(x: Array, axes: tuple[int, ...]) -> Array:
    """A divisor that keeps squares from overflowing or vanishing."""
    tiny = float(jnp.finfo(x.dtype).tiny)  # XLA may multiply by the reciprocal.
    return jnp.clip(jnp.abs(x).max(axes, keepdims=True), tiny, 1 / tiny)


def _orthogonalize(rows: Array, width: int) -> tuple[Array, Array]:
    """Rotates an even number of rows until their first `width` columns are orthogonal."""
    count, limits = rows.shape[-2], jnp.finfo(rows.dtype)
    tolerance, least = 2 * float(limits.eps) * width**0.5, float(limits.tiny / limits.eps)

    def meet(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Each row of one half meets its partner in the other. Then all but the first move on."""
        x, y, busy = state
        left, right = x[..., :width], y[..., :width]
        xx, yy, xy = _inner(left, left).real, _inner(right, right).real, _inner(left, right)
        size = jnp.abs(xy)
        skew = (size > tolerance * jnp.sqrt(xx) * jnp.sqrt(yy)) & (jnp.minimum(xx, yy) > least)
        ratio = (yy - xx) / (2 * size)
        tangent = jnp.where(ratio < 0, -1, 1) / (jnp.abs(ratio) + jnp.hypot(1, ratio))
        cosine = jnp.where(skew, 1 / jnp.hypot(1, tangent), 1)
        sine = jnp.where(skew, cosine * tangent * (xy / size), 0)
        x, y = cosine * x - sine.conj() * y, sine * x + cosine * y
        if count > 2:
            ahead = jnp.concatenate([x[..., :1, :], y[..., :1, :], x[..., 1:-1, :]], -2)
            x, y = ahead, jnp.concatenate([y[..., 1:, :], x[..., -1:, :]], -2)
        return x, y, busy | skew.any()

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, y, _, sweeps = state
        return *lax.fori_loop(np.int32(1), np.int32(count), meet, (x, y, np.False_)), sweeps + 1

    start: Any = *jnp.split(rows, 2, -2), np.True_, np.int32(0)
    x, y, busy, _ = lax.while_loop(lambda s: s[2] & (s[3] < _MOST_SWEEPS), sweep, start)
    return jnp.concatenate([x, y], -2), ~busy  # A whole sweep leaves each row in its place.


def svd(ctx: Context, a: Array, full: bool) -> tuple[Array, Array, Array]:
    """What `jnp.linalg.svd(a, full)` gives, for finite matrices that are not empty."""
    if a.shape[-2] < a.shape[-1]:
        v, values, uh = svd(ctx, adjoint(a), full)
        return adjoint(uh), values, adjoint(v)
    size, scale = a.shape[-1], _peak(a, (-2, -1))
    q, r = lax.linalg.qr(a / scale, full_matrices=full)
    # The rotations that make the columns of r orthogonal make V of the identity.
    columns = r[..., :size, :].mT
    identity = jnp.broadcast_to(jnp.eye(size, dtype=a.dtype), columns.shape)
    rows = jnp.concatenate([columns, identity], -1)
    rows = jnp.pad(rows, [(0, 0)] * (a.ndim - 2) + [(0, size % 2), (0, 0)])
    rows, converged = _orthogonalize(rows, size)
    ctx.check(converged, "linalg.svd: the algorithm failed to converge", error=LinAlgError)
    rows = rows[..., :size, :]
    rows /= jnp.sqrt(_inner(rows[..., size:], rows[..., size:]))  # Rounding has stretched them.
    peaks = _peak(rows[..., :size], (-1,))
    values = peaks * jnp.linalg.norm(rows[..., :size] / peaks, axis=-1, keepdims=True)
    order = jnp.argsort(-values, -2)
    rows, values, peaks = (jnp.take_along_axis(x, order, -2) for x in (rows, values, peaks))
    # This gives each column the length one, and finds columns for the values that are zero.
    u, r = lax.linalg.qr((rows[..., :size] / peaks).mT)
    diagonal = jnp.diagonal(r, axis1=-2, axis2=-1)
    u *= jnp.where(diagonal == 0, 1, jnp.sign(diagonal))[..., None, :]
    u = jnp.matmul(q[..., :size], u, precision=lax.Precision.HIGHEST)
    u = jnp.concatenate([u, q[..., size:]], -1)
    return u, (values * scale)[..., 0], rows[..., size:].conj()
