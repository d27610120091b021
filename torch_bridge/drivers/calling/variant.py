"""One captured form of a call, with its programs."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import fx

from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.calling import autograd
from torch_bridge.ir.graph import Spec, inputs_of, spec_of
from torch_bridge.ops.context import Condition
from torch_bridge.signature.arguments import Donated
from torch_bridge.signature.template import TENSOR
from torch_bridge.stages import delivery, writes
from torch_bridge.stages.compiler import Compiler
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.program import Donation, Program
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.state.watch import Geometry


class WrongGuess(Exception):
    """A value was not what the variant is specialised to. Nothing has changed."""

    def __init__(self, guards: Sequence[Condition], observed: float) -> None:
        super().__init__()
        self.guards, self.observed = guards, observed  # The last guard is the one that failed.


class Variant:
    """Runs calls whose key it was captured under."""

    def __init__(self, trace: Trace, compiler: Compiler, frame: Frame, lock: Any) -> None:
        self.trace, self.compiler, self._lock = trace, compiler, lock
        self.strays = Geometry(trace.strays)
        self._gradients = None if trace.backward is None else autograd.Gradients(self)
        self._plain: Program | None = None
        self.guards: list[Condition] = []
        self._given_up = {
            template[1]
            for name, _, template in frame.arguments.leaves()
            if type(template) is tuple and template[0] == TENSOR
            if compiler.options.donates(name + 2 if isinstance(name, int) else -1, str(name))
            or type(frame.arguments.kwargs.get(str(name))) is Donated
        }

    def plain(self, frame: Frame) -> Program:
        """The program that keeps nothing for a backward pass."""
        if self._plain is None:
            self._plain = self.make_program(frame, self.trace.graph, hoist=True)
        return self._plain

    def make_program(self, frame: Frame, graph: fx.Graph, hoist: bool) -> Program:
        """A forward program, which is donated what it changes and what the user asked for."""
        store, options = frame.store, self.compiler.options
        used = {node.meta["source"]: node.meta["spec"] for node in inputs_of(graph)}
        donations = [
            Donation(w.source, self._spec(frame, w.source), w.position, rolls_back=not w.patches)
            for w in self.trace.writes
        ]
        written = {donation.source for donation in donations}
        asked = {
            id(tensor)
            for position, kind in enumerate((PARAMS, BUFFERS))
            if options.donates(position, kind)
            for tensor in store.tensors(kind).values()
        }
        state = {
            n: store.slot(frame.tensor(n)).tensor for n in used.keys() | written if n >= frame.given
        }
        through = [(n, used[n]) for n in used if n not in written and id(state.get(n)) in asked]
        store.refuse_double_donation(asked | {id(state[n]) for n in written & state.keys()})
        donations += [Donation(n, used[n]) for n in sorted(self._given_up & used.keys() - written)]
        weights = state.keys() - written - dict(through).keys() if hoist else ()
        return self.compiler.program(graph, frame.sharding_of, donations, through, weights)

    @staticmethod
    def _spec(frame: Frame, source: int) -> Spec:
        if source < frame.given:
            shape, dtype, _ = frame.arguments.specs[source]
            return Spec(tuple(shape), dtype)
        return spec_of(frame.tensor(source))

    def execute(self, frame: Frame, program: Program, write_back: bool = False) -> list[Any]:
        """Run a forward program and adopt its new state, or change nothing and raise."""
        given_up = self._given_up
        if given_up:  # A tensor stays the user's, and a run that may be repeated needs its inputs.
            tensors = frame.arguments.tensors
            repeats = bool(self.trace.guesses)
            given_up = {n for n in given_up if isinstance(tensors[n], jax.Array) and not repeats}
        arrays = frame.arrays(program, {}, given_up)
        if not program.donations:
            outputs, failure = program.run(arrays)
        else:
            with writes.interrupts_deferred():
                frame.store.bound.clear()
                outputs, failure = program.run(arrays)
                if failure is None:
                    writes.commit(frame, program, self.trace.writes, outputs, write_back)
                else:
                    writes.roll_back(frame, program, self.trace.writes, outputs)
        if failure is None:
            return outputs
        condition = program.conditions[failure[0]]
        if condition.error is not None:
            raise condition.failure(failure[1])
        guards = [c for c in program.conditions[: failure[0] + 1] if c.error is None]
        raise WrongGuess(guards, failure[1])

    def run(self, frame: Frame) -> Any:
        """Make the call."""
        trace, from_jax = self.trace, frame.arguments.from_jax
        frame.strays = trace.strays
        gradients = None if from_jax else self._gradients
        kept = gradients is not None and gradients.keeps_residuals
        if gradients is not None and kept:
            program = gradients.forward(frame)
        else:
            program = self.compiler.ready(self.plain(frame))
        if trace.guesses:
            self.guards = [condition for condition in program.conditions if condition.error is None]
        outputs = self.execute(frame, program, self.compiler.options.write_back and not from_jax)
        if from_jax:
            return delivery.deliver_arrays(frame, trace, outputs)
        made: dict[int, torch.Tensor] = {}
        if gradients is not None:
            made = autograd.with_history(gradients, frame, outputs, kept, self._lock)
            for write in trace.writes:
                if write.with_history is not None:
                    frame.tensor(write.source).copy_(made[write.with_history])
        return delivery.deliver(frame, trace, delivery.torch_results(frame, trace, outputs, made))

    def is_ruled_out_by(self, miss: WrongGuess) -> bool:
        """Whether another variant's failed run shows that this one would fail too."""
        *passed, failed = miss.guards
        if len(self.guards) <= len(passed) or not isinstance(failed.expected, int):
            return False
        *mine, last = self.guards[: len(miss.guards)]
        same_path = all(
            isinstance(a.expected, int) and (a.where, a.expected) == (b.where, b.expected)
            for a, b in zip(mine, passed)
        )
        exact = abs(miss.observed) < 2**53 and isinstance(last.expected, int)
        return same_path and exact and last.where == failed.where and last.expected != miss.observed
