"""Joins compiled calls to PyTorch's autograd.

A call runs the plain forward program until somebody calls backward() on one of its results. Only
from then on does it keep the values that the backward pass needs. So inference in grad mode costs
what it does under `no_grad`, and the first backward pass runs its forward pass once more. Calls in
training mode keep them at once if the model has had a backward pass, or returns a loss to `jit`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from torch_bridge.capture.backward import COTANGENT
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling import second_order, taps
from torch_bridge.drivers.calling.forward import Forward
from torch_bridge.drivers.calling.resident import Loop
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import inputs_of, outputs_of
from torch_bridge.passes import partition
from torch_bridge.passes.pipeline import IN_BACKWARD, before_partition
from torch_bridge.stages import Call, Core, Program, execute
from torch_bridge.stages.delivery import as_result
from torch_bridge.stages.trimming import trimmed
from torch_bridge.state.convert import CPU, to_torch
from torch_bridge.state.slot import torch_version
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.status import WrongGuess


class Gradients:
    """The programs that differentiate one trace, each made when it is first needed."""

    def __init__(self, core: Core, forward: Forward) -> None:
        trace = forward.trace
        assert trace.backward is not None
        self.forward, self.backward = forward, trace.backward
        self._kept: list[Any] = []
        self._keeping: Program | None = None
        self._backward: dict[Any, tuple[Program, list[Any]]] = {}
        outputs = outputs_of(trace.graph)
        self.has_loss = any(not outputs[at].meta["spec"].shape for at in self.backward.outputs)
        expects = core.is_differentiated or (core.is_in_place and self.has_loss)
        # A call that changes state cannot be repeated later.
        self.keeps_residuals = bool(trace.writes) or (expects and core.model.training)
        self.read = [node.meta["source"] for node in inputs_of(trace.graph)]

    def keeping(self, call: Call) -> Program:
        """The forward program that also returns the residuals."""
        if self._keeping is None:
            written = {write.source for write in self.forward.trace.writes}
            target = call.core.compiler.target()
            self.backward = before_partition(self.backward, target, call.core.options)
            self._kept = partition.residuals(self.backward, written)
            graph = partition.forward_graph(self.backward, self._kept)
            self._keeping = self.forward.program(call, graph, hoist=False)
        return self._keeping

    def residuals(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """The residuals among the outputs of `keeping`."""
        first = len(self.backward.forward)
        return outputs[first : first + len(self._kept)]

    def run(
        self, past: "_Past", given: dict[int, Any], wanted: Sequence[Any], whole: Collection[int],
        accumulates: bool,
    ) -> dict[Any, Any]:  # fmt: skip
        """The gradients of inputs by number, from those of outputs by position.

        Those of the outputs in `whole` include what the other outputs would add to them. If the
        pass `accumulates` into `.grad`, the weights' may be resident.
        """
        if self.backward.error is not None:
            raise self.backward.error
        call, residuals, compiler = past.call, past.residuals, past.call.core.compiler
        call.core.is_differentiated, loop = True, Loop.of(call.core)
        if residuals is None:
            self.keeps_residuals = True
            past.require_unchanged(self.read)
            residuals = past.residuals = self.residuals(self.forward.run(call, self.keeping(call)))
        key = tuple(given), tuple(wanted), frozenset(whole)
        if key not in self._backward:
            graph, numbers = partition.backward_graph(
                self.backward, self._kept, given, set(wanted), whole
            )
            made = compiler.computation(graph, added=IN_BACKWARD)
            inputs, placement = call.structs(made.inputs), call.core.placement
            layouts = tuple(call.slot(n).sharding if call.is_state(n) else None for n in numbers)

            def function(*given: Any) -> list[Any]:
                """A weight's gradient lies as the weight does."""
                pairs = zip(made(*given), layouts)
                return [x if at is None else placement.constrain(x, at) for x, at in pairs]

            program = Program(function, made.target, inputs, placement.whole, made.random)
            self._backward[key] = compiler.shared(program, made, layouts), numbers
        program, numbers = self._backward[key]
        past.require_unchanged(program.sources)
        extra = {(partition.RESIDUAL, n): array for n, array in enumerate(residuals)}
        extra.update({(COTANGENT, position): tensor for position, tensor in given.items()})
        try:
            outputs = execute(call, program, extra)
        except WrongGuess as miss:
            raise BridgeError(f"the backward pass failed at {miss.guards[-1].where}") from miss
        written = (write.source for write in self.forward.trace.writes)
        staying = loop.staying(past, numbers, written) if loop and accumulates else ()

        def gradient(number: Any, array: Any) -> torch.Tensor:
            if type(number) is not int:
                return trimmed(to_torch(array), call.true_shape(number[1]))
            tensor = call.tensor(number)
            if loop and number in staying:
                return loop.gradient(array, tensor, call.slot(number))
            return trimmed(to_torch(array, tensor.device), tensor.shape)

        return dict(zip(numbers, map(gradient, numbers, outputs)))


class _Past:
    """What one forward call leaves for its backward pass."""

    def __init__(self, gradients: Gradients, call: Call, residuals: Any, again: Any) -> None:
        self.gradients, self.call, self.residuals, self.again = gradients, call, residuals, again
        self._tensors = [*call.arguments.tensors, *call.scan.tensors, *call.strays]
        self.flows = taps.Flows()
        try:
            self._versions = [torch_private.version(tensor) for tensor in self._tensors]
        except (RuntimeError, AttributeError):
            self._versions = list(map(_version, self._tensors))

    def inputs(self) -> list[torch.Tensor]:
        return [self._tensors[number] for number in self.gradients.backward.inputs]

    def differentiate(
        self, given: dict[int, Any], wanted: Sequence[Any], whole: Collection[int] = (),
        accumulates: bool = False,
    ) -> dict[Any, Any]:  # fmt: skip
        """As `Gradients.run`, with a history if the caller has asked autograd for one."""
        if not all(map(torch_private.has_storage, given.values())):
            raise BridgeError(
                "batched gradients do not reach through a wrapped module. Leave out "
                "vectorize=True or is_grads_batched=True, or use torch.func.jacrev"
            )
        if any(type(n) is int and self._tensors[n].is_meta for n in wanted):
            raise BridgeError(
                "these parameters are only on the devices, so torch has no place for their "
                "gradients. Use train_step, freeze them with requires_grad_(False), or call "
                "write_back() before the forward call"
            )
        if torch.is_grad_enabled():
            self.require_unchanged(self.gradients.read)
            trace = self.gradients.forward.trace
            return second_order.gradients(self.call, trace, given, wanted, self.again)
        with self.call.core.lock, program_mode():
            return self.gradients.run(self, given, wanted, whole, accumulates)

    def require_unchanged(self, sources: Sequence[Any]) -> None:
        for source in sources:
            if type(source) is int and _version(self._tensors[source]) != self._versions[source]:
                slot = self.call.slot(source)
                name = slot.name or f"a tensor of shape {list(slot.tensor.shape)}"
                raise BridgeError(
                    f"{name}, which the gradient needs, has been modified by an inplace operation "
                    "since the forward call. Call backward() before changing it, or pass a clone"
                )


def _version(tensor: Any) -> int:
    return torch_version(tensor) if isinstance(tensor, torch.Tensor) else 0


class CompiledCall(torch.autograd.Function):
    """The autograd node of a call. Its results exist already; this only gives them a history."""

    @staticmethod
    def forward(ctx: Any, past: _Past, results: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.past = past
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        past = ctx.past
        if past is None:
            raise BridgeError(
                "trying to backward through the graph a second time; pass retain_graph=True to "
                "the first backward()"
            )
        backward = past.gradients.backward
        given = {p: tensor for p, tensor in zip(backward.outputs, cotangents) if tensor is not None}
        wanted = [n for n, needed in zip(backward.inputs, ctx.needs_input_grad[2:]) if needed]
        whole = past.flows.current().replaced if past.flows else ()
        accumulates = torch_private.is_whole_pass()
        gradients = (
            past.differentiate(given, wanted, whole, accumulates) if given and wanted else {}
        )
        if not torch_private.keeps_graph():
            ctx.past = None
        return None, None, *map(gradients.get, backward.inputs or [None])


def with_history(
    gradients: Gradients, call: Call, outputs: Sequence[Any], kept: bool, again: Any
) -> dict[int, torch.Tensor]:
    """The differentiable outputs by position, as tensors that lead back to the inputs."""
    backward = gradients.backward
    past = _Past(gradients, call, gradients.residuals(outputs) if kept else None, again)
    if loop := Loop.of(call.core):
        loop.note(past)
    # Beside a loss, a training loop seldom reads the logits.
    is_lazy = loop and loop.keeper and gradients.has_loss and call.core.model.training

    def result(position: int, device: torch.device) -> torch.Tensor:
        shape = call.true_shape(position) or outputs[position].shape
        if loop and is_lazy and device == CPU and math.prod(shape) > 1:
            return loop.result(outputs[position], shape)
        return as_result(call, outputs, position, device)

    results = list(map(result, backward.outputs, backward.devices))
    # Without inputs, forward itself has made a tensor that requires a gradient.
    inputs = past.inputs() or [torch.empty(0, requires_grad=True)]
    made = dict(zip(backward.outputs, CompiledCall.apply(past, results, *inputs)))
    return taps.tapped(backward, made) if backward.totals else made
