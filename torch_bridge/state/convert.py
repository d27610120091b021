"""Moves single tensors between PyTorch and JAX, without a copy where that is safe."""

import functools
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.compat import jax_private, torch_private
from torch_bridge.ir.dtypes import exact_dtype, torch_dtype
from torch_bridge.targets import target_of

CPU = torch.device("cpu")
# NumPy has no dtype of its own for the narrow floats, so they travel as integers.
_CARRIERS = {1: torch.uint8, 2: torch.int16}


class _Exporter:
    """DLPack without the checks of `Tensor.__dlpack__`, which cost more than a small model's call.

    `Tensor.numpy()` is as quick, but forbids resizing the tensor ever after.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch_private.to_dlpack(self.tensor)


def host_view(tensor: torch.Tensor) -> np.ndarray:
    """A NumPy array of a tensor's values. It shares the memory of a plain CPU tensor."""
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = exact_dtype(tensor.dtype)
    if dtype.isbuiltin == 1:
        return np.from_dlpack(_Exporter(tensor))  # type: ignore[arg-type]
    carrier = tensor.detach().view(_CARRIERS[dtype.itemsize])
    return np.from_dlpack(_Exporter(carrier)).view(dtype)  # type: ignore[arg-type]


def host_copy(tensor: torch.Tensor) -> np.ndarray:
    """A NumPy array that nothing else refers to, aligned so that JAX on the CPU can adopt it."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return host_view(copy.copy_(tensor.detach()))


def to_torch(array: Any, device: torch.device = CPU) -> torch.Tensor:
    """A tensor in the memory of an array that nobody else will use, where both share a device."""
    home = _home(array.sharding)
    if (home == "cpu" or home == device.type) and 0 not in array.shape:
        array.block_until_ready()
        tensor = torch_private.from_dlpack(jax_private.to_dlpack(array))
        return tensor if home == "cpu" and device == CPU else tensor.to(device)
    return copy_to_torch(array, device)


@functools.lru_cache(maxsize=64)
def _home(sharding: Any) -> str | None:
    """The type of torch's device whose memory holds the whole of an array, if there is one."""
    first, *others = sharding.device_set
    return None if others else target_of(first).torch_device


def as_tensor(value: Any, device: torch.device = CPU) -> torch.Tensor:
    """A tensor as it is, or a copy of an array."""
    return value if isinstance(value, torch.Tensor) else copy_to_torch(value, device)


def copy_to_torch(array: Any, device: torch.device = CPU) -> torch.Tensor:
    """A tensor with memory of its own, from a JAX or a NumPy array."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    if isinstance(array, jax.Array) and len(array.sharding.device_set) == 1:
        # NumPy's view of an array stays attached to it, and would stop its donation for good.
        with jax.enable_x64():
            array = jax.device_put(array, may_alias=False)
    values = np.asarray(array)
    values = np.array(values, values.dtype.newbyteorder("="), order="C")
    dtype = torch_dtype(values.dtype)
    if values.dtype.isbuiltin == 2:
        values = values.view(exact_dtype(_CARRIERS[values.itemsize]))
    return torch.from_numpy(values).view(dtype).to(device, copy=True)
