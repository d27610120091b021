"""Takes deferred tensors to their devices."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import torch
from torch import nn
from tqdm.auto import tqdm

from torch_bridge.pretrained.deferred import Deferred, Memory
from torch_bridge.state.mesh import assemble
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import PARAMS, Store
from torch_bridge.xla import heap, signals

Key = TypeVar("Key")
_LARGE = 2**23  # Bytes, after which the heap is trimmed.


def in_turn(tensors: Mapping[Key, Deferred], doing: str) -> Iterator[tuple[Key, list[Any]]]:
    """Each key with its values, under a progress bar. Views of one memory are fetched together.

    The values come in a list, for the caller to pop, so that no variable keeps them alive.
    """
    groups: dict[Memory, list[Key]] = {}
    for key, tensor in tensors.items():
        groups.setdefault(tensor.memory, []).append(key)
    total, freed = sum(tensor.nbytes for tensor in tensors.values()), 0
    quiet = jax.process_index() > 0 or _bars_are_off()
    with tqdm(desc=doing, total=total, unit="B", unit_scale=True, delay=1, disable=quiet) as bar:
        for memory, keys in groups.items():
            whole = memory.values()
            for key in keys:
                yield key, [tensors[key].view_of(whole)]
                bar.update(tensors[key].nbytes)
            freed += whole.nbytes
            del whole
            if freed > _LARGE:
                heap.trim()
                freed = 0


def _bars_are_off() -> bool:
    logging = sys.modules.get("transformers.utils.logging")
    return logging is not None and not logging.is_progress_bar_enabled()


def arrays_for(values: Mapping[Slot, Deferred]) -> dict[Slot, jax.Array]:
    """Each slot's values in its layout. No slot changes."""
    arrays = {}
    for slot, fetched in in_turn(values, "Placing weights"):
        arrays[slot] = _array(slot, fetched.pop())
        signals.give_way()
    return arrays


def _array(slot: Slot, value: torch.Tensor) -> jax.Array:
    dtype = slot.tensor.dtype
    return assemble(tuple(value.shape), slot.sharding, lambda index: value[index].to(dtype))


def hollow(model: nn.Module) -> dict[torch.Tensor, Deferred]:
    """Put meta tensors in the places of a model's deferred ones, and say what each stands for."""
    made: dict[Any, torch.Tensor] = {}
    values: dict[torch.Tensor, Deferred] = {}
    for module, name, old in _places(model):
        if isinstance(old, Deferred):
            key = old.memory, old.shape, old.stride(), old.storage_offset(), old.dtype
            if key not in made:
                made[key] = in_place_of(old, torch.empty(old.shape, dtype=old.dtype, device="meta"))
                values[made[key]] = old
            setattr(module, name, made[key])
    for module in model.modules():
        for name, old in vars(module).items():
            if isinstance(old, Deferred):
                vars(module)[name] = old.read()
    return values


def fill(store: Store, values: Mapping[torch.Tensor, Deferred]) -> None:
    """Give a hollow model its values: in torch if programs read them there, else on the devices."""
    if store.placement.shares_memory:
        real = {
            old: in_place_of(old, fetched.pop().clone(memory_format=torch.contiguous_format))
            for old, fetched in in_turn(values, "Placing weights")
        }
        for module, name, old in _places(store.model):
            if old in real:
                setattr(module, name, real[old])
        return
    store.tensors(PARAMS)  # It names the slots.
    for slot, array in arrays_for({store.slot(t): value for t, value in values.items()}).items():
        slot.advance(array)


def _places(model: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    return [
        (module, name, tensor)
        for module in model.modules()
        for listing in (module.named_parameters, module.named_buffers)
        for name, tensor in listing(recurse=False, remove_duplicate=False)
    ]


def in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`new`, as a parameter if `old` is one, and with the marks that libraries have left on it."""
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    own = Deferred.__annotations__ if isinstance(old, Deferred) else ()
    vars(new).update({name: mark for name, mark in vars(old).items() if name not in own})
    return new
