"""One traced form of a train step: its program, and how the state that it returns is adopted."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.compat import torch_private
from torch_bridge.drivers.functional.state import refuse_stale_views
from torch_bridge.drivers.training import batches, selection
from torch_bridge.drivers.training.loss import trace_loss
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.drivers.training.update import OPTIMIZER, Settings, Update
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import inputs_of
from torch_bridge.ir.sizes import is_size
from torch_bridge.stages import Call, Donation, Program, Variant, delivery, execute


class StepVariant(Variant):
    """The step for batches like that of one call."""

    def __init__(self, call: Call, optimizer: Optimizer, settings: Settings) -> None:
        store, placement = call.core.store, call.core.placement
        slots, sources = selection.trained(store), call.sources()
        split = batches.examples(call, settings.accumulate, placement)
        trace, whole = trace_loss(call, split, settings.accumulate, settings.autocast)
        super().__init__(trace)
        self._optimizer, self._params = optimizer, selection.structs(slots)
        self._trained = {name: sources[id(slot.tensor)] for name, slot in slots.items()}
        update = Update(call, trace, whole, self._trained, split, optimizer, settings)
        computation, self._writes = update.computation, update.writes
        refuse_stale_views(call, computation.inputs, set(self._trained.values()))
        changed = [write.source for write in self._writes]
        if settings.donate:
            store.refuse_double_donation({id(call.tensor(n)) for n in changed if n >= call.given})
        optimizer.prepare(self._params)
        specs = {n: call.spec(n) for n in (*changed, *computation.inputs) if type(n) is int}
        given = (node.meta for node in inputs_of(trace.backward.graph))  # type: ignore[union-attr]
        specs |= {meta["source"]: meta["spec"] for meta in given if is_size(meta["source"])}
        donations = [Donation(w.source, w.position, rolls_back=True) for w in self._writes]
        self._program = Program(
            update, computation.target, call.structs(specs) | {OPTIMIZER: optimizer.structs},
            placement.whole, computation.random, [*donations, Donation(OPTIMIZER, -1, True)],
            in_place=True, donates=settings.donate, name="train_step",
            tuning=call.core.compiler.tuning(),
        )  # fmt: skip
        self._has_run = False

    def program(self) -> Program:
        """The program, with the optimizer laid out for its parameters."""
        self._optimizer.prepare(self._params)
        return self._program

    def run(self, call: Call, count_step: Callable[[], None]) -> Any:
        """The result. `count_step` is called if the state advances, with no interrupt between."""
        program, optimizer, trace = self.program(), self._optimizer, self.trace
        for name, number in self._trained.items():
            if torch_private.gradient_hooks(call.tensor(number)):
                raise BridgeError(
                    f"{name} has a gradient hook, which a train step cannot run. Remove it, and "
                    "put what it does into the optax optimizer"
                )
        if not self._has_run:
            batches.require_same_everywhere(call, program.sources)
            call.core.compiler.executable(program)  # Before the optimizer's state is allocated.
        self._has_run = True

        def params() -> dict[str, Any]:
            return {name: call.slot(number).owned() for name, number in self._trained.items()}

        def adopt(outputs: Any, ok: bool) -> None:
            optimizer.adopt(outputs[-1])
            if ok:
                count_step()

        own = {OPTIMIZER: optimizer.arrays(params)}
        # The user reads a tensor that is neither a parameter nor a buffer directly.
        outputs = execute(
            call, program, own, (), self._writes, lambda slot: not slot.name, adopt,
            ahead=call.arguments.from_jax, precious=not optimizer.is_initial,
        )  # fmt: skip
        call.measure(outputs)
        if call.arguments.from_jax:
            return delivery.deliver_arrays(call, trace, outputs)
        tensors = [delivery.as_result(call, outputs, r.position, r.device) for r in trace.results]
        for number, result in enumerate(trace.results if trace.effects else ()):
            if result.same_as is not None and isinstance(call.tensor(result.same_as), torch.Tensor):
                tensors[number] = call.tensor(result.same_as)
        return delivery.deliver(call, trace, tensors)
