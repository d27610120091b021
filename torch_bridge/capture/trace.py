"""The entry to capture: one call in, one Trace out."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from torch_bridge.capture import backward, containment
from torch_bridge.capture.backward import Backward
from torch_bridge.capture.disguise import disguised
from torch_bridge.capture.inputs import Form
from torch_bridge.capture.interceptor import Interceptor
from torch_bridge.capture.interruption import is_in_users_code
from torch_bridge.capture.origin import origin
from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.results import Outputs, Result, Write
from torch_bridge.capture.tangents import TangentDispatcher
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.transforms import WrappedInputs, outside_transforms
from torch_bridge.capture.values import Evaluator, really
from torch_bridge.capture.witness import Witness
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError, BridgeIndexError, Untraceable
from torch_bridge.ir.graph import extract, has_condition
from torch_bridge.ir.sizes import Sizes
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.effects import Effect, Snapshot
from torch_bridge.signature.objects import MISSING, attributes, set_attribute
from torch_bridge.signature.surroundings import Surroundings
from torch_bridge.signature.template import Flattener, Template
from torch_bridge.xla import passing, signals

_active = contextvars.ContextVar("capturing", default=False)
is_capturing = _active.get


def draw_seed(generator: torch.Generator | None = None) -> np.ndarray:
    """Two uint32 words from torch's generator."""
    with really():
        words = torch.randint(2**32, (2,), generator=generator, device="cpu").tolist()
    return np.array(words, np.uint32)


# Records a backward pass of another kind, from the outputs that require a gradient, by position.
OwnBackward = Callable[[Tracer, "Trace", Mapping[int, torch.Tensor]], None]


@dataclasses.dataclass
class Request:
    """What to capture. Inputs are numbered: the arguments' tensors, then the surroundings'."""

    function: Callable[..., Any]
    arguments: Arguments
    surroundings: Surroundings
    model: torch.nn.Module  # Its submodules' names label the nodes.
    forms: Mapping[int, Form]  # Of each argument, and of the other inputs that look different.
    # `(number, tensor or array) -> its present value`. Without it, code cannot read values.
    value_of: Callable[[int, Any], torch.Tensor] | None
    seed: np.ndarray | None  # If the call has drawn one already.
    symbols: Any  # The `Symbols`, if sizes or numbers are symbolic.
    agreed: Callable[[np.ndarray], np.ndarray] = lambda seed: seed  # One seed for all processes.
    # By the place of its token, the name of the symbol that stands for an attribute.
    attributes: Mapping[int, str] = dataclasses.field(default_factory=dict)
    backward: OwnBackward | None = None


@dataclasses.dataclass
class Trace:
    """A captured call. A placeholder's source is the number of an input."""

    graph: fx.Graph
    template: Template  # Of the returned value, over `results`.
    results: list[Result]
    code: list[Any]  # The functions and modules that templates mention.
    # Values are templates. Objects are numbered: the arguments', then the surroundings'.
    effects: list[Effect]
    writes: list[Write]
    strays: list[torch.Tensor]  # Inputs that the surroundings do not reach, numbered after theirs.
    guesses: list[str]  # The lines whose values the graph is specialised to.
    reads_storage: bool
    backward: Backward | None
    # The arguments that the model was shown in another dtype than they came in.
    retyped: dict[int, torch.dtype] = dataclasses.field(default_factory=dict)
    sizes: Sizes | None = None  # If it serves more than one size of an axis, or value of a number.


class ModelError(Exception):
    """The model's own code, or an operator at `where`, raised the `__cause__` during capture."""

    def __init__(self, where: str | None) -> None:
        super().__init__(where)
        self.where = where

    def located(self, error: BaseException | None = None) -> BaseException:
        """An operator's error as ours, with the user's line. The model's own errors are kept."""
        error = error or self.__cause__ or self
        kind = {RuntimeError: BridgeError, IndexError: BridgeIndexError}.get(type(error))  # type: ignore[arg-type]
        if self.where is None:
            return error
        if kind is None:
            error.add_note(f"at {self.where}")
            return error
        ours = kind(f"{error}, at {self.where}")
        ours.__cause__ = error
        return ours


def capture(request: Request) -> Trace:
    """Trace a call, with its backward pass if grad mode is on. Python objects end as they began."""
    names = {id(module): name for name, module in request.model.named_modules()}
    real: list[Any] = []
    witness = Witness(request.surroundings, request.arguments)
    with passing.captures, containment.generators_restored(witness) as state:

        def seed() -> np.ndarray:
            following = torch.Generator().set_state(state)
            return request.agreed(draw_seed(following)) if request.seed is None else request.seed

        def value_of(number: int) -> torch.Tensor:
            assert request.value_of is not None
            given = request.arguments.tensors
            return request.value_of(number, (given if number < len(given) else real[0])[number])

        evaluate = Evaluator(value_of if request.value_of else None, seed)
        here = functools.partial(origin, _record.__code__, names)
        recorder = Recorder(evaluate, here, request.symbols)
        if recorder.pads:
            request.symbols.shape_env.where = lambda: here()["where"]
        token = _active.set(True)
        grad = torch.is_grad_enabled()
        try:
            with (
                containment.shape_errors_unlogged(),
                containment.saved_tensor_hooks_lifted(),
                request.symbols.tracing() if request.symbols else contextlib.nullcontext(),
                _with_symbolic_attributes(request),
                witness,
                # Dynamo would mark each frame that it meets under our modes as never to compile.
                torch.compiler.set_stance("force_eager"),
                torch.inference_mode(False),
                torch.set_grad_enabled(grad),
                signals.attempt(is_in_users_code) as attempt,
            ):
                trace = _record(request, recorder, real, witness)
        finally:
            _active.reset(token)
            torch.clear_autocast_cache()
    containment.mend_escaped_tensors(recorder)
    containment.require_no_seed_of_its_own(recorder, witness)
    containment.require_hidden_state_unchanged(request.surroundings, witness)
    if attempt.is_stopped:
        signals.give_way()
        return capture(request)
    witness.require_all_seen()
    return trace


@contextlib.contextmanager
def _with_symbolic_attributes(request: Request) -> Iterator[None]:
    """They are put back as the call's own assignments are, unless another thread has set them."""
    around, changed = request.surroundings, []
    try:
        for place, name in request.attributes.items():
            owner, (label, value) = around.numbers[place], around.tokens[place]
            symbol = disguised(request.symbols.sizes[name])
            changed.append((owner, label, symbol, attributes(owner).get(label, value.value)))
            set_attribute(owner, label, symbol)
        yield
    finally:
        for owner, label, symbol, before in changed:
            if attributes(owner).get(label) is symbol:
                set_attribute(owner, label, before)


def _record(request: Request, recorder: Recorder, real: list[Any], witness: Witness) -> Trace:
    surroundings = request.surroundings
    first_autograd_node = torch_private.next_node_number()
    inputs = WrappedInputs(recorder, len(request.arguments.tensors), surroundings, request.forms)
    real.append(inputs.real)
    grad = torch.is_grad_enabled()
    tracer = TangentDispatcher(recorder, inputs)
    interceptor = Interceptor(tracer)
    numbers = disguised(request.symbols.sizes) if recorder.pads else None
    args, kwargs, objects = request.arguments.rebuild(inputs.arguments, numbers)
    watched = objects + surroundings.objects
    snapshot = Snapshot(watched, surroundings.global_names, witness.claims(objects))
    try:
        with recorder.fake_mode, tracer, interceptor:
            try:
                returned = request.function(*args, **kwargs)
            except BridgeError:
                raise
            except Exception as error:
                if interceptor.refusal is not None:  # A library has made its own error of it.
                    raise interceptor.refusal from None
                in_operator = tracer.failed_at is not None and tracer.failed_at[0] is error
                raise ModelError(tracer.failed_at[1] if in_operator else None) from error  # type: ignore[index]
            if torch.is_grad_enabled() != grad:
                raise Untraceable("the call leaves grad mode changed")
            if interceptor.refusal is not None:
                raise interceptor.refusal
            with torch_private.no_function_modes():
                trace, outputs = _finish(tracer, returned, watched, snapshot)
            if outputs.differentiable or request.backward:
                interceptor.in_backward, recorder.is_limited = True, False
                claims = witness.claims(objects)
                after_forward = Snapshot(watched, surroundings.global_names, claims)
                if request.backward:
                    request.backward(tracer, trace, outputs.differentiable)
                else:
                    training = request.model.training
                    trace.backward = _record_backward(
                        tracer, outputs, first_autograd_node, training
                    )
                if after_forward.changes():
                    raise Untraceable("a backward hook or function changes Python objects")
            trace.strays = inputs.real[inputs.first_stray :]
            trace.reads_storage = tracer.reads_storage
            return trace
    finally:
        snapshot.restore()
        tracer.failed_at = None


def _finish(
    tracer: Tracer, returned: Any, watched: list[Any], snapshot: Snapshot
) -> tuple[Trace, Outputs]:
    recorder = tracer.recorder
    known = {id(value): number for number, value in enumerate(watched)}
    flat = Flattener(known, torch.Tensor, recorder.symbols.expression if recorder.pads else None)
    effects = [
        effect if effect.value is MISSING else effect._replace(value=flat.describe(effect.value))
        for effect in snapshot.changes()
    ]
    stored = len(flat.tensors)
    template = flat.describe(returned)
    flat.require_transparent()
    tensors = [outside_transforms(tensor) for tensor in flat.tensors]
    for tensor in (*tensors, *tracer.inputs.arguments):
        recorder.require_no_attributes(tensor)
    outputs = Outputs(tracer, len(tracer.inputs.arguments))
    results = outputs.results(tensors, stored)
    writes = outputs.writes()
    graph = extract(recorder.graph, outputs.nodes, filter(has_condition, recorder.graph.nodes))
    guesses = list(recorder.guesses)
    return Trace(
        graph, template, results, flat.code, effects, writes, [], guesses, False, None
    ), outputs


def _record_backward(
    tracer: Tracer, outputs: Outputs, first_autograd_node: int, training: bool
) -> Backward:
    recorder, inputs = tracer.recorder, tracer.inputs
    recorder.origin = functools.partial(recorder.origin, repeats={})
    last = next(iter(reversed(recorder.graph.nodes)))
    writes = [len(cell.regions) for cell in inputs.cells.values()]
    gradients: dict[int, fx.Node] = {}
    totals: dict[int, fx.Node] = {}
    failure = None
    try:
        gradients, totals = backward.record(tracer, outputs.differentiable, first_autograd_node)
    except Exception as error:  # It matters only if someone calls backward().
        if training and isinstance(error, Untraceable):
            raise
        failure = BridgeError(f"the backward pass failed: {type(error).__name__}: {error}")
    if writes != [len(cell.regions) for cell in inputs.cells.values()][: len(writes)]:
        raise Untraceable("the backward pass changes state, as checkpointed batch norm does")
    positions = list(outputs.differentiable)
    leaves = sorted({*inputs.leaves, *gradients})
    devices = [tensor.device for tensor in outputs.differentiable.values()]
    return Backward(
        recorder.graph, outputs.nodes, last.next, positions, devices, gradients, totals, leaves,
        failure,
    )  # fmt: skip
