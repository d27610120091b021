"""Pairwise distances, and weight normalisation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.windows import pull_back


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(difference: Array, p: float) -> Array:
    """The p-norm along the last axis."""
    size = jnp.abs(difference)
    if p == 0:
        return jnp.minimum(jnp.ceil(size), 1).sum(-1)
    if p == np.inf:
        return size.max(-1, initial=0)
    return jnp.sqrt((size * size).sum(-1)) if p == 2 else (size**p).sum(-1) ** (1 / p)


@_length.defjvp
def _length_jvp(p: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Zero where two points coincide, and whole for each of several largest coordinates."""
    (difference,), (tangent,) = primals, tangents
    length, size = _length(difference, p), jnp.abs(difference)
    if p == 0:
        return length, jnp.zeros_like(length)
    share = size == length[..., None] if p == np.inf else (size / length[..., None]) ** (p - 1)
    return length, (jnp.where(size == 0, 0, jnp.sign(difference) * share) * tangent).sum(-1)


def _between(left: Array, right: Array, p: float) -> Array:
    return _length(widen(left)[..., :, None, :] - widen(right)[..., None, :, :], p)


def _within(x: Array, p: float) -> Array:
    return _between(x, x, p)[np.triu_indices(x.shape[0], 1)]


@rule("_cdist_forward")
def _cdist(ctx: Context, left: Array, right: Array, p: float, _mode: int | None) -> Array:
    return _between(left, right, p)


@rule("_cdist_backward")
def _cdist_backward(ctx: Context, grad: Array, left: Array, right: Array, p: float, _: Any) -> Any:
    if grad.size == 0:
        return jnp.zeros(ctx.shape, ctx.dtype)
    left = jnp.broadcast_to(left, (*grad.shape[:-2], *left.shape[-2:]))
    return pull_back(lambda left: _between(left, right, p), left, grad).reshape(ctx.shape)


@rule("_pdist_forward")
def _pdist(ctx: Context, x: Array, p: float) -> Array:
    return _within(x, p)


@rule("_pdist_backward")
def _pdist_backward(ctx: Context, grad: Array, x: Array, p: float, _distances: Array) -> Array:
    return pull_back(lambda x: _within(x, p), x, grad)


def _sum_but(x: Array, dim: int) -> Array:
    return x.sum([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdims=True)


@rule("_weight_norm_interface")
def _weight_norm(ctx: Context, direction: Array, gain: Array, dim: int) -> tuple[Array, Array]:
    direction = widen(direction)
    norm = jnp.sqrt(_sum_but(direction * direction, dim))
    return direction * (widen(gain).reshape(norm.shape) / norm), norm.reshape(ctx.out[1].shape)


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    ctx: Context, grad: Array, direction: Array, gain: Array, norm: Array, dim: int
) -> tuple[Array, Array]:
    overlap = _sum_but(widen(grad) * widen(direction), dim)
    norm, scale = widen(norm).reshape(overlap.shape), widen(gain).reshape(overlap.shape)
    across = widen(grad) - widen(direction) * (overlap / (norm * norm))
    return across * (scale / norm), (overlap / norm).reshape(gain.shape)
