"""The forward programs of a traced call: what they are donated, and how they run."""

from typing import Any

import jax
from torch import fx

from torch_bridge.capture.trace import Trace
from torch_bridge.ir.graph import inputs_of
from torch_bridge.passes.pipeline import IN_FORWARD
from torch_bridge.signature.arguments import Donated
from torch_bridge.signature.template import TENSOR
from torch_bridge.stages import Call, Donation, Program, execute
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.xla.status import Status


class Forward:
    """Makes and runs the programs whose first outputs are those of one trace."""

    def __init__(self, call: Call, trace: Trace) -> None:
        self.trace = trace
        self._given_up = {
            template[1]
            for name, _, template in call.arguments.leaves()
            if type(template) is tuple and template[0] == TENSOR
            if call.core.options.donates(name + 2 if isinstance(name, int) else -1, str(name))
            or type(call.arguments.kwargs.get(str(name))) is Donated
        }

    def program(self, call: Call, graph: fx.Graph, hoist: bool) -> Program:
        """A program that is donated what it changes, and what the user asked for."""
        core, store, writes = call.core, call.core.store, self.trace.writes
        used = {node.meta["source"] for node in inputs_of(graph)}
        written = {write.source for write in writes}
        asked = {
            id(tensor)
            for position, kind in enumerate((PARAMS, BUFFERS))
            if core.options.donates(position, kind)
            for tensor in store.tensors(kind).values()
        }
        state = {n: id(call.slot(n).tensor) for n in used | written if call.is_state(n)}
        store.refuse_double_donation(asked | {state[n] for n in written & state.keys()})
        # State that the user donates and the call does not change survives as an output.
        through = sorted(n for n in state.keys() - written if state[n] in asked)
        weights = state.keys() - written - set(through) if hoist else ()
        computation = core.compiler.computation(graph, weights, added=IN_FORWARD)

        def function(given: dict[Any, Any], key: Any, status: Status) -> list[Any]:
            return [*computation(given, key, status), *(given[number] for number in through)]

        donations = [
            *(Donation(w.source, w.position, rolls_back=not w.patches) for w in writes),
            *(Donation(number, at) for at, number in enumerate(through, -len(through))),
            *map(Donation, sorted(self._given_up & used - written)),
        ]
        specs = computation.inputs | {d.source: call.spec(d.source) for d in donations}
        program = Program(
            function, computation.target, call.structs(specs), core.placement.whole,
            computation.random, donations, in_place=any(write.patches for write in writes),
        )  # fmt: skip
        return core.compiler.shared(program, computation)

    def run(self, call: Call, program: Program, write_back: bool = False) -> list[Any]:
        """The outputs of such a program, whose new state is adopted."""
        given_up = self._given_up
        if given_up:  # A tensor stays the user's, and a run that may be repeated needs its inputs.
            tensors, repeats = call.arguments.tensors, bool(self.trace.guesses)
            given_up = {n for n in given_up if isinstance(tensors[n], jax.Array) and not repeats}
        writes, ahead = self.trace.writes, call.arguments.from_jax
        outputs = execute(call, program, {}, given_up, writes, lambda _: write_back, ahead=ahead)
        call.measure(outputs)
        return outputs
