"""Whether NumPy or another library holds a tensor's memory, and so can write to it unnoticed."""

import collections
import dataclasses
import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge.compat import torch_private

SEARCH_COST = 2**28  # The bytes that are compared in about the time of one search for views.
_CHECK_COST = 2**20  # The same for the checks around one comparison.
_spent = 0  # On comparisons that a search might have saved.


@dataclasses.dataclass
class _Users:
    count: int = 0  # Of the storage, when `views` were listed.
    views: list[weakref.ref[torch.Tensor]] = dataclasses.field(default_factory=list)
    ours: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)  # They only read.


_users: weakref.WeakKeyDictionary[Any, _Users] = weakref.WeakKeyDictionary()


def _count(storage: Any) -> int:
    """The tensors in a storage. The Python object for it is one more user."""
    return torch_private.storage_users(torch_private.storage_id(storage)) - 1


def expect(tensors: Iterable[torch.Tensor]) -> None:
    """Name tensors that `is_exposed` may be asked about, so that one search serves them all.

    A resident tensor is not fetched for that.
    """
    for tensor in tensors:
        if (storage := torch.Tensor.untyped_storage(tensor)) not in _users:
            _users[storage] = _Users()


def lend(tensor: torch.Tensor, array: Any) -> None:
    """Note an array of ours in the tensor's memory."""
    users = _users.setdefault(tensor.untyped_storage(), _Users())
    users.ours = [*(other for other in users.ours if other() is not None), weakref.ref(array)]


def _list_views() -> None:
    """A storage does not know its tensors, so this goes through all of Python's objects."""
    shared = {torch_private.storage_id(s): s for s in list(_users) if _count(s) > 1}
    for storage in shared.values():
        _users[storage].count, _users[storage].views = _count(storage), []
    everything = gc.get_objects()
    plain = map({torch.Tensor}.__contains__, map(type, everything))
    with torch_private.no_function_modes():
        for view in filter(torch_private.has_storage, itertools.compress(everything, plain)):
            storage = shared.get(torch_private.storage_id(view.untyped_storage()))
            if storage is not None:
                _users[storage].views.append(weakref.ref(view))


def _is_worth_a_search(tensor: torch.Tensor) -> bool:
    """Only once comparing has cost as much, since a loop may make new views for every call."""
    global _spent
    _spent += tensor.nbytes + _CHECK_COST
    if _spent < SEARCH_COST:
        return False
    _spent = 0
    return True


def is_exposed(tensor: torch.Tensor) -> bool:
    """True also in doubt. Anything else in C++ that holds the tensor looks just like DLPack."""
    storage = tensor.untyped_storage()
    count = _count(storage)
    if count > 1 and not storage.resizable():  # `numpy()` leaves this mark, and holds a view.
        return True
    views, ours = {id(tensor): tensor}, 0
    if count > 1:
        users = _users.setdefault(storage, _Users())
        if count > users.count or any(view() is None for view in users.views):
            if not _is_worth_a_search(tensor):
                return True
            _list_views()
        views |= {id(view): view for held in users.views if (view := held()) is not None}
        ours = sum(array() is not None for array in users.ours)
    # A tensor is held by its Python object, by its views, and by each export through DLPack.
    based = collections.Counter(id(torch_private.base_of(view)) for view in views.values())
    held = (
        torch_private.tensor_users(view)() > 1 + based[number]
        for number, view in views.items()
        if not view.requires_grad  # DLPack refuses those.
    )
    return sum(held) > ours
