"""The program that decodes: a loop around the captured step, which also chooses the tokens."""

import collections
import dataclasses
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_bridge.capture.trace import ModelError, Trace
from torch_bridge.drivers.generation.forward import cached_forward
from torch_bridge.drivers.generation.scores import Progress
from torch_bridge.drivers.generation.shapes import Names
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import inputs_of
from torch_bridge.ops.context import Condition
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.template import Builder
from torch_bridge.stages.engine import MOST_KEYS, Engine
from torch_bridge.stages.program import Program
from torch_bridge.state.watch import Geometry
from torch_bridge.xla.mode import program_mode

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
    processors: Any


class Choice(NamedTuple):
    """How tokens are chosen, as far as that shapes the program."""

    processors: tuple[Any, ...]
    samples: bool


@dataclasses.dataclass
class _Captured:
    trace: Trace
    program: Program
    strays: Geometry
    loops: dict[Any, tuple[Any, list[Condition]]]


_captured: weakref.WeakKeyDictionary[Engine, collections.OrderedDict[Any, _Captured | None]]
_captured = weakref.WeakKeyDictionary()


class Loop:
    """Decodes from the arguments of `cached_forward` for one token, at one cache capacity."""

    def __init__(self, engine: Engine, arguments: dict[str, Any], names: Names) -> None:
        self._engine = engine
        with engine.lock, program_mode():
            self._frame, key = engine.frame(cached_forward, Arguments((), arguments))
            known = _captured.setdefault(engine, collections.OrderedDict())
            step = known.get(key)
            if key not in known or (step is not None and not step.strays.unchanged()):
                step = known[key] = self._capture(known.values())
                if len(known) > MOST_KEYS:
                    known.popitem(last=False)
        if step is None:
            raise Unfit
        self._step, self._frame.strays = step, step.trace.strays
        sources = {id(array): n for n, array in enumerate(self._frame.arguments.tensors)}
        self._token, self._mask, self._positions = (
            sources.get(id(arguments["inputs"].get(name))) for name in names
        )
        self._cached = sources[id(arguments["length"])]
        self._stored = [sources[id(array)] for pair in arguments["stored"] for array in pair]
        self._first = arguments["length"]

    def _capture(self, others: Any) -> _Captured | None:
        engine, frame = self._engine, self._frame
        try:
            trace = engine.capture(cached_forward, frame)
        except (Untraceable, ModelError):
            return None
        if trace.guesses or trace.writes or trace.effects:  # These need Python between steps.
            return None
        frame.strays = trace.strays
        sources = (node.meta["source"] for node in inputs_of(trace.graph))
        weights = set(filter(frame.is_state, sources))
        program = engine.compiler.program(trace.graph, frame.sharding_of, weights=weights)
        shared = (o.loops for o in others if o is not None and o.program is program)
        return _Captured(trace, program, Geometry(trace.strays), next(shared, {}))

    def run(self, choice: Choice, state: State, settings: Settings) -> tuple[State, Any]:
        """Take up to `settings.steps` steps. Gives the new state and the chosen tokens."""
        engine, program = self._engine, self._step.program
        placement = engine.store.placement
        with engine.lock, program_mode():
            everywhere = placement.argument_sharding(())
            layout = State(*[everywhere] * len(state))._replace(
                stored=[placement.argument_sharding(array.shape) for array in state.stored]
            )
            state = jax.tree.map(placement.lend, state, layout)
            # The frame's own cache is gone after the first run; the state has its successor.
            for source, array in zip(self._stored, state.stored):
                self._frame.arguments.tensors[source] = array
            arrays = zip(program.sources, self._frame.arrays(program, {}))
            stored = set(self._stored)
            fixed = [None if source in stored else array for source, array in arrays]
            operands = state, fixed, self._first, settings
            key = choice, settings.ends.shape, state.seen.shape
            if key not in self._step.loops:
                self._step.loops[key] = self._compile(choice, operands, layout, everywhere)
            executable, conditions = self._step.loops[key]
            state, tokens, count, status = executable(*operands)
            failed, observed = np.asarray(status.addressable_data(0)).tolist()
        if failed >= 0:
            raise conditions[int(failed)].failure(observed)
        return state, np.array(tokens.addressable_data(0))[: int(count.addressable_data(0))].T

    def _compile(self, choice: Choice, operands: Any, layout: State, everywhere: Any) -> Any:
        program = self._step.program
        invalid = "the probabilities of the next token hold NaN or infinity, or all are zero"
        conditions = [Condition(invalid, "sampling", None)]

        def decode(state: State, fixed: list[Any], first: Any, settings: Settings) -> Any:
            def choose(carry: Any) -> Any:
                state, tokens, count, status = carry
                state, valid = _choose(choice, state, settings)
                status = jnp.where(valid | (status[0] >= 0), status, 0)
                return state, tokens.at[count].set(state.token), count + 1, status

            def step(carry: Any) -> Any:
                key = jax.random.fold_in(key_from_seed(settings.seed), 2 * carry[0].length + 1)
                lowering = Lowering(program.target, key)
                state = self._forward(lowering, carry[0], fixed, first)
                conditions[1:] = [condition for condition, _, _ in lowering.conditions]
                status = lowering.status()
                if status is not None:
                    status = status.at[0].add(status[0] >= 0)
                return choose((state, *carry[1:3], carry[3] if status is None else status))

            def goes_on(carry: Any) -> Any:
                now, _, _, status = carry
                within = now.cached < state.cached + settings.steps
                return within & now.unfinished.any() & (status[0] < 0)

            tokens = jnp.zeros((MOST_STEPS + 1, len(state.token)), state.token.dtype)
            small = state._replace(stored=None), tokens, np.int32(0), jnp.array([-1, 0], float)
            begun, *rest = lax.cond(settings.begins, choose, lambda carry: carry, small)
            return lax.while_loop(goes_on, step, (begun._replace(stored=state.stored), *rest))

        shardings = [None if a is None else s for a, s in zip(operands[1], program.shardings)]
        jitted = jax.jit(
            decode,
            in_shardings=(layout, shardings, everywhere, everywhere),
            out_shardings=(layout, everywhere, everywhere, everywhere),
            donate_argnums=0,
        )
        compiler = self._engine.compiler
        options = compiler.xla_options(program.graph, in_place=True)
        return compiler.compile(jitted.lower(*operands), options), conditions

    def _forward(self, lowering: Lowering, state: State, fixed: list[Any], first: Any) -> State:
        """Show the model the newest token. `fixed` has the inputs as of `first` cached tokens."""
        program, trace = self._step.program, self._step.trace
        given = dict(zip(program.sources, fixed))
        given.update(zip(self._stored, state.stored))
        given.update({self._token: state.token[:, None], self._cached: state.cached})
        if self._positions in program.sources:
            given[self._positions] += state.cached - first
        if self._mask in program.sources:
            places = jnp.arange(given[self._mask].shape[-1])
            generated = (first <= places) & (places <= state.cached)
            given[self._mask] = jnp.where(generated, 1, given[self._mask])
        inputs = [given[node.meta["source"]] for node in inputs_of(program.graph)]
        outputs = lowering.run(program.graph, *inputs)
        results = [outputs[result.position] for result in trace.results]
        (_, fields), stored, _ = Builder(results, trace.code).build(trace.template)
        return state._replace(
            stored=[array for pair in stored for array in pair],
            cached=state.cached + 1,
            logits=fields["logits"],
        )


def _choose(choice: Choice, state: State, settings: Settings) -> tuple[State, Any]:
    """The state with a token chosen from its logits, and whether there was one to choose."""
    scores = state.logits[:, -1].astype(np.float32)
    for process, values in zip(choice.processors, settings.processors):
        scores = process(scores, Progress(state.length, state.seen), *values)
    valid: Any = True
    if choice.samples:
        key = jax.random.fold_in(key_from_seed(settings.seed), 2 * state.length)
        token = jax.random.categorical(key, scores)
        valid = (scores < np.inf).all() & (scores > -np.inf).any(1).all()
    else:
        token = jnp.argmax(scores, 1)
    token = jnp.where(state.unfinished | ~settings.pads, token, settings.pad).astype(
        state.token.dtype
    )
    return state._replace(
        length=state.length + 1,
        token=token,
        unfinished=state.unfinished & ~settings.ends[token],
        seen=state.seen.at[jnp.arange(len(token)), token].set(True, mode="drop"),
        scores=scores,
    ), valid
