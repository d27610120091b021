"""Moves single tensors between PyTorch and JAX, without a copy where that is safe."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge.compat import jax_private, torch_private
from torch_bridge.ir.dtypes import exact_dtype, torch_dtype
from torch_bridge.targets import target_of

CPU = torch.device("cpu")
ALIGNMENT = (
    64  # XLA copies memory that is not aligned to this on the CPU, and may refuse it on a GPU.
)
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


def at_hand(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, with its values in torch's memory. A resident one fetches them."""
    if getattr(tensor, "is_resident", False):
        tensor.untyped_storage()
    return tensor


def host_view(tensor: torch.Tensor) -> np.ndarray:
    """A NumPy array of a tensor's values. It shares the memory of a plain CPU tensor."""
    if type(tensor) is not torch.Tensor:
        at_hand(tensor)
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
    """A tensor from an array that nobody else will use. On the CPU it has the same memory."""
    home = _home(array.sharding)
    if (home == "cpu" or home == device.type) and 0 not in array.shape:
        array.block_until_ready()
        tensor = torch_private.from_dlpack(jax_private.to_dlpack(array))
        if home == "cpu":
            return tensor if device == CPU else tensor.to(device)
        # JAX reuses memory as soon as it is released, whatever torch's streams have yet to read.
        copy = tensor.to(device, copy=True)
        torch.accelerator.current_stream(tensor.device).synchronize()
        return copy
    return copy_to_torch(array, device)


def copy_into(tensor: torch.Tensor, array: jax.Array) -> torch.Tensor:
    """Fill a tensor shard by shard, without the array's padding. NumPy would keep a whole copy."""
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            part = tensor[shard.index]
            part.copy_(to_torch(shard.data)[tuple(map(slice, part.shape))])
    return tensor


def device_view(tensor: torch.Tensor) -> jax.Array:
    """An array on a tensor's own card: in its memory, if that is laid out as XLA takes it to be.

    DLPack makes JAX's stream wait for torch's current one.
    """
    # DLPack drops the negative bit, and JAX reads a layout into the stride of an axis of length 1.
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    flat = flat.clone() if flat.data_ptr() % ALIGNMENT else flat
    with torch.accelerator.device_index(tensor.device.index):  # It exports from that card only.
        return jnp.from_dlpack(flat.view(tensor.shape))


@functools.lru_cache(maxsize=64)
def _home(sharding: Any) -> str | None:
    """The type of torch's device whose memory holds the whole of an array, if there is one."""
    first, *others = sharding.device_set
    return None if others else target_of(first).torch_device


def home_of(model: torch.nn.Module) -> torch.device:
    """The device of a module's first weight that has values."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), CPU)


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
