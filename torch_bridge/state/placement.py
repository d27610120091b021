"""Where a module's arrays live."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, Sharding, make_single_device_sharding

from torch_bridge.state.convert import ALIGNMENT, device_view, host_copy, host_view
from torch_bridge.targets import target_of
from torch_bridge.xla.devices import first_process_value


def device_of(card: torch.device, like: Any) -> Any:
    """JAX's device for an accelerator of torch's, if the platform of `like` has it."""
    if card.type == "cpu" or card.type != target_of(like).torch_device:
        return None
    return next((d for d in like.client.local_devices() if d.local_hardware_id == card.index), None)


class Placement:
    """Everything on one device. Arrays are made with x64 on, which is the caller's to arrange."""

    mesh: Any = None
    batch_axes: tuple[Any, ...] = ()  # The axes of the mesh that split a batch.
    expert_axis: Any = None  # The one that splits stacks of experts.
    devices: Sequence[Any] = ()  # Those of this process.

    def __init__(self, device: Any) -> None:
        self.target, self.devices = target_of(device), [device]
        self.shares_memory = self.target.torch_device == "cpu"  # Programs read tensors in place.
        self.is_absent = device.client.runtime_type == "compile_only_runtime"
        self._sharding = make_single_device_sharding(device)

    @property
    def batch_shards(self) -> int:
        """The number of parts of a batch."""
        return 1

    @property
    def whole(self) -> Sharding:
        """The layout of a value that is not split."""
        return self.state_sharding(None, ())

    def state_sharding(self, name: str | None, shape: tuple[int, ...]) -> Sharding:
        """The layout of a parameter or a buffer, or of a tensor that has no such name."""
        return self._sharding

    def argument_sharding(self, shape: tuple[int, ...]) -> Sharding:
        """The layout of an argument, or of a result."""
        return self._sharding

    @property
    def spans_processes(self) -> bool:
        """Whether other processes run the same programs."""
        return isinstance(self.mesh, Mesh) and self.mesh.is_multi_process

    def agreed(self, seed: np.ndarray) -> np.ndarray:
        """The seed of the first process, since each has a generator of its own."""
        return first_process_value(seed) if self.spans_processes else seed

    def constrain(self, traced: Any, sharding: Sharding) -> Any:
        """A value inside a program, held to a layout."""
        return traced if self.mesh is None else jax.lax.with_sharding_constraint(traced, sharding)

    def _reaches(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is on a card that JAX has too. Any other crosses through the host."""
        return bool(tensor.numel()) and device_of(tensor.device, self.devices[0]) is not None

    def own(self, value: Any, sharding: Sharding) -> jax.Array:
        """A copy of a tensor or an array that is ours to donate."""
        if not isinstance(value, torch.Tensor):
            array = jax.device_put(value, sharding)
        elif self._reaches(value):
            array = device_view(value)
        elif self.shares_memory:
            array = jax.device_put(host_view(value.detach()), sharding)
        else:  # JAX lets go of what it has sent only later, and would count as a view till then.
            return jax.device_put(host_copy(value), sharding).block_until_ready()
        # Only a copy between two of JAX's arrays is sure to be one, and to be reused if donated.
        return jax.device_put(array, sharding, may_alias=False).block_until_ready()

    def copy(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        """`own` without waiting, for an array that stays as it is until a program has run."""
        return jax.device_put(self.lend(array, sharding), sharding, may_alias=False)

    def move(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        """An array of ours in another layout, of which one device has only one."""
        return array

    def argument(self, value: Any) -> jax.Array:
        """`own`, in the layout of an argument."""
        return self.own(value, self.argument_sharding(value.shape))

    def can_share(self, tensor: torch.Tensor) -> bool:
        """Whether `share` gives an array in the tensor's own memory."""
        plain = (
            tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        )
        return self.shares_memory and plain and tensor.data_ptr() % ALIGNMENT == 0

    def share(self, tensor: torch.Tensor) -> jax.Array | None:
        """An array that shows every later write to the tensor, if JAX can make one."""
        if not self.can_share(tensor):
            return None
        array = jax.device_put(host_view(tensor.detach()), self._sharding, may_alias=True)
        return array if array.unsafe_buffer_pointer() == tensor.data_ptr() else None

    def lend(self, value: Any, sharding: Sharding) -> Any:
        """An argument in a form that a program takes. It is valid until the call returns."""
        if isinstance(value, torch.Tensor):
            reached = not value.is_cpu and self._reaches(value)
            return jax.device_put(device_view(value), sharding) if reached else host_view(value)
        if isinstance(value, jax.Array):
            return value if value.sharding == sharding else jax.device_put(value, sharding)
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
