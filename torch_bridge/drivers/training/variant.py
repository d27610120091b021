"""Runs one program of a train step, and adopts the state that it returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.compat import torch_private
from torch_bridge.drivers.functional import state
from torch_bridge.drivers.training import batches, selection
from torch_bridge.drivers.training.loss import capture_loss
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.drivers.training.program import Settings, State, StepProgram
from torch_bridge.errors import BridgeError
from torch_bridge.stages import delivery
from torch_bridge.stages.engine import Engine
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.overlap import OverlapCheck
from torch_bridge.stages.writes import interrupts_deferred
from torch_bridge.state.convert import to_torch
from torch_bridge.state.slot import Slot
from torch_bridge.state.watch import Geometry


class Variant:
    """The step for batches like that of `frame`. Its methods expect x64 to be on."""

    def __init__(
        self,
        engine: Engine,
        loss_fn: Callable[..., Any],
        frame: Frame,
        optimizer: Optimizer,
        settings: Settings,
    ) -> None:
        self._engine, self._optimizer = engine, optimizer
        slots = selection.trained(engine.store)
        split = batches.examples(frame.arguments, settings.accumulate, engine.store.placement)
        trace = capture_loss(engine, loss_fn, frame, split, settings)
        frame.strays = trace.strays
        sources = state.sources(frame)
        trained = {name: sources[id(slot.tensor)] for name, slot in slots.items()}
        self.program = StepProgram(
            trace, frame, trained, split, optimizer, engine.compiler, settings
        )
        if settings.donate:
            changed = (*trained.values(), *(n for n in self.program.written if n >= frame.given))
            engine.store.refuse_double_donation({id(frame.tensor(number)) for number in changed})
        self.strays, self.params = Geometry(trace.strays), selection.structs(slots)
        self._options = engine.compiler.xla_options(self.program.graph, in_place=True)
        self._overlap = OverlapCheck(trace)
        self._executable: Any = None
        self._has_run = False

    def executable(self) -> Any:
        """The program, compiled. The optimizer has to be prepared for `params`."""
        if self._executable is None:
            self._executable = self._engine.compiler.compile(self.program.lower(), self._options)
        return self._executable

    def run(self, frame: Frame, count_step: Callable[[], None]) -> tuple[str | None, Any]:
        """The result, or the line at which a value was not what the variant is specialised to.

        `count_step` is called if the state advances, with no interrupt between the two.
        """
        program, compiler, store = self.program, self._engine.compiler, frame.store
        frame.strays = program.trace.strays
        if program.trace.writes:
            self._overlap(frame)
        self._optimizer.prepare(self.params)
        slots = {n: store.slot(frame.tensor(n)) for n in program.layouts if n >= frame.given}
        for name, number in program.trained.items():
            if torch_private.gradient_hooks(frame.tensor(number)):
                raise BridgeError(
                    f"{name} has a gradient hook, which a train step cannot run. Remove it, and "
                    "put what it does into the optax optimizer"
                )
        if not self._has_run:
            _require_agreement(frame, slots)
        executable, self._has_run = self.executable(), True

        def array(number: int, donated: bool) -> Any:
            if number in slots:
                return slots[number].owned() if donated else slots[number].readable()
            place = store.placement.own if donated else store.placement.lend
            return place(frame.tensor(number), program.layouts[number].sharding)

        params = {name: array(number, True) for name, number in program.trained.items()}
        written = {number: array(number, True) for number in program.written}
        read = {number: array(number, False) for number in program.read}
        before = State(params, self._optimizer.arrays(params, compiler.compile), written)
        with interrupts_deferred():
            after, results, status = executable(before, read, frame.seed)
            failed, observed = np.asarray(status.addressable_data(0)).tolist()
            self._adopt(frame, slots, after, advanced=failed < 0)
            if failed < 0:
                count_step()
        if failed < 0:
            return None, _deliver(frame, program.trace, after.written, results)
        condition = program.conditions[int(failed)]
        if condition.error is not None:
            raise condition.failure(observed)
        self._engine.stats.guard_failures += 1
        return condition.where, None

    def _adopt(self, frame: Frame, slots: dict[int, Slot], after: State, advanced: bool) -> None:
        self._optimizer.adopt(after.optimizer)
        arrays = after.written | {n: after.params[name] for name, n in self.program.trained.items()}
        for number, array in arrays.items():
            slot, tensor = slots.get(number), frame.tensor(number)
            if slot is None:
                if advanced and isinstance(tensor, torch.Tensor):
                    tensor.detach().copy_(to_torch(array, tensor.device))
            elif not advanced:
                slot.rebind(array)
            else:
                slot.advance(array)
                if slot.name is None and not tensor.is_meta:  # The user reads it directly.
                    slot.write_back()


def _require_agreement(frame: Frame, slots: dict[int, Slot]) -> None:
    if batches.spans_processes(frame.store.placement):
        values = {f"argument {n}": x for n, x in enumerate(frame.arguments.tensors)}
        values |= {s.name or f"tensor {n}": s.tensor for n, s in slots.items() if not s.ahead}
        batches.require_same_everywhere(values)


def _deliver(frame: Frame, trace: Trace, written: Any, results: Any) -> Any:
    outputs = {result.position: array for result, array in zip(trace.results, results)}
    if frame.arguments.from_jax:
        outputs |= {write.position: written.get(write.source) for write in trace.writes}
        return delivery.deliver_arrays(frame, trace, outputs)  # type: ignore[arg-type]
    tensors = [to_torch(array, result.device) for result, array in zip(trace.results, results)]
    for number, result in enumerate(trace.results if trace.effects else ()):
        if result.same_as is not None and isinstance(frame.tensor(result.same_as), torch.Tensor):
            tensors[number] = frame.tensor(result.same_as)
    return delivery.deliver(frame, trace, tensors)
