"""Pads what goes into a program that has room to spare, and trims what comes out."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def padded(value: Any, shape: Sequence[int]) -> Any:
    """A tensor or an array in a shape that is no smaller. The rest is zeros."""
    if value.shape == shape:
        return value
    if isinstance(value, torch.Tensor):
        room = torch.zeros(shape, dtype=value.dtype, device=value.device)
        room[tuple(map(slice, value.shape))] = value.detach()
        return room
    margins = [(0, room - size) for size, room in zip(value.shape, shape)]
    return (jnp if isinstance(value, jax.Array) else np).pad(value, margins)


def trimmed(value: Any, shape: Sequence[int] | None) -> Any:
    """A tensor or an array of JAX without its padding, which is not kept alive either."""
    if shape is None or value.shape == tuple(shape):
        return value
    if isinstance(value, torch.Tensor):
        return value[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
    return jax.lax.slice(value, [0] * len(shape), shape)
