"""Fills the padding of inputs and gradients with what would do most harm, in every test."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.state.convert import host_view

_FLOATS = [torch.nan, torch.inf, -torch.inf, 3e38, torch.nan, 1.0, 0.0]
_INTEGERS = [2**31 - 1, -(2**31), 0, 1, -1, 101, 2]


def poisoned(value, shape):
    """In the place of `trimming.padded`."""
    if value.shape == shape:
        return value
    is_tensor = isinstance(value, torch.Tensor)
    dtype = value.dtype if is_tensor else torch_dtype(value.dtype)
    choices = torch.tensor(_FLOATS if dtype.is_floating_point or dtype.is_complex else _INTEGERS)
    generator = torch.Generator().manual_seed(sum(value.shape))
    room = choices[torch.randint(len(choices), shape, generator=generator)].to(dtype)
    inside = tuple(map(slice, value.shape))
    if is_tensor:
        room[inside] = value.detach()
        return room.to(value.device)
    if isinstance(value, jax.Array):
        return jnp.array(host_view(room)).at[inside].set(value)
    room = np.array(host_view(room))
    room[inside] = value
    return room
