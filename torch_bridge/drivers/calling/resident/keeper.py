"""Decides whether an operator on resident tensors waits for a program, or runs in torch."""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.containment import as_in_a_new_thread
from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import ModelError, is_capturing
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.outline import Outline, outline_of
from torch_bridge.drivers.calling.resident import fused, tensors, update
from torch_bridge.drivers.calling.resident.queue import Queue
from torch_bridge.drivers.calling.resident.tensors import Away, Resident, tie_of
from torch_bridge.drivers.calling.steps import Operands, Step
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.stages import Call, Core
from torch_bridge.state import watch
from torch_bridge.state.convert import copy_into
from torch_bridge.xla import turns
from torch_bridge.xla.stats import log

_MOST_KEPT = 2**12  # Outlines, and small queues that have been seen.
_STEPS_TO_SEE = 3  # In how many steps a small queue has to come before it is compiled.
_DETACH = torch.ops.aten.detach.default


def _form(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), tensor.dtype, False, tensor.stride())


class Keeper:
    """Of the resident tensors of one core."""

    def __init__(self, core: Core) -> None:
        self.core, self.blanks = core, tensors.Blanks()
        self.breadth = 0  # How many gradients the last backward pass has left on the device.
        self.step = 0
        # By id, plain tensors that took in resident ones: an optimizer's state, after loading.
        self.newcomers: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        self._queue, self._is_preparing = Queue(), False
        self._outlines: dict[Any, Outline | None] = {}
        self._seen: dict[int, set[int]] = collections.defaultdict(set)
        core.store.catch_up = self._catch_up

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Clear of the modes of whoever has touched a tensor."""
        with as_in_a_new_thread(), torch.no_grad(), self.core.turn():
            yield

    def new(self, away: Away, form: Form) -> Resident:
        """A tensor for a value on the device."""
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            blank = self.blanks.like(form.shape, form.strides, form.dtype)
            return tensors.standing_for(away, self, blank)

    # Operators

    def dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator."""
        if (function := fused.in_steps(operator)) is not None:
            return function(self._apply, *args, **kwargs)
        if operator is _DETACH and (away := tie_of(args[0]).away) and not away.slot:
            return self.new(away, _form(args[0]))
        return self._apply(operator, *args, **kwargs)

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands, lock = Operands(args, kwargs), self.core.lock
        is_in_a_loop = self.breadth and not (lock.is_held or turns.is_forked or is_capturing())
        if is_in_a_loop and operands.is_plain:
            with lock:
                if (result := self._deferred(function, operands)) is not NotImplemented:
                    return result
        for tensor in operands.tensors:
            if isinstance(tensor, Resident):
                tensor.come_home()
        with torch_private.no_dispatch():
            return function(*args, **kwargs)

    def _deferred(self, function: Any, operands: Operands) -> Any:
        given = operands.tensors
        own = [x for x in given if isinstance(x, Resident) and tie_of(x).owner is self]
        aways = [away for x in own if (away := tie_of(x).away)]
        is_operator = isinstance(function, torch_private.Overload)
        if is_operator and (function.is_view or not (aways or _writes(function))):
            return NotImplemented
        if any(away.is_result for away in aways) or not all(x.is_cpu for x in given):
            return NotImplemented
        if any(x.layout is not torch.strided or x.is_nested or not x.numel() for x in given):
            return NotImplemented
        step, forms = Step(function, operands.form, False, ()), list(map(_form, given))
        if (outline := self._outline(step, forms, operands.numbers)) is None:
            return NotImplemented
        if not self._can_take(given, own, outline.written):
            return NotImplemented
        values = [(self._value_of(x), form) for x, form in zip(given, forms)]
        made: list[Any] = []
        results: list[Away | None] = []
        for part in outline.parts:
            if part is None or part.base is not None:
                made.append(None if part is None else given[part.base])  # type: ignore[index]
                results.append(None)
            else:
                alike = (away.sharding for away, form in values if form.shape == part.form.shape)
                results.append(away := Away(next(alike, self.core.placement.whole)))
                made.append(self.new(away, part.form))
        # The order of a norm is a float too, but one that chooses the program.
        vary = all(part is None or part.form.shape == forms[0].shape for part in outline.parts)
        if not self._queue.entries:
            self.core.store.bound.clear()
        self._queue.add(step, values, operands.numbers, vary, outline.written, results)
        if len(self._queue.entries) > 64 * self.breadth + 1024:  # No optimizer needs so many.
            self.flush()
        return made[0] if outline.container is None else outline.container(made)

    def _outline(self, step: Step, forms: list[Form], numbers: Sequence[Any]) -> Outline | None:
        """None unless the step is plain arithmetic, which cannot fail later."""
        key = step, tuple(forms), tuple([x if type(x) is int else float for x in numbers])
        if key not in self._outlines:
            with self.own_work():
                found = outline_of(step, forms, numbers)
            if found and (found.is_view or found.is_random or found.has_product or found.can_fail):
                found = None
            if found and any(part and part.form.device.type != "cpu" for part in found.parts):
                found = None
            if len(self._outlines) > _MOST_KEPT:
                self._outlines.clear()
            self._outlines[key] = found
        return self._outlines[key]

    def _can_take(self, given: Sequence[Tensor], own: Sequence[Tensor], written: Any) -> bool:
        """Whether all operands are resident and can leave, but for single numbers."""
        ours, found = set(map(id, own)), True
        for number, tensor in enumerate(given):
            if id(tensor) in ours:
                found = found and (tie_of(tensor).away is not None or self.can_leave(tensor))
            elif number in written or tensor.ndim:
                found = False
                like = next((x for x in own if x.shape == tensor.shape), None)
                is_state = type(tensor) is Tensor and tensor.ndim and not tensor.requires_grad
                if number in written and is_state and like is not None:
                    self.newcomers[id(tensor)] = weakref.ref(tensor), tie_of(like).sharding
        return found

    def _value_of(self, tensor: Tensor) -> Away:
        if isinstance(tensor, Resident) and tie_of(tensor).owner is self:
            return tie_of(tensor).away or self.leave(tensor)
        placement, scalars = self.core.placement, self._queue.scalars
        if (key := (tensor.dtype, repr(number := tensor.item()))) not in scalars:
            with self.own_work():
                array = placement.own(torch.tensor(number, dtype=tensor.dtype), placement.whole)
            scalars[key] = Away(placement.whole, array)
        return scalars[key]

    # Moving values

    def can_leave(self, tensor: Tensor) -> bool:
        """Whether no view, and no other library, would be left with the old values."""
        if not tensor.numel() or tensor.is_inference():
            return False
        with self.own_work():
            if self.core.store.name_of(tensor) is not None:
                self.core.store.slot(tensor).stop_sharing()
            return watch.is_alone(tensor)

    def leave(self, tensor: Tensor) -> Away:
        """Move a resident tensor's value to the device, and free its memory."""
        store, tie = self.core.store, tie_of(tensor)
        with self.own_work():
            if store.name_of(tensor) is not None:
                slot = store.slot(tensor)
                slot.leave()
                away = Away(slot.sharding, slot=slot)
            else:
                array = self.core.placement.own(tensor, tie.sharding)
                away = Away(tie.sharding, array, holders=[weakref.ref(tensor)])
            blank = self.blanks.like(tensor.shape, tensor.stride(), tensor.dtype)
            tensors.set_memory(tensor, blank, away)
        return away

    def fetch(self, away: Away) -> None:
        """Give the tensors that stand for a value their own memory again."""
        with self.own_work():
            if self._queue.reaches(away):
                self.flush()
            holders = [x for x in away.tensors() if tie_of(x).away is away]
            if not holders:  # Another thread has been first.
                return
            first, slot = holders[0], away.slot
            values = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype)
            array = slot.held if slot else away.array
            if is_lost := array.is_deleted():
                values.copy_(self.blanks.like(first.shape, first.stride(), first.dtype))
            else:
                copy_into(values, array)
            for tensor in holders:
                tensors.set_memory(tensor, values, None)
            del values
            if slot:
                slot.arrive(None if is_lost else array)
            if is_lost:
                raise BridgeError(
                    f"the array of {slot.name if slot else 'a tensor'} was deleted, by a donation "
                    "outside the wrapper or a failed step. Load its values again"
                )

    # Running the queue

    def _catch_up(self) -> None:
        if self._queue.entries and not self._is_preparing:
            self.flush()

    def flush(self) -> None:
        """Run what waits. If that raises, it goes on waiting."""
        turns.refuse_if_forked()
        with self.own_work():
            queue = self._queue
            wanted = queue.wanted()

            def commit(arrays: dict[int, Any]) -> None:
                self._queue = Queue()
                for place, array in arrays.items():
                    wanted[place].take(array)

            def undo(arrays: dict[int, Any]) -> None:
                for place, array in arrays.items():
                    wanted[place].take(array)
                    queue.arrays[~place] = array

            def run(variant: update.Update) -> None:
                program = variant.program(call, queue, wanted)
                if self._queue is queue:  # A signal's handler may have needed it meanwhile.
                    variant.run(call, program, wanted, commit, undo)

            if not wanted:
                return commit({})
            if self._is_worth_a_program(queue):
                try:
                    call = self._call_for(queue, wanted)
                    return update.Update.serve(call, run)
                except (Untraceable, ModelError) as error:
                    log.warning("operators on resident tensors run in PyTorch: %r", error)
            if self._queue is queue:
                commit(update.on_the_host(self.core, queue, list(wanted)))

    def _call_for(self, queue: Queue, wanted: dict[int, Away]) -> Call:
        self._is_preparing = True
        try:
            return update.call_for(self.core, queue, list(wanted))
        finally:
            self._is_preparing = False

    def _is_worth_a_program(self, queue: Queue) -> bool:
        """A look at one tensor costs less than a compilation, unless every step takes it."""
        if len(queue.arrays) >= max(2, self.breadth / 2):
            return True
        if len(self._seen) > _MOST_KEPT:
            self._seen.clear()
        steps = self._seen[hash((*queue.entries, *queue.forms))]
        if len(steps) < _STEPS_TO_SEE:
            steps.add(self.step)
        return len(steps) == _STEPS_TO_SEE


def _writes(operator: Any) -> bool:
    return torch_private.schema(operator).is_mutable
