"""Joins compiled calls to PyTorch's autograd.

A call runs the plain forward program until somebody calls backward() on one of its results. Only
from then on does it keep the values that the backward pass needs. So inference in grad mode costs
what it does under `no_grad`, and the first backward pass runs its forward pass once more.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_bridge.capture.backward import COTANGENT
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling import second_order
from torch_bridge.errors import BridgeError
from torch_bridge.passes import partition
from torch_bridge.signature.arguments import modes
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.program import Program
from torch_bridge.state.convert import CPU, to_torch
from torch_bridge.state.slot import torch_version
from torch_bridge.xla.mode import program_mode

if TYPE_CHECKING:
    from torch_bridge.drivers.calling.variant import Variant


class Gradients:
    """The programs that differentiate one variant, each made when it is first needed."""

    def __init__(self, variant: "Variant") -> None:
        trace = variant.trace
        assert trace.backward is not None
        self._variant, self.trace, self.backward = variant, trace, trace.backward
        self._written = {write.source for write in trace.writes}
        self._kept: list[Any] = []
        self._forward: Program | None = None
        self._backward: dict[Any, tuple[Program, list[Any]]] = {}
        # A call that changes state cannot be repeated later.
        self.keeps_residuals = bool(trace.writes)
        self.read = [n.meta["source"] for n in trace.graph.nodes if n.op == "placeholder"]

    def forward(self, frame: Frame) -> Program:
        """The forward program that also returns the residuals."""
        if self._forward is None:
            self._kept = partition.residuals(self.backward, self._written)
            graph = partition.forward_graph(self.backward, self._kept)
            self._forward = self._variant.make_program(frame, graph, hoist=False)
        return self._variant.compiler.ready(self._forward)

    def residuals(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """The residuals among the outputs of `forward`."""
        first = len(self.backward.forward)
        return outputs[first : first + len(self._kept)]

    def run(self, call: "_Call", given: dict[int, Any], wanted: Sequence[Any]) -> dict[Any, Any]:
        """The gradients of inputs by number, from those of outputs by position."""
        if self.backward.error is not None:
            raise self.backward.error
        frame, variant = call.frame, self._variant
        residuals = call.residuals
        if residuals is None:
            self.keeps_residuals = True
            call.require_unchanged(self.read)
            residuals = self.residuals(variant.execute(frame, self.forward(frame)))
        key = tuple(given), tuple(wanted)
        if key not in self._backward:
            graph, numbers = partition.backward_graph(self.backward, self._kept, given, set(wanted))
            self._backward[key] = variant.compiler.program(graph, frame.sharding_of), numbers
        program, numbers = self._backward[key]
        call.require_unchanged(program.sources)
        extra = {(partition.RESIDUAL, n): array for n, array in enumerate(residuals)}
        extra.update({(COTANGENT, position): tensor for position, tensor in given.items()})
        outputs, failure = variant.compiler.ready(program).run(frame.arrays(program, extra))
        if failure is not None:
            condition = program.conditions[failure[0]]
            raise BridgeError(f"the backward pass failed at {condition.where}: {condition.message}")
        devices = (frame.tensor(n).device if type(n) is int else CPU for n in numbers)
        return dict(zip(numbers, map(to_torch, outputs, devices)))


class _Call:
    """What one forward call leaves for its backward pass."""

    def __init__(self, gradients: Gradients, frame: Frame, residuals: Any, lock: Any) -> None:
        self.gradients, self.frame, self.residuals, self.lock = gradients, frame, residuals, lock
        self._tensors = [*frame.arguments.tensors, *frame.scan.tensors, *frame.strays]
        self.modes = modes()
        # By position, the results that other results are computed from.
        self.intermediates: dict[int, weakref.ref[torch.Tensor]] = {}
        try:
            self._versions = [torch_private.version(tensor) for tensor in self._tensors]
        except (RuntimeError, AttributeError):
            self._versions = list(map(_version, self._tensors))

    def inputs(self) -> list[torch.Tensor]:
        return [self._tensors[number] for number in self.gradients.backward.inputs]

    def differentiate(self, given: dict[int, Any], wanted: list[int], node: Any) -> dict[Any, Any]:
        """As `Gradients.run`, with what the caller has asked of autograd besides."""
        retained = self._retained(given, node)
        if torch.is_grad_enabled():
            self.require_unchanged(self.gradients.read)
            trace = self.gradients.trace
            return second_order.gradients(self.frame, trace, self.modes, given, wanted, retained)
        totals = [(partition.TOTAL, position) for position in retained]
        with self.lock, program_mode():
            gradients = self.gradients.run(self, given, [*wanted, *totals])
        for position, result in retained.items():
            if (rest := gradients.get((partition.TOTAL, position))) is not None:
                # Autograd has stored what reached the result from outside the call.
                rest = rest.to(result.device) - given.get(position, 0)
                result.grad = rest if result.grad is None else result.grad + rest
        return gradients

    def _retained(self, given: dict[int, Any], node: Any) -> dict[int, torch.Tensor]:
        """The intermediate results that keep their gradient."""
        retained = {}
        for position, reference in self.intermediates.items():
            result = reference()
            if result is None or result.grad_fn is not node or given.keys() == {position}:
                continue
            if torch_private.gradient_hooks(result):
                raise BridgeError(
                    "a result of the call has a gradient hook, which would miss what comes from "
                    "the call's other results. Use retain_grad(), or register the hook inside "
                    "forward or a forward hook"
                )
            if result.retains_grad:
                retained[position] = result
        return retained

    def require_unchanged(self, sources: Sequence[Any]) -> None:
        for source in sources:
            if type(source) is int and _version(self._tensors[source]) != self._versions[source]:
                tensor = self._tensors[source]
                name = (
                    self.frame.store.slot(tensor).name or f"a tensor of shape {list(tensor.shape)}"
                )
                raise BridgeError(
                    f"{name}, which the gradient needs, has been modified by an inplace operation "
                    "since the forward call. Call backward() before changing it, or pass a clone"
                )


def _version(tensor: Any) -> int:
    return torch_version(tensor) if isinstance(tensor, torch.Tensor) else 0


class CompiledCall(torch.autograd.Function):
    """The autograd node of a call. Its results exist already; this only gives them a history."""

    @staticmethod
    def forward(ctx: Any, call: _Call, results: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        call = ctx.call
        if call is None:
            raise BridgeError(
                "trying to backward through the graph a second time; pass retain_graph=True to "
                "the first backward()"
            )
        backward = call.gradients.backward
        given = {p: tensor for p, tensor in zip(backward.outputs, cotangents) if tensor is not None}
        wanted = [n for n, needed in zip(backward.inputs, ctx.needs_input_grad[2:]) if needed]
        if not all(map(torch_private.has_storage, given.values())):
            raise BridgeError(
                "batched gradients do not reach through a wrapped module. Leave out "
                "vectorize=True or is_grads_batched=True, or use torch.func.jacrev"
            )
        gradients = call.differentiate(given, wanted, ctx) if given else {}
        if not torch_private.keeps_graph():
            ctx.call = None
        return None, None, *map(gradients.get, backward.inputs)


def with_history(
    gradients: Gradients, frame: Frame, outputs: Sequence[Any], kept: bool, lock: Any
) -> dict[int, torch.Tensor]:
    """The differentiable outputs by position, as tensors that lead back to the inputs."""
    backward = gradients.backward
    call = _Call(gradients, frame, gradients.residuals(outputs) if kept else None, lock)
    results = [
        to_torch(outputs[p], device) for p, device in zip(backward.outputs, backward.devices)
    ]
    made = dict(zip(backward.outputs, CompiledCall.apply(call, results, *call.inputs())))
    call.intermediates = {position: weakref.ref(made[position]) for position in backward.totals}
    return made
