"""After a program ran: rebinds what it was donated, and gives written tensors their new values."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_bridge.capture.results import Write
from torch_bridge.ir.graph import clamped
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.program import Program
from torch_bridge.state.convert import copy_to_torch, to_torch


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Holds a Ctrl-C back. Between a donation and the rebinding, the state exists nowhere else."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _patch(tensor: torch.Tensor, write: Write, outputs: Sequence[Any], undo: bool) -> None:
    def fetch(position: int) -> torch.Tensor:
        return to_torch(outputs[position], tensor.device)

    for patch in write.patches:
        view = tensor
        for step in patch.steps:
            view = step.apply(view)
        indices = [None if position is None else fetch(position) for position in patch.indices]
        if not indices:
            view.copy_(fetch(patch.old if undo else patch.new))
        elif undo:
            view[clamped(indices, view.shape)] = fetch(patch.old)
        else:
            torch.ops.aten.index_put_.default(view, indices, fetch(patch.new))


def commit(
    frame: Frame, program: Program, writes: Sequence[Write], outputs: Sequence[Any], eagerly: bool
) -> None:
    """Adopt the new values. Arguments are brought up to date now; state is if `eagerly`."""
    store, copied = frame.store, []
    for write in writes:
        tensor, array = frame.tensor(write.source), outputs[write.position]
        if not isinstance(tensor, torch.Tensor):
            continue
        slot = store.slot(tensor)
        if tensor.is_meta or not (eagerly or write.source < frame.given):
            slot.advance(array)
        elif write.patches and not slot.ahead:
            _patch(tensor.detach(), write, outputs, undo=False)
            copied.append((slot, array))
        else:
            tensor.detach().copy_(to_torch(array, tensor.device))
            copied.append((slot, array))
    for slot, array in copied:  # Only now, since some of them may share a storage.
        slot.settle(array)
    if len(program.donations) > len(writes):
        _rebind(frame, program, outputs, {write.source for write in writes})


def roll_back(
    frame: Frame, program: Program, writes: Sequence[Write], outputs: Sequence[Any]
) -> None:
    """A condition failed: leave every value as it was before the call."""
    patched = [write for write in writes if write.patches]
    _rebind(frame, program, outputs, {write.source for write in patched})
    for write in patched:
        tensor = frame.tensor(write.source)
        if isinstance(tensor, torch.Tensor):
            slot = frame.store.slot(tensor)
            before = tensor
            if slot.ahead:
                before = torch.empty_like(tensor, device="cpu")
                before.copy_(copy_to_torch(outputs[write.position]))
                _patch(before, write, outputs, undo=True)
            slot.rebind(frame.store.placement.own(before, slot.sharding))


def _rebind(frame: Frame, program: Program, outputs: Sequence[Any], skipped: set[int]) -> None:
    for donation in program.donations:
        if donation.position is not None and donation.source not in skipped:
            tensor = frame.tensor(donation.source)
            if isinstance(tensor, torch.Tensor):
                frame.store.slot(tensor).rebind(outputs[donation.position])
