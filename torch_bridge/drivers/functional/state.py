"""Matches the arrays that a caller passes by name with the module's tensors."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import jax_dtype
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.subclasses import has_parts
from torch_bridge.signature.surroundings import storage_of
from torch_bridge.stages import Call, Core
from torch_bridge.stages.overlap import overlap
from torch_bridge.state.convert import host_copy
from torch_bridge.state.store import BUFFERS, PARAMS, Store
from torch_bridge.xla.mode import program_mode

_ARRAYS = (jax.Array, np.ndarray, np.generic, torch.Tensor)


def to_array(value: Any, name: str) -> jax.Array:
    """A tensor or an array as a JAX array of the ambient mode, in memory that is not a tensor's."""
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            raise BridgeError(f"{name} is on the meta device and has no values")
        value = host_copy(value)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("="))
    if dtype != value.dtype:
        wide = np.asarray(value)
        value = wide.astype(dtype)
        if dtype.kind in "iu" and not np.array_equal(wide, value):
            raise BridgeError(
                f"{name} holds integers that do not fit in 32 bits. Turn on JAX's 64-bit mode, "
                "with jax.config.update('jax_enable_x64', True)"
            )
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def current(store: Store, tensor: torch.Tensor) -> jax.Array:
    """The wrapper's value of a tensor, which must not become a tracer on its way into the slot."""
    slot = store.slot(tensor)
    with jax.core.eval_context(), program_mode():
        array = slot.owned()
    if array.dtype == jax_dtype(tensor.dtype):
        return array
    return to_array(array, slot.name or "one of the model's tensors")


def unregistered(core: Core) -> dict[str, torch.Tensor]:
    """The tensors that the model can reach and that are neither parameters nor buffers.

    One that is an attribute of a submodule is named as a buffer there would be.
    """
    store, scan = core.store, Call(core, "forward", Arguments((), {})).scan
    named = store.tensors(PARAMS) | store.tensors(BUFFERS)
    taken = {storage_of(tensor) for tensor in named.values()}
    attributes = {
        id(member): f"{path}.{name}" if path else name
        for path, module in store.model.named_modules()
        for name, member in vars(module).items()
    }
    found: dict[str, torch.Tensor] = {}
    for number, tensor in enumerate(scan.tensors):
        plain = tensor.layout is torch.strided and tensor.grad_fn is None and not has_parts(tensor)
        first = scan.surroundings.first_alias[number] == number
        if plain and first and storage_of(tensor) not in taken:
            found[attributes.get(id(tensor), f"<tensor {len(found)}>")] = tensor
    return found


def by_tensor(
    tensors: Mapping[str, torch.Tensor], arrays: Any, kind: str, complete: bool
) -> dict[str, Any]:
    """Checked entries of `params` or `buffers`, a tied tensor's under one of its names."""
    if not isinstance(arrays, Mapping):
        raise BridgeError(f"{kind} has to be a dict of arrays by name, not {type(arrays).__name__}")
    if unknown := [name for name in arrays if name not in tensors]:
        raise BridgeError(f"the module has no entry {unknown[0]!r} in its {kind}")
    found: dict[int, str] = {}
    for name, tensor in tensors.items():
        if name not in arrays:
            continue
        array = arrays[name]
        if not isinstance(array, _ARRAYS) or tuple(array.shape) != tensor.shape:
            given = f"one of {tuple(array.shape)}" if hasattr(array, "shape") else repr(array)
            raise BridgeError(
                f"{kind}[{name!r}] has to be an array of shape {tuple(tensor.shape)}, not {given}"
            )
        found.setdefault(id(tensor), name)
    if complete and (missing := [name for name, t in tensors.items() if id(t) not in found]):
        raise BridgeError(f"{kind} lacks {missing[0]!r}. Pass all the entries that to_jax gave")
    return {name: arrays[name] for name in found.values()}


def refuse_stale_views(call: Call, read: Collection[Any], replaced: Collection[int]) -> None:
    """Raise if a graph reads a stored view of a tensor whose value lives elsewhere now."""

    def storage(number: int) -> int:
        return storage_of(call.tensor(number))

    owners = {storage(number): call.tensor(number) for number in replaced}
    for number in read:
        if call.is_state(number) and number not in replaced:
            tensor, owner = call.tensor(number), owners.get(storage(number))
            if owner is not None and tensor.numel() and overlap(tensor, owner):
                raise BridgeError(
                    f"the model keeps a view of {call.core.store.slot(owner).name}, which would "
                    "not follow its values. Take the view in forward instead"
                )
