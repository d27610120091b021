"""A queue as one program, which is donated what it changes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torch_bridge.capture.counts import is_ordinary
from torch_bridge.drivers.calling import segments
from torch_bridge.drivers.calling.resident.queue import Queue
from torch_bridge.drivers.calling.steps import members
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, Core, Donation, Program, Variant, execute, trace
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.xla.status import Status

Commit = Callable[[dict[int, Any]], None]  # Takes the new arrays by place.


def call_for(core: Core, queue: Queue, wanted: Sequence[int]) -> Call:
    """Its floats are symbols from the start, since a step size changes with every step."""
    plan = queue.plan(wanted)
    own, refusal = segments.core_for(core, plan, [("the optimizer", 1)] * len(plan.entries), [])
    if refusal is not None:
        raise refusal
    own.model.training = False
    given = Arguments((), {"tensors": queue.arrays, "numbers": queue.numbers})
    call = Call(own, segments.run_steps, given)
    call.finds_symbols, call.loose = False, ()
    for at in sorted(queue.varying):
        if is_ordinary(queue.numbers[at]):
            name = call.varying.numbers[at] = f"number {at} of the optimizer's operators"
            call.varying.point[name] = queue.numbers[at]
    return call


class Update(Variant):
    """One trace of a queue, with a program for each set of changes that are wanted."""

    has_other_way = True

    def __init__(self, call: Call) -> None:
        super().__init__(trace(call, has_values=False, recovers=True))
        self.overlap = None  # Each value is an array of its own.
        self._programs: dict[Any, Program] = {}

    def _positions(self, wanted: Sequence[int]) -> dict[int, int]:
        """By place, the output of the trace."""
        made = (place for place in wanted if place >= 0)
        found = {place: result.position for place, result in zip(made, self.trace.results)}
        return found | {~w.source: w.position for w in self.trace.writes if ~w.source in wanted}

    def program(self, call: Call, queue: Queue, wanted: dict[int, Any]) -> Program:
        """Compiled."""
        core, layouts = call.core, queue.shardings
        key = tuple(wanted), tuple(layouts.values())
        if key not in self._programs:
            computation = core.compiler.computation(self.trace.graph)
            positions, constrain = self._positions(wanted), core.placement.constrain  # type: ignore[arg-type]

            def function(given: dict[Any, Any], key: Any, status: Status) -> list[Any]:
                outputs = computation(given, key, status)
                return [constrain(outputs[at], layouts[place]) for place, at in positions.items()]

            donations = [Donation(~place, at) for at, place in enumerate(positions) if place < 0]
            specs = computation.inputs | {d.source: call.spec(d.source) for d in donations}
            structs = {
                source: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layouts[~source])
                if type(source) is int
                else x
                for source, x in call.structs(specs).items()
            }
            self._programs[key] = Program(
                function, computation.target, structs, core.placement.whole, False, donations,
                name="update",
            )  # fmt: skip
        core.compiler.executable(self._programs[key])
        return self._programs[key]

    def run(self, call: Call, program: Program, wanted: Any, commit: Commit, undo: Commit) -> None:
        """The host does not wait for it."""
        places = list(self._positions(wanted))

        def adopt(outputs: Any, ok: bool) -> None:
            if ok:
                commit(dict(zip(places, outputs)))
            else:
                undo({~source: outputs[d.position] for source, d in program.replaced.items()})

        outputs = execute(
            call, program, {}, range(call.given), also=adopt, ahead=True, precious=True
        )
        if not program.replaced:
            adopt(outputs, True)


def on_the_host(core: Core, queue: Queue, wanted: Sequence[int]) -> dict[int, Any]:
    """The new arrays by place, as PyTorch computes them."""
    inputs = list(map(copy_to_torch, queue.arrays))
    made: list[torch.Tensor] = []
    for step, places, which in queue.entries:
        given = [made[place] if place >= 0 else inputs[~place] for place in places]
        made += members(step(given, [queue.numbers[at] for at in which]))
    return {
        place: core.placement.own(made[place] if place >= 0 else inputs[~place], layout)
        for place in wanted
        for layout in [queue.shardings[place]]
    }
