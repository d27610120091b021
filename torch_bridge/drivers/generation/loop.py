"""The program that decodes: a loop around the captured step, which also chooses the tokens."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_bridge.drivers.generation.forward import cached_forward
from torch_bridge.drivers.generation.scores import choose
from torch_bridge.drivers.generation.shapes import Names
from torch_bridge.drivers.generation.step import Step
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ops.lowering import key_from_seed
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, Core, Donation, Program, execute
from torch_bridge.state.placement import Placement
from torch_bridge.xla import passing
from torch_bridge.xla.status import Condition, Status

_INVALID = "the probabilities of the next token hold NaN or infinity, or all are zero"
MOST_STEPS = 32  # In one run, so that an interrupt is not kept waiting.


class Unfit(Exception):
    """This call cannot take the present way of decoding. It has at most read the prompt."""


class State(NamedTuple):
    """What one step hands to the next. All of it is donated."""

    stored: Any  # The keys and values.
    cached: Any  # How many tokens they hold.
    length: Any  # How long the sequences are, with `token`.
    token: Any  # The newest token, which the model has yet to see.
    unfinished: Any
    seen: Any
    logits: Any  # What `token` was chosen from, before the processors and after them.
    scores: Any


class Settings(NamedTuple):
    """What stays the same during a run."""

    steps: Any
    begins: Any  # Whether a first token has to be chosen from the logits of the prompt.
    seed: Any
    ends: Any  # A mask of the end tokens.
    pad: Any
    pads: Any  # Whether finished sequences get `pad`.
    chain: Any


class _Places(NamedTuple):
    """The numbers of the arguments that change from step to step."""

    token: int | None
    mask: int | None
    positions: int | None
    cached: int
    stored: tuple[int, ...]


class Loop:
    """Decodes from the arguments of `cached_forward` for one token, at one cache capacity."""

    def __init__(self, core: Core, arguments: dict[str, Any], names: Names) -> None:
        with core.locked():
            self._call = call = Call(core, cached_forward, Arguments((), arguments))
            call.loose = ()
            try:
                self._step: Step = Step.serve(call, lambda step: step)
            except Untraceable:
                raise Unfit from None
        self.random = self._step.computation.random
        sources = {id(array): number for number, array in enumerate(call.arguments.tensors)}
        token, mask, positions = (sources.get(id(arguments["inputs"].get(name))) for name in names)
        stored = tuple(sources[id(array)] for pair in arguments["stored"] for array in pair)
        self._places = _Places(token, mask, positions, sources[id(arguments["length"])], stored)

    def run(self, state: State, settings: Settings) -> tuple[State, Any]:
        """Take up to `settings.steps` steps. Gives the new state and the chosen tokens."""
        call, lend = self._call, self._call.core.placement.lend
        with call.core.locked():
            program = self.program(state, settings)
            with passing.permitted(call.core.lock, bool):
                call.core.compiler.executable(program)
            state = jax.tree.map(lambda x, to: lend(x, to.sharding), state, program.inputs[State])
            state, tokens, count = execute(call, program, {State: state, Settings: settings})
            return state, np.array(tokens)[: int(count)].T

    def program(self, state: State, settings: Settings) -> Program:
        """The loop. The caller has locked the core."""
        call, step, places = self._call, self._step, self._places
        key = state.seen.shape
        if key not in step.programs:
            whole = call.core.placement.whole
            own = {number: call.spec(number) for number in (places.cached, *places.stored)}
            inputs = call.structs(step.computation.inputs | own)
            small = jax.eval_shape(lambda *trees: trees, state._replace(stored=None), settings)
            small = jax.tree.map(lambda struct: struct.update(sharding=whole), small)
            inputs[State] = small[0]._replace(stored=[inputs.pop(n) for n in places.stored])
            inputs[Settings] = small[1]
            forward = functools.partial(_forward, step, places)
            program = Program(
                functools.partial(_decode, forward, call.core.placement),
                step.computation.target, inputs, whole, donations=[Donation(State, 0)],
                in_place=True, name="decode",
            )  # fmt: skip
            step.programs[key] = call.core.compiler.shared(program, step.computation, key, places)
        return step.programs[key]


def _decode(forward: Any, placement: Placement, given: Any, _: Any, status: Status) -> list[Any]:
    """The state after a run, the tokens that it chose, and their number."""
    state, settings = given[State], given[Settings]

    def advance(state: State, tokens: Any, count: Any, inner: Status) -> Any:
        state, valid = _choose(state, settings)
        inner.require(Condition(_INVALID, "sampling", BridgeError), valid)
        return state, tokens.at[count].set(state.token), count + 1, inner.array()

    def step(carry: Any) -> Any:
        (now, tokens, count, _), inner = carry, status.inner()
        key = jax.random.fold_in(key_from_seed(settings.seed), 2 * now.length + 1)
        return advance(forward(now, given, key, inner), tokens, count, inner)

    def goes_on(carry: Any) -> Any:
        now, _, _, code = carry
        return (now.cached < state.cached + settings.steps) & now.unfinished.any() & (code[0] < 0)

    tokens = jnp.zeros((MOST_STEPS + 1, len(state.token)), state.token.dtype)
    small = state._replace(stored=None), tokens, np.int32(0)
    begun, *rest = lax.cond(
        settings.begins,
        lambda: advance(*small, status.inner()),
        lambda: (*small, status.inner().array()),
    )
    last, *chosen, code = lax.while_loop(
        goes_on, step, (begun._replace(stored=state.stored), *rest)
    )
    status.include(code)
    return [last, *placement.constrain(chosen, placement.whole)]


def _forward(
    step: Step, places: _Places, state: State, fixed: Any, key: Any, status: Status
) -> State:
    """Show the model the newest token. `fixed` has the inputs of the run's first step."""
    given, first = fixed | dict(zip(places.stored, state.stored)), fixed[places.cached]
    given.update({places.token: state.token[:, None], places.cached: state.cached})
    if places.positions in fixed:
        given[places.positions] += state.cached - first
    if places.mask in fixed:
        positions = jnp.arange(given[places.mask].shape[-1])
        generated = (first <= positions) & (positions <= state.cached)
        given[places.mask] = jnp.where(generated, 1, given[places.mask])
    (_, fields), stored, _ = step(given, key, status)
    return state._replace(
        stored=[array for pair in stored for array in pair],
        cached=state.cached + 1,
        logits=fields["logits"],
    )


def _choose(state: State, settings: Settings) -> tuple[State, Any]:
    """The state with a token chosen from its logits, and whether there was one to choose."""
    key = jax.random.fold_in(key_from_seed(settings.seed), 2 * state.length)
    token, scores, valid = choose(
        settings.chain, state.logits[:, -1], key, state.length, state.seen
    )
    token = jnp.where(state.unfinished | ~settings.pads, token, settings.pad).astype(
        state.token.dtype
    )
    return state._replace(
        length=state.length + 1,
        token=token,
        unfinished=state.unfinished & ~settings.ends[token],
        seen=state.seen.at[jnp.arange(len(token)), token].set(True, mode="drop"),
        scores=scores,
    ), valid.all()
