"""Runs a program for a call, and commits what it changed or rolls that back."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from torch_bridge.capture.results import Write
from torch_bridge.ir.graph import clamped
from torch_bridge.stages.binding import bind
from torch_bridge.stages.call import Call
from torch_bridge.stages.program import Program
from torch_bridge.state.convert import copy_to_torch, to_torch
from torch_bridge.state.slot import Slot

_Written = Sequence[tuple[Write, torch.Tensor, Slot]]


def execute(
    call: Call,
    program: Program,
    extra: Mapping[Any, Any],
    given_up: Container[int] = (),
    writes: Sequence[Write] = (),
    at_once: Callable[[Slot], bool] = lambda slot: False,
    also: Callable[[Any, bool], None] = lambda outputs, ok: None,
    ahead: bool = False,
    precious: bool = False,
) -> list[Any]:
    """The outputs, after adopting the new state. If it raises, nothing has changed.

    `extra` and `given_up` are for `bind`. Written arguments get their new values now, and so does
    the state for which `at_once` says so. `also(outputs, ok)` adopts a driver's own state, and
    `precious` says that it exists nowhere else. `ahead` is for a call that takes and gives arrays
    of JAX, and so need not wait for the device. The caller holds the core's lock.
    """
    core, store = call.core, call.core.store
    executable = core.compiler.executable(program)
    ahead = (
        ahead and not executable.conditions and core.runner.may_run_ahead(call.arguments.tensors)
    )
    arrays, ahead = bind(call, program, extra, given_up, ahead)
    if not program.replaced:
        return core.runner.run(executable, arrays, ahead=ahead)
    if any(map(call.is_state, program.replaced)):
        store.bound.clear()

    def adopt(state: list[Any], outputs: Any, ok: bool) -> None:
        ran = outputs is not None
        changed = {write.source: write for write in writes if ok or (ran and write.patches)}
        outputs, written = outputs if ran else {}, []
        for (source, donation), array in zip(program.replaced.items(), state):
            outputs[donation.position] = array
            if type(source) is int and isinstance(tensor := call.tensor(source), torch.Tensor):
                if source in changed:
                    written.append((changed[source], tensor, store.slot(tensor)))
                else:
                    store.slot(tensor).rebind(array)
        if ok:
            _commit(call, written, outputs, at_once)
        else:
            _roll_back(call, written, outputs)
        also(outputs, ok)

    def is_precious() -> bool:
        return precious or any(call.slot(n).ahead for n in program.replaced if call.is_state(n))

    return core.runner.run(executable, arrays, len(program.replaced), adopt, ahead, is_precious)


def _commit(call: Call, written: _Written, outputs: Sequence[Any], at_once: Any) -> None:
    copied = []
    for write, tensor, slot in written:
        array = outputs[write.position]
        if not (write.source < call.given or at_once(slot)) or tensor.is_meta or slot.is_away:
            slot.advance(array)
            continue
        if write.patches and not slot.ahead:
            _patch(call, tensor.detach(), write, outputs, undo=False)
        else:
            tensor.detach().copy_(to_torch(array, tensor.device))
        copied.append((slot, array))
    for slot, array in copied:  # Only now, since some of them may share a storage.
        slot.settle(array)


def _roll_back(call: Call, written: _Written, outputs: Sequence[Any]) -> None:
    """For the inputs that were patched in place. The program has returned the others unchanged."""
    for write, before, slot in written:
        if slot.ahead:
            before = torch.empty_like(before, device="cpu")
            before.copy_(copy_to_torch(outputs[write.position]))
            _patch(call, before, write, outputs, undo=True)
        slot.rebind(call.core.placement.own(before, slot.sharding))


def _patch(call: Call, tensor: torch.Tensor, write: Write, outputs: Any, undo: bool) -> None:
    def fetch(position: int) -> torch.Tensor:
        return to_torch(outputs[position], tensor.device)

    for patch in write.patches:
        view = tensor
        for step in patch.steps:
            view = step.apply(view, call.point)
        indices = [None if position is None else fetch(position) for position in patch.indices]
        if not indices:
            view.copy_(fetch(patch.old if undo else patch.new))
        elif undo:
            view[clamped(indices, view.shape)] = fetch(patch.old)
        else:
            torch.ops.aten.index_put_.default(view, indices, fetch(patch.new))
