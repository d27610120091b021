"""One traced form of a plain call."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.drivers.calling import autograd, stateless
from torch_bridge.drivers.calling.forward import Forward
from torch_bridge.stages import Call, Program, Variant, delivery, trace


class CallVariant(Variant):
    """Runs the calls whose key it was traced under."""

    has_other_way, lets_pass = True, True

    def __init__(self, call: Call) -> None:
        super().__init__(stateless.confined(call, trace(call, recovers=True)))
        self._forward = Forward(call, self.trace)
        self._gradients = (
            autograd.Gradients(call.core, self._forward) if self.trace.backward else None
        )
        self._plain: Program | None = None

    def plain(self, call: Call) -> Program:
        """The program that keeps nothing for a backward pass."""
        if self._plain is None:
            self._plain = self._forward.program(call, self.trace.graph, hoist=True)
        return self._plain

    def run(self, call: Call, again: Callable[..., Any]) -> Any:
        """Make the call. `again` makes another, which a second derivative needs."""
        trace, from_jax = self.trace, call.arguments.from_jax
        gradients = None if from_jax else self._gradients
        kept = gradients is not None and gradients.keeps_residuals
        program = gradients.keeping(call) if gradients and kept else self.plain(call)
        if trace.guesses:
            conditions = call.core.compiler.executable(program).conditions
            self.guards = [condition for condition in conditions if condition.error is None]
        outputs = self._forward.run(call, program, call.core.options.write_back and not from_jax)
        if from_jax:
            return delivery.deliver_arrays(call, trace, outputs)
        made: dict[int, torch.Tensor] = {}
        if gradients is not None:
            made = autograd.with_history(gradients, call, outputs, kept, again)
            for write in trace.writes:
                if write.with_history is not None:
                    call.tensor(write.source).copy_(made[write.with_history])
        return delivery.deliver(call, trace, delivery.torch_results(call, trace, outputs, made))
