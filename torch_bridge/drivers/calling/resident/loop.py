"""When the tensors of a training loop become resident, and when they turn plain again."""

import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.inputs import Form
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.resident import tensors
from torch_bridge.drivers.calling.resident.keeper import Keeper
from torch_bridge.drivers.calling.resident.tensors import Away, Resident, tie_of
from torch_bridge.errors import BridgeWarning
from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.stages import Call, Core
from torch_bridge.state.slot import Slot


class Loop:
    """It watches the backward passes of a core whose device cannot read torch's memory."""

    def __init__(self) -> None:
        self.keeper: Keeper | None = None  # Once the loop has begun.
        self._uploads: dict[int, int] = {}  # By slot, how many there had been at the last pass.
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()  # Calls that await their pass.
        self._waiting: dict[int, Tensor] = {}  # The state that is to become resident.
        self._task = -1

    @staticmethod
    def of(core: Core) -> "Loop | None":
        """None where nothing crosses, and where one process alone could not fetch a value."""
        placement = core.placement
        if placement.shares_memory or placement.spans_processes or core.is_part:
            return None
        return _loop(core)

    def begin(self, core: Core) -> Keeper:
        """Its keeper."""
        if self.keeper is None:
            self.keeper = Keeper(core)
            core.store.release = functools.partial(self._release, core)
        return self.keeper

    def note(self, past: Any) -> None:
        """A call that may get a backward pass."""
        self._open.add(past)

    def result(self, array: Any, shape: Sequence[int]) -> Tensor:
        """A result of a call, which stays on the device unless somebody reads it."""
        assert self.keeper is not None
        strides = torch.empty(shape, device="meta").stride()
        away = Away(array.sharding, array, is_result=True)
        return self.keeper.new(away, Form(tuple(shape), torch_dtype(array.dtype), False, strides))

    def gradient(self, array: Any, weight: Tensor, slot: Slot) -> Tensor:
        """A weight's, with its strides, so that autograd need not copy it."""
        assert self.keeper is not None
        return self.keeper.new(Away(slot.sharding, array), Form.of(weight))

    def staying(self, past: Any, wanted: Iterable[Any], written: Iterable[int]) -> set[int]:
        """Of a backward pass that is about to run, the inputs whose gradients are resident."""
        call: Call = past.call
        core, store = call.core, call.core.store
        self._open.discard(past)
        named = [n for n in wanted if call.is_state(n) and store.name_of(call.tensor(n))]
        named = [n for n in named if tensors.is_of_a_kind_to_stay(call.tensor(n))]
        slots = list(map(call.slot, named))
        if self.keeper is None:  # A wrapper's user may want gradients alone, as plain tensors.
            before, self._uploads = self._uploads, {slot.serial: slot.uploads for slot in slots}
            if all(before.get(serial, now) == now for serial, now in self._uploads.items()):
                return set()
        keeper = self.begin(core)
        found = {n for n in named if self._suits(keeper, call.tensor(n))}
        if len(found) < len(slots) and "views" not in core.warned:
            core.warned.add("views")
            _warn_of(next(call.slot(n) for n in named if n not in found))
        for number in (*found, *filter(call.is_state, written)):
            if store.name_of(tensor := call.tensor(number)):
                self._waiting[id(tensor)] = tensor
        if (task := torch_private.backward_task()) != self._task:
            self._task, keeper.step, keeper.breadth = task, keeper.step + 1, 0
            torch_private.after_backward(self._after_backward)
        keeper.breadth += len(found)
        return found

    def _suits(self, keeper: Keeper, tensor: Tensor) -> bool:
        if not isinstance(tensor, Resident):
            return tensors.can_become_resident(tensor) and keeper.can_leave(tensor)
        tie = tie_of(tensor)
        return tie.owner is keeper and (tie.away is not None or keeper.can_leave(tensor))

    def _after_backward(self) -> None:
        """Autograd is done with the weights now, and the optimizer has not yet seen them."""
        keeper = self.keeper
        assert keeper is not None
        with keeper.own_work():
            may_change = not (len(self._open) or torch_private.keeps_graph())
            self._open.clear()
            if not may_change:
                return
            for held, sharding in keeper.newcomers.values():
                if (tensor := held()) is not None:
                    self.take(tensor, sharding)
            for tensor in self._waiting.values():
                self.take(tensor, keeper.core.store.slot(tensor).sharding)
            keeper.newcomers.clear()
            self._waiting.clear()

    def take(self, tensor: Tensor, sharding: Any) -> bool:
        """Send a tensor's value away, if that can be."""
        keeper = self.keeper
        assert keeper is not None
        if not self._suits(keeper, tensor):
            return False
        if not isinstance(tensor, Resident):
            tensors.make_resident(tensor, keeper, sharding)
        if tie_of(tensor).away is None:
            keeper.leave(tensor)
        return True

    def _release(self, core: Core) -> None:
        assert self.keeper is not None
        with self.keeper.own_work():
            self.keeper.breadth = 0
            for tensor in (*core.model.parameters(), *core.model.buffers()):
                if tensor.is_leaf and isinstance(gradient := tensor.grad, Resident):
                    gradient.come_home()
                    tensor.grad = gradient.detach()
                if isinstance(tensor, Resident) and tie_of(tensor).owner is self.keeper:
                    tensors.make_plain(tensor)


def _loop(core: Core) -> Loop:
    return core.variants.get(Loop) or core.variants.setdefault(Loop, Loop())


def _warn_of(slot: Slot) -> None:
    warnings.warn(
        f"{slot.name} and its gradient cross to the host on each step, since something else holds "
        "its memory: a view, a state dict, a NumPy array or DistributedDataParallel. Keep clones "
        "in the place of views",
        BridgeWarning,
        stacklevel=2,
    )


def follow_in_place(core: Core) -> None:
    """For a module that is compiled in place: no tensor of it is ever left behind."""
    loop = _loop(core)
    keeper = loop.begin(core)
    core.is_in_place = True

    def on_advance(slot: Slot) -> None:
        if not (slot.tensor.is_meta or core.placement.spans_processes):
            with keeper.own_work():
                if not (slot.name and loop.take(slot.tensor, slot.sharding)):
                    slot.write_back()

    core.store.on_advance = on_advance
