"""Notices any write to a tensor, even one through `.data`, which bumps no version counter.

A storage is marked copy-on-write, with no second owner: PyTorch clears the mark on the first write,
and copies nothing. Memory that others can write to behind PyTorch's back is compared with a copy.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge.compat import torch_private
from torch_bridge.state import exposure

_CHUNK = 2**18  # Words that a checksum takes at once.
_generations = itertools.count(1)
latest = 0  # The newest generation of any storage. Another watcher may have marked ours again.


def _address_before_2_13(tensor: torch.Tensor) -> int:
    return torch_private.data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


address = getattr(torch.Tensor, "const_data_ptr", _address_before_2_13)


@dataclasses.dataclass
class _Record:
    generation: int = 0
    # While the storage is not marked: for each range of its bytes, a generation and a copy.
    copies: dict[tuple[int, int], tuple[int, Any]] | None = None
    is_foreign: bool = False  # PyTorch did not allocate it, so it can never be marked.
    former_memory: Any = None


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def _is_privately_mapped_file(start: int) -> bool:
    try:
        with open("/proc/self/maps") as maps:
            for line in maps:
                low, _, rest = line.partition("-")
                if int(low, 16) <= start < int(rest.partition(" ")[0], 16):
                    _, access, _, _, inode = rest.split()[:5]
                    return access.endswith("p") and inode != "0"
    except OSError:
        pass
    return False


def adopt_mapped_file(tensor: torch.Tensor) -> None:
    """Move weights that were mapped from a file into ordinary memory, where they can be marked."""
    storage: Any = tensor.untyped_storage()
    if storage.resizable() or not tensor.is_cpu or storage in _records:
        return
    record = _records[storage] = _Record()
    start = torch_private.data_address(tensor)
    if torch_private.CAN_SWAP_MEMORY and _is_privately_mapped_file(start):
        record.former_memory = storage.clone()  # Kept mapped, in case a NumPy array points there.
        torch_private.swap_memory(storage, record.former_memory)


def _is_marked(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # Newer releases refuse those.
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            tensor = torch_private.subclass_tensor(torch.Tensor, tensor)
    return torch_private.is_copy_on_write(tensor)


def _mark(tensor: torch.Tensor, record: _Record) -> bool:
    try:
        with torch.no_grad():
            torch_private.lazy_clone(tensor)
    except RuntimeError:
        record.is_foreign = True
    return not record.is_foreign


def _compare(tensor: torch.Tensor, copies: dict[tuple[int, int], Any]) -> int:
    """The generation of the tensor's own bytes. Its storage may hold a whole file of others."""
    global latest
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start, length = int(tensor.storage_offset()) * tensor.itemsize, max(reach, 0) * tensor.itemsize
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    part = whole[start : start + length]
    part = part.view(torch.int64) if len(part) % 8 == start % 8 == 0 else part
    now = part if part.is_cpu else torch.tensor(checksum(tensor), device="cpu")  # Cards are small.
    if (start, length) not in copies or not torch.equal(copies[start, length][1], now):
        latest = next(_generations)
        copies[start, length] = latest, now.clone()
    return copies[start, length][0]


def stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal to an earlier stamp only if the tensor has not changed since."""
    global latest
    if tensor.is_meta:
        return 0, tensor.shape, tensor.dtype
    adopt_mapped_file(tensor)
    record = _records.setdefault(tensor.untyped_storage(), _Record())
    if record.copies is not None or not (_is_marked(tensor) and record.generation):
        is_ours = not (record.is_foreign or exposure.is_exposed(tensor))
        compared = _compare(tensor, record.copies) if is_ours and record.copies else None
        if is_ours and _mark(tensor, record):
            latest = next(_generations)
            record.generation, record.copies = compared or latest, None
        elif record.copies is None:
            latest, record.copies = next(_generations), {}
    generation = record.generation if record.copies is None else _compare(tensor, record.copies)
    return generation, tensor.shape, tensor.dtype, (address(tensor), tensor.stride())


def mark_again(tensor: torch.Tensor) -> None:
    """After we only read a stamped tensor, since some of PyTorch's readers clear the mark too."""
    record = _records.get(tensor.untyped_storage())
    if (
        record is not None
        and record.generation
        and record.copies is None
        and not _is_marked(tensor)
    ):
        _mark(tensor, record)


def is_private(tensor: torch.Tensor, own_views: int) -> bool:
    """Whether nothing else refers to a tensor's memory, so that its stamp shows every write."""
    storage = tensor.untyped_storage()
    users = torch_private.storage_users(torch_private.storage_id(storage)) - own_views
    return storage.resizable() and users <= 2 and torch_private.tensor_users(tensor)() == 1


def is_alone(tensor: torch.Tensor) -> bool:
    """Whether a tensor could take other memory, and nobody would be left with the old."""
    adopt_mapped_file(tensor)
    storage = tensor.untyped_storage()
    if torch_private.storage_users(torch_private.storage_id(storage)) > 2:  # With `storage` itself.
        return False
    if tensor.stride() != torch.empty_like(tensor, device="meta").stride():
        return False
    if storage.resizable():
        return not storage.is_shared()
    # `numpy()` has been called, or the memory is not torch's own.
    start = torch_private.data_address(tensor)
    return _is_privately_mapped_file(start) or _mark(tensor, _Record())


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    odd = np.random.default_rng(0).integers(2**63, size=_CHUNK) | 1
    return torch.from_numpy(odd).to(device)


def checksum(tensor: torch.Tensor) -> int:
    """A hash of the values and their order, the same in every process. It stays on the device."""
    if tensor.is_meta or not tensor.numel():
        return 0
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    factors = _factors(tensor.device)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in flat.view(word).split(_CHUNK)]
    return hash(tuple(torch.stack(sums).tolist()))


class Contents:
    """The quick test that none of some freshly stamped tensors was written to."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_meta]
        self._latest = latest

    def unchanged(self) -> bool:
        """False also when it cannot tell."""
        if self._tensors and self._latest != latest:
            return False
        try:
            return all(map(torch_private.is_copy_on_write, self._tensors))
        except RuntimeError:  # One of them is a subclass.
            return all(map(_is_marked, self._tensors))


class Geometry:
    """The quick test that tensors keep their shapes, dtypes, flags and memory."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        self._addresses = list(map(address, tensors))
        self._guards = torch_private.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def unchanged(self) -> bool:
        """False also when autocast or inference mode is not what it was."""
        return not self._tensors or (
            self._guards.check(*self._tensors)
            and list(map(address, self._tensors)) == self._addresses
        )
