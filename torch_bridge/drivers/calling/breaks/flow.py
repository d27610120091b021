"""Runs a call's queue whenever Python needs a value, and makes the pending tensors plain."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from torch_bridge.capture.containment import saved_tensor_hooks_lifted, without_function_modes
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling import segments
from torch_bridge.drivers.calling.breaks import pending
from torch_bridge.drivers.calling.breaks.frames import Frames
from torch_bridge.drivers.calling.breaks.journal import Journal
from torch_bridge.drivers.calling.breaks.pending import Pending, Promise, Views, promise_of, root_of
from torch_bridge.drivers.calling.breaks.queue import Queue
from torch_bridge.drivers.calling.outline import Outline
from torch_bridge.drivers.calling.steps import Operands, Step, members
from torch_bridge.errors import BridgeError
from torch_bridge.signature.subclasses import with_parts
from torch_bridge.signature.surroundings import storage_of
from torch_bridge.stages import Core
from torch_bridge.xla import signals
from torch_bridge.xla.mode import program_mode

Run = Callable[..., Any]  # Makes a call of a core that is locked already.


def _apart(outputs: Sequence[torch.Tensor], values: Any, taken: set[int]) -> list[torch.Tensor]:
    """A padded trace has other strides than eager, and so may share what eager would copy."""
    found = []
    for tensor, value in zip(outputs, values):
        if root_of(tensor) is tensor:
            value = value.clone() if storage_of(value) in taken else value
            taken.add(storage_of(value))
        found.append(value)
    return found


class Flow:
    """The steps of one call. The call holds the core's lock, also for threads that it starts."""

    def __init__(self, core: Core, run: Run, journal: Journal, frames: Frames) -> None:
        self.core, self.journal, self._run, self._frames = core, journal, run, frames
        self.lock = threading.RLock()
        self.queue = Queue(core.store.name_of)
        self.programs = self.breaks = 0
        self.failure: BaseException | None = None
        self.refusal: str | None = None
        self.is_inference = torch.is_inference_mode_enabled()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()  # Storages that only torch has seen.
        self.late: dict[int, weakref.ref[torch.Tensor]] = {}  # Views that were read while pending.
        self._views: weakref.WeakSet[Views] = weakref.WeakSet()
        self._keys = torch_private.included_keys(), torch_private.excluded_keys()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """As at the start of the call, whatever modes the model's code has entered since."""
        with (
            self.lock, self._frames.away(), signals.held, without_function_modes(),
            torch_private.no_dispatch_modes(), torch_private.function_modes_on(),
            torch.inference_mode(self.is_inference), torch_private.forced_keys(*self._keys),
            torch_private.no_autocast(), saved_tensor_hooks_lifted(), program_mode(),
        ):  # fmt: skip
            yield

    def refuse(self, reason: str) -> NoReturn:
        """Give the call up, to be made again without breaks. C++ may change the error."""
        self.refusal, self.failure = reason, BridgeError(reason)
        raise self.failure

    def defer(self, step: Step, operands: Operands, outline: Outline) -> Any:
        """The step's result, of pending tensors."""
        tensors = operands.tensors
        views = Views(step, operands, outline) if outline.is_view else None
        made: list[Any] = []
        for part in outline.parts:
            if part is None or part.is_base:
                made.append(None)
            else:
                root = None if part.base is None else root_of(tensors[part.base])
                made.append(Pending.promising(Promise(part.form, self, views, root)))
        if views is not None:
            views.results = [None if x is None else weakref.ref(x) for x in made]
            self._views.add(views)
        if outline.written or any(x is not None for x in made):
            if self.queue.would_overlap(tensors, outline.written):
                self.flush()
            self.queue.add(step, operands, outline, made)
        for number, part in enumerate(outline.parts):
            if part is not None and part.base is not None and part.is_base:
                made[number] = tensors[part.base]
        return made[0] if outline.container is None else outline.container(made)

    def need(self, tensors: Sequence[torch.Tensor]) -> None:
        """Make these plain, and run all that reads or writes them."""
        with self.own_work():
            if any(map(self.queue.reaches, tensors)):
                self.flush()
            for tensor in tensors:
                self._take_views(tensor)

    def views_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The pending views that would be taken from a tensor."""
        direct = (v for v in self._views if any(x is tensor for x in v.operands.tensors))
        held = [result() for views in direct for result in views.results if result]
        return [view for view in held if type(view) is Pending]

    def need_all(self, is_last: bool = False) -> None:
        """Leave nothing pending."""
        if self.queue.entries or self._views or self.failure:
            with self.own_work():
                self.flush(is_last)
                for views in list(self._views):
                    for held in views.results:
                        self._take_views(held and held())

    def flush(self, is_last: bool = False) -> None:
        """Run the queue. Views stay pending, unless nothing can write through them any more."""
        if self.failure is not None:
            raise self.failure
        if not self.queue.entries:
            return
        queue, self.queue = self.queue, Queue(self.core.store.name_of)
        try:
            with self.own_work():
                outputs = queue.outputs(with_views=is_last)
                if queue.computes:
                    self._run_segment(queue, outputs, is_last)
        except BaseException as error:
            self.failure = error  # The model's code may catch it, but its values are gone.
            raise

    def _run_segment(self, queue: Queue, outputs: list[torch.Tensor], is_last: bool) -> None:
        if not is_last:
            self.journal.keep(queue.written.values())
        plan, inputs = queue.plan(outputs), queue.inputs
        weights = [x for x, name in zip(inputs, plan.names) if name is not None]
        others = [x for x, name in zip(inputs, plan.names) if name is None]
        own, refusal = segments.core_for(self.core, plan, queue.lines, weights)
        with torch.set_grad_enabled(any(entry.step.grad for entry in plan.entries)):
            given = {"tensors": others, "numbers": queue.numbers}
            values = self._run(own, segments.run_steps, (), given, refusal=refusal)
        self.programs, self.breaks = self.programs + 1, self.breaks + (not is_last)
        for tensor, value in zip(outputs, _apart(outputs, values, set(map(storage_of, inputs)))):
            pending.require_form(value, promise := promise_of(tensor))
            pending.fulfil(tensor, value if is_last else pending.restrided(value, promise.form))
            self.made.add(tensor.untyped_storage())

    def _take_views(self, tensor: Any) -> None:
        if type(tensor) is not Pending:
            return
        if (views := promise_of(tensor).views) is None:
            raise self.failure or BridgeError("this tensor belongs to a call that has failed")
        for operand in views.operands.tensors:
            if type(root_of(operand)) is Pending:
                self.flush()
            self._take_views(operand)
        given = list(map(self.with_values, views.operands.tensors))
        for held, value in zip(views.results, members(views.step(given, views.operands.numbers))):
            if held is not None and type(view := held()) is Pending:
                if promise_of(view).has_been_read:
                    self.late[id(view)] = held
                is_given = any(value is operand for operand in given)  # It would lose its contents.
                pending.fulfil(view, value.view_as(value) if is_given else value)

    def with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a weight that is only on the devices, and any other tensor as it is."""
        store = self.core.store
        if store.name_of(tensor) is None or not tensor.is_meta:
            return tensor
        return with_parts("", tensor, lambda _, part: store.slot(part).value())
