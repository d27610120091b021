"""Keeps what a call with breaks overwrites, so that a failure leaves the state as it was."""

import contextlib
from collections.abc import Iterable

import torch

from torch_bridge.errors import Untraceable
from torch_bridge.signature.arguments import Arguments, require_plain
from torch_bridge.signature.effects import Snapshot
from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.stages import Core


class Journal:
    """The members of the objects around the model, and copies of tensors from before a write."""

    def __init__(self, core: Core, arguments: Arguments | None) -> None:
        self._store = core.store
        self._objects = [Snapshot(arguments.objects if arguments else [], {})]
        with contextlib.suppress(Untraceable):  # Then there are too many objects to watch.
            self._objects.append(core.scanner.scan(arguments.code if arguments else ()).snapshot)
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before these may be written to."""
        for _, tensor in taken_apart(("", whole) for whole in tensors):
            if id(tensor) not in self._tensors:
                with contextlib.suppress(Untraceable):
                    require_plain(tensor)
                    value = self._store.slot(tensor).value() if tensor.is_meta else tensor.detach()
                    self._tensors[id(tensor)] = tensor, value.clone()

    def roll_back(self) -> None:
        """The latest copy first, since two of the tensors may share memory."""
        for snapshot in self._objects:
            snapshot.restore()
        for tensor, value in reversed(self._tensors.values()):
            if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                continue
            if tensor.is_meta:
                slot = self._store.slot(tensor)
                slot.advance(self._store.placement.own(value, slot.sharding))
            elif not torch.equal(tensor, value):
                tensor.data.copy_(value)
