"""The attention kernels that come with JAX, for the calls that they compute as PyTorch does.

They take no general mask and no precision, and need whole tiles.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax import Array

from torch_bridge.kernels.attention import Attention

_TILE = 128
JAX_SHIPS_TRITON_ATTENTION = (
    Path(jax.__file__).with_name("experimental").joinpath("pallas/ops/gpu/attention.py").exists()
)


def shipped_attention(
    attention: Attention, query: Array, key: Array, value: Array, mask: Any
) -> Array | None:
    """The result of `attention` from one of JAX's kernels, or None if none fits."""
    if (
        attention.backend.form == "xla"
        or (attention.backend.form == "triton" and not JAX_SHIPS_TRITON_ATTENTION)
        or mask is not None
        or query.dtype != "bfloat16"
        or not query.shape == key.shape == value.shape
        or query.shape[2] % _TILE
        or query.shape[3] not in (64, 128)
    ):
        return None
    return _differentiable(attention, query, key, value)


def _kernel(attention: Attention, *arrays: Array) -> Array:
    if attention.backend.form == "mosaic":
        from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

        return flash_attention(*arrays, causal=attention.causal, sm_scale=attention.scale)
    from jax.experimental.pallas.ops.gpu.attention import mha

    query, key, value = (x.swapaxes(1, 2) for x in arrays)
    return mha(query, key, value, None, attention.scale, attention.causal).swapaxes(1, 2)


@contextlib.contextmanager
def _settings(attention: Attention) -> Iterator[None]:
    """What the kernels have to be traced under, in the backward pass too."""
    from jax.experimental.pallas.tpu import force_tpu_interpret_mode

    interpret: Any = attention.backend.interpreted or None
    with jax.enable_x64(False), force_tpu_interpret_mode(interpret):
        yield


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(attention: Attention, *arrays: Array) -> Array:
    with _settings(attention):
        return _kernel(attention, *arrays)


def _forward(attention: Attention, *arrays: Array) -> Any:
    with _settings(attention):
        return jax.vjp(functools.partial(_kernel, attention), *arrays)


def _backward(attention: Attention, pull_back: Any, cotangent: Array) -> Any:
    with _settings(attention):
        return pull_back(cotangent)


_differentiable.defvjp(_forward, _backward)
