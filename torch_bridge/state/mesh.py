"""Where a module's arrays live on a mesh of devices. XLA partitions the programs to match."""

import difflib
import fnmatch
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from torch_bridge.errors import BridgeError
from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.state.convert import as_tensor, host_copy, host_view
from torch_bridge.state.parts import axis_in_part
from torch_bridge.state.placement import Placement
from torch_bridge.targets import TPU

# Axes with these names split the batch even where a pattern splits weights over them too.
_BATCH_AXES = ("data", "batch", "fsdp")


class MeshPlacement(Placement):
    """State by `sharding`, which is "data", "fsdp" or patterns; arguments by their first axis.

    An `AbstractMesh` has no devices. It serves to lower programs for a TPU slice that is not there.
    """

    def __init__(self, mesh: Any, sharding: Any, model: torch.nn.Module) -> None:
        if not isinstance(mesh, (Mesh, AbstractMesh)) or mesh.empty:
            raise BridgeError(f"mesh= takes a mesh, as jax.make_mesh gives it, not {mesh!r}")
        # Explicit axes, the default of jax.make_mesh, would need each rule to state its layout.
        automatic = (AxisType.Auto,) * len(mesh.axis_names)
        if isinstance(mesh, Mesh):
            if not mesh.local_devices:
                raise BridgeError("the mesh has none of this process's devices")
            super().__init__(mesh.local_devices[0])
            self.mesh = Mesh(mesh.devices, mesh.axis_names, automatic)
            self.devices = mesh.local_devices
        else:
            self.target, self.is_absent = TPU, True
            self.mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, automatic)
        self.shares_memory = False
        self._specs: dict[str, PartitionSpec] = {}
        self._splits_all = isinstance(sharding, str) and sharding == "fsdp"
        self.batch_axes = tuple(mesh.axis_names)
        if isinstance(sharding, Mapping):
            self._match(sharding, model)
        elif sharding is not None and sharding not in ("data", "fsdp"):
            raise BridgeError(
                f"sharding={sharding!r} is not 'data', 'fsdp', 'auto', or a mapping from name "
                "patterns to PartitionSpecs"
            )

    @property
    def batch_shards(self) -> int:
        """The number of parts of a batch."""
        return self._size(self.batch_axes)

    def _size(self, axes: tuple[Any, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _match(self, patterns: Mapping[Any, Any], model: torch.nn.Module) -> None:
        """A tensor takes the first pattern that matches any of its names, or its whole's."""
        wholes: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        wholes |= dict(model.named_buffers(remove_duplicate=False))
        tensors = wholes | dict(taken_apart(wholes.items()))
        chosen: dict[int, PartitionSpec] = {}
        used: set[Any] = set()
        for pattern, spec in patterns.items():
            if not isinstance(spec, PartitionSpec):
                raise BridgeError(f"sharding[{pattern!r}] is {spec!r}, not a PartitionSpec")
            axes = [axis for entry in spec for axis in _axes(entry)]
            if len(set(axes)) < len(axes) or not set(axes) <= set(self.mesh.axis_names):
                raise BridgeError(
                    f"sharding[{pattern!r}] is {spec}, but it may use only the mesh's axes "
                    f"{self.mesh.axis_names}, each once"
                )
            used.update(axes)
            names = [name for name in tensors if _matches(pattern, name)]
            if not names:
                near = difflib.get_close_matches(str(pattern), tensors, cutoff=0)
                raise BridgeError(
                    f"the sharding pattern {pattern!r} matches no parameter or buffer. A pattern "
                    f"covers a whole name, with * for any part; the closest names are {near}"
                )
            for name in names:
                chosen.setdefault(id(whole := tensors[name]), spec)
                for _, part in taken_apart([(name, whole)]):
                    if id(part) not in chosen:
                        chosen[id(part)] = self._for_part(spec, whole.shape, part.shape)
        self._specs = {name: chosen[id(t)] for name, t in tensors.items() if id(t) in chosen}
        self.batch_axes = tuple(a for a in self.batch_axes if a in _BATCH_AXES or a not in used)
        for name in self._specs:
            self.state_sharding(name, tuple(tensors[name].shape))

    def _for_part(self, spec: PartitionSpec, whole: Any, part: Any) -> PartitionSpec:
        """An axis that does not divide stays whole, as that of one scale for each row does."""
        entries: list[Any] = [None] * len(part)
        for axis, entry in enumerate(spec[: len(whole)]):
            place = axis_in_part(axis, whole, part)
            if entry and place is not None and part[place] % self._size(_axes(entry)) == 0:
                entries[place] = entry
        return PartitionSpec(*entries)

    def state_sharding(self, name: str | None, shape: tuple[int, ...]) -> Sharding:
        """The layout of a parameter or a buffer, or of a tensor that has no such name."""
        if name is not None and self._splits_all:
            return NamedSharding(self.mesh, self._split_longest_axis(shape, self.mesh.axis_names))
        spec = self._specs.get(name or "", PartitionSpec())
        if len(spec) > len(shape):
            raise BridgeError(f"{name} has the shape {list(shape)}, with too few axes for {spec}")
        for size, entry in zip(shape, spec):
            if size % self._size(_axes(entry)):
                raise BridgeError(
                    f"{name} has the shape {list(shape)}, and {spec} does not divide its size "
                    f"{size} evenly among {self._size(_axes(entry))} devices. Split another axis, "
                    "or leave this tensor out of the pattern"
                )
        return NamedSharding(self.mesh, spec)

    def _split_longest_axis(self, shape: tuple[int, ...], over: tuple[Any, ...]) -> PartitionSpec:
        for first in range(len(over)):
            axes = over[first:]
            even = [size for size in shape if size and size % self._size(axes) == 0]
            if even:
                return PartitionSpec(*[None] * shape.index(max(even)), axes)
        return PartitionSpec()

    def argument_sharding(self, shape: tuple[int, ...]) -> Sharding:
        """Split by the first axis, or whole on each device if that does not divide."""
        splits = self.batch_axes and shape and shape[0] and shape[0] % self.batch_shards == 0
        return NamedSharding(self.mesh, PartitionSpec(*[self.batch_axes] if splits else []))

    def own(self, value: Any, sharding: Sharding) -> jax.Array:
        """A copy that is ours to donate. Each process takes only its devices' parts."""
        if isinstance(value, jax.Array):
            return self.copy(value, sharding)
        tensor = as_tensor(value).detach()
        return assemble(tuple(tensor.shape), sharding, lambda index: tensor[index])

    def copy(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        """`own` for an array of JAX's."""
        return jnp.copy(self.lend(array, sharding))

    def move(self, array: jax.Array, sharding: Sharding) -> jax.Array:
        """An array of this mesh in another layout. `device_put` would go through the host."""
        if array.is_deleted() or array.sharding == sharding:
            return array
        return jax.jit(jnp.copy, out_shardings=sharding)(array).block_until_ready()

    def lend(self, value: Any, sharding: Sharding) -> Any:
        """An argument in a form that a program takes. It is valid until the call returns."""
        _require_devices(sharding)
        if isinstance(value, jax.Array):
            if value.sharding == sharding:
                return value
            if sharding.is_fully_addressable or not value.is_fully_addressable:
                return jax.device_put(value, sharding)
        whole = host_view(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        whole = super().lend(whole, sharding)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def assemble(
    shape: tuple[int, ...], sharding: Sharding, part: Callable[[Any], torch.Tensor]
) -> jax.Array:
    """An array from `part(index)` for each of this process's devices, one part at a time."""
    _require_devices(sharding)
    # Each device gets memory of its own: on the CPU, replicas of one array would share theirs.
    shards = [
        jax.device_put(host_copy(part(index)), device).block_until_ready()
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _require_devices(sharding: Sharding) -> None:
    if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        raise BridgeError(
            "an AbstractMesh has no devices, so programs can be lowered for it but nothing "
            "can run. Pass a mesh from jax.make_mesh"
        )


def _axes(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _matches(pattern: Any, name: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.fullmatch(name) is not None
    if not isinstance(pattern, str):
        raise BridgeError(f"the sharding pattern {pattern!r} is neither a str nor a re.Pattern")
    return pattern == name or fnmatch.fnmatchcase(name, pattern)
