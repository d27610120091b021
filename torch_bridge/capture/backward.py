"""Extends a captured forward pass by the backward pass that PyTorch's autograd runs for it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable

COTANGENT = "cotangent"


@dataclasses.dataclass
class Backward:
    """Forward and backward in one graph, with a (COTANGENT, output) input for each of `outputs`."""

    graph: fx.Graph
    forward: list[fx.Node]  # The forward graph's outputs, as nodes of this one.
    boundary: fx.Node  # The first node that is not part of the forward pass.
    outputs: list[int]  # The forward outputs that require a gradient.
    devices: list[torch.device]  # Theirs.
    gradients: dict[int, fx.Node]  # By the number of the input.
    # The whole gradients of the outputs that other outputs are computed from, by position, the last
    # first. Their meta says if the output is a "leaf", and if forward has "hooked" its gradient.
    totals: dict[int, fx.Node]
    inputs: list[int]  # The inputs that require a gradient.
    error: Exception | None = None  # What eager PyTorch would raise in backward().
    more: list[fx.Node] = dataclasses.field(
        default_factory=list
    )  # A driver's, of the forward pass.


def nodes_under(outputs: Sequence[torch.Tensor]) -> Iterator[Any]:
    """The nodes of autograd's graph."""
    seen: set[Any] = {output.grad_fn for output in outputs} - {None}
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        following = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= following
        pending += following


def leaves_under(outputs: Sequence[torch.Tensor], first: int) -> list[Any] | None:
    """The leaves of autograd's graph, or None if it has a node with a number below `first`."""
    leaves = []
    for node in nodes_under(outputs):
        if hasattr(node, "variable"):
            leaves.append(node)
        elif torch_private.node_number(node)() < first:
            return None
    return leaves


def record(
    tracer: Tracer, outputs: dict[int, torch.Tensor], first: int
) -> tuple[dict[int, fx.Node], dict[int, fx.Node]]:
    """Run autograd from the outputs, by position. `first` numbers the call's first node.

    Gives the `gradients` and the `totals` of a Backward.
    """
    recorder, inputs = tracer.recorder, tracer.inputs
    cotangents = []
    for position, output in outputs.items():
        blank = recorder.blank(output.shape, None, output.dtype, output.device)
        cotangents.append(recorder.bind(blank, recorder.placeholder((COTANGENT, position), blank)))
    found: list[tuple[torch.Tensor, torch.Tensor]] = []
    hooks = [_divert(node, found) for node in real_leaves(tracer, list(outputs.values()), first)]
    totals: dict[int, fx.Node] = {}

    def note_total(position: int, marks: dict[str, bool], gradient: torch.Tensor | None) -> None:
        if gradient is not None and (node := recorder.node(gradient)).op != "placeholder":
            totals[position] = node
            node.meta.update(marks)

    with torch_private.no_function_modes():
        for position, output in outputs.items():
            is_new_leaf = output.is_leaf and inputs.number(output) is None
            marks = {"leaf": is_new_leaf, "hooked": bool(torch_private.gradient_hooks(output))}
            hooks.append(output.register_hook(functools.partial(note_total, position, marks)))
    try:
        with torch.autograd.set_multithreading_enabled(False), torch_private.no_autocast():
            # The public entry would hide the interceptor from recomputed, checkpointed code.
            torch_private.run_backward(
                tuple(outputs.values()), tuple(cotangents), False, False, (),
                allow_unreachable=True, accumulate_grad=True,
            )  # fmt: skip
    finally:
        for hook in hooks:
            hook.remove()
    gradients = {number: leaf.grad for number, leaf in inputs.leaves.items()}
    for real, gradient in found:
        number = inputs.number(real)
        assert number is not None
        earlier = gradients.get(number)
        gradients[number] = gradient if earlier is None else earlier + gradient
    return {n: recorder.node(grad) for n, grad in gradients.items() if grad is not None}, totals


def real_leaves(tracer: Tracer, outputs: Sequence[torch.Tensor], first: int) -> set[Any]:
    """`Function.apply` is no torch function, so parameters reach it without their stand-ins."""
    if (leaves := leaves_under(outputs, first)) is None:
        raise Untraceable("an autograd.Function takes a tensor computed before the call")
    return {leaf for leaf in leaves if not tracer.inputs.is_traced(leaf.variable)}


def require_reached_through_stand_ins(
    tracer: Tracer, outputs: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor]
) -> None:
    """For `torch.autograd.grad` inside a call, which would miss what reaches a real parameter."""
    real = {id(leaf.variable) for leaf in real_leaves(tracer, outputs, 0)}
    if not real.isdisjoint(map(id, inputs)):
        raise Untraceable("torch.autograd.grad asks for a parameter of an autograd.Function")


def _divert(accumulator: Any, found: list[Any]) -> Any:
    with torch_private.no_function_modes():
        if torch_private.gradient_hooks(accumulator.variable):
            raise Untraceable("an autograd.Function takes a parameter that has a gradient hook")

    def take(gradients: tuple[Any, ...]) -> tuple[None]:
        if gradients[0] is not None:
            found.append((accumulator.variable, gradients[0]))
        return (None,)

    return accumulator.register_prehook(take)
