"""Records `scan`, `map` and `while_loop` as nodes that hold their body as a graph.

The gradient is a loop in the other direction, whose body runs the forward body again and then
PyTorch's backward pass of it. A body that no one graph can stand for is unrolled instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.capture.blocks import (
    Block,
    Cut,
    blank_for,
    emit,
    gradients,
    resumed,
    slot_for,
    zeros_for,
)
from torch_bridge.capture.transforms import are_active
from torch_bridge.compat import torch_higher_order
from torch_bridge.compat.torch_private import pytree
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import spec_of
from torch_bridge.ir.schemas import map_tensors, tensors_in
from torch_bridge.ops.branching import fold, loop, unwind

Function = Callable[..., Any]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@dataclasses.dataclass
class _Body:
    """One traced turn, from `state` and `rows` to `after` and the other `results`."""

    block: Block
    state: list[Tensor]
    rows: list[Tensor]
    leaves: list[Tensor]  # For the outer tensors that it uses and that require a gradient.
    after: list[Tensor]
    results: list[Tensor]
    reverse: bool = False

    def graph(self, outputs: list[Tensor]) -> tuple[fx.Graph, list[fx.Node]]:
        nodes = self.block.recorder.nodes
        return self.block.graph(nodes(outputs), nodes([*self.state, *self.rows]))

    def backward(
        self, of_state: Sequence[Any], of_results: Sequence[Any]
    ) -> tuple["_Body", list[Tensor], list[Tensor]]:
        """The turn's backward pass, its first state, and the stacks that it reads after our inputs.

        Its state is the gradients of our state, and then the sums for the outer tensors.
        `of_results` may go on with the gradients of the states that all turns began with.
        """
        recorder, block = self.block.recorder, self.block.continued()
        moving = [at for at, x in enumerate(self.state) if x.requires_grad]
        start = [
            zeros_for(self.state[at]) if of_state[at] is None else of_state[at] for at in moving
        ]
        start += map(zeros_for, self.leaves)
        pairs = zip([*self.results, *self.state], of_results)
        given = [(x, stack) for x, stack in pairs if x.requires_grad and stack is not None]
        firsts = [*start, *(stack[0] for _, stack in given)]
        slots = [slot_for(recorder, x).requires_grad_(torch.is_grad_enabled()) for x in firsts]
        carried, parts = slots[: len(start)], slots[len(start) :]
        outputs = [*(self.after[at] for at in moving), *(x for x, _ in given)]
        leaves = [*(self.state[at] for at in moving), *self.leaves]
        leaves += [x for x in self.rows if x.requires_grad]
        found = gradients(block, outputs, [*carried[: len(moving)], *parts], leaves)
        with block.recording():
            for at in range(len(moving), len(start)):
                found[at] = carried[at] + found[at]
        rows = [*self.state, *self.rows, *parts]
        after, results = found[: len(start)], found[len(start) :]
        back = _Body(block, carried, rows, self.leaves, after, results, not self.reverse)
        return back, start, [stack for _, stack in given]

    def spread(self, found: Sequence[Tensor]) -> list[Tensor | None]:
        """The results of the backward loop, as the gradients of state, outer tensors and rows."""
        given = iter(found)
        inputs = *self.state, *self.leaves, *self.rows
        return [next(given) if x.requires_grad else None for x in inputs]


def _fold(body: _Body, state: Any, outer: Any, rows: Any) -> tuple[Tensor, ...]:
    """The last state and the stacked results."""
    others = [*outer, *rows]
    keeps = torch.is_grad_enabled() and any(x.requires_grad for x in (*state, *others))
    others = [x.clone() for x in others] if keeps else others  # The model may write to them later.
    return _Fold.apply(body, keeps, *state, *others)[: len(state) + len(body.results)]


class _Fold(torch.autograd.Function):
    """It keeps only the state of each turn. Its gradient is another, so it has one of any order."""

    @staticmethod
    def forward(ctx: Any, body: _Body, keeps: bool, *tensors: Tensor) -> Any:
        recorder, count = body.block.recorder, len(body.state)
        state, rows = list(tensors[:count]), list(tensors[count + len(body.leaves) :])
        stacked = [*body.results, *(body.state if keeps else ())]
        graph, constants = body.graph([*body.after, *stacked])
        blanks = [blank_for(recorder, x) for x in state]
        blanks += [blank_for(recorder, x, rows[0].shape[0]) for x in stacked]
        args = graph, recorder.nodes(state), recorder.nodes(rows), constants, body.reverse, None
        outputs = emit(recorder, fold, args, blanks, [body.block])
        ctx.body, ctx.outer, ctx.rows = body, tensors[count : count + len(body.leaves)], rows
        ctx.save_for_backward(*outputs[count + len(body.results) :])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        body, history, count = ctx.body, ctx.saved_tensors, len(ctx.body.state)
        back, start, stacks = body.backward(cotangents[:count], cotangents[count:])
        found = _fold(back, start, ctx.outer, [*history, *ctx.rows, *stacks])
        return None, None, *body.spread(found)


class _Loop(torch.autograd.Function):
    """The body's one other result says whether to go on."""

    @staticmethod
    def forward(ctx: Any, body: _Body, go: fx.Node, *tensors: Tensor) -> Any:
        recorder, state = body.block.recorder, list(tensors[: len(body.state)])
        graph, constants = body.graph([*body.results, *body.after])
        blanks = [blank_for(recorder, x) for x in state]
        blanks.append(recorder.blank((), None, torch.int32, state[0].device))
        ctx.body, ctx.start = body, recorder.nodes(state)
        *last, turns = emit(recorder, loop, (go, graph, ctx.start, constants), blanks, [body.block])
        ctx.turns, ctx.where = recorder.node(turns), recorder.here["where"]
        return tuple(last)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise Untraceable(f"create_graph=True reaches the while_loop at {ctx.where}")
        body, recorder = ctx.body, ctx.body.block.recorder
        back, start, _ = body.backward(cotangents, ())
        again = dataclasses.replace(body, block=body.block.continued())
        graphs, constants = zip(again.graph(body.after), back.graph(back.after))
        args = ctx.turns, list(graphs), [ctx.start, recorder.nodes(start)], list(constants)
        blanks = [blank_for(recorder, x) for x in start]
        return None, None, *body.spread(emit(recorder, unwind, args, blanks, [back.block]))


def _traced(
    interceptor: Any, function: Function, state: Sequence[Tensor], rows: Sequence[Tensor]
) -> tuple[_Body | None, list[Tensor], list[Any], Any]:
    """The body if it can be one graph, its outer tensors, and the leaves and layout that it gives.

    The function takes the state and a row of each, and its result starts with the next state.
    """
    cut, block, grad = Cut(interceptor), Block(interceptor.tracer.recorder), torch.is_grad_enabled()
    own = cut.slots(state, [grad and _is_inexact(x) for x in state])
    parts = cut.slots([x[0] for x in rows], [grad and x.requires_grad for x in rows])
    leaves, layout = cut.trace(block, function, *own, *parts)
    after, results = leaves[: len(state)], tensors_in(leaves[len(state) :])
    fixed = spec_of(after) == spec_of(own) and cut.serves([block], [*after, *results])
    body = _Body(block, own, parts, cut.leaves, after, results) if fixed else None
    return body, cut.outer, leaves, layout


def folded(
    interceptor: Any, function: Function, state: Sequence[Tensor], rows: Sequence[Tensor]
) -> Any:
    """The function's result, with the last state and then the other tensors of all turns."""
    count, length = len(state), rows[0].shape[0]
    if not are_active() and all(x.shape[0] == length for x in rows):
        body, outer, leaves, layout = _traced(interceptor, function, state, rows)
        if body is not None:
            outputs = iter(_fold(body, state, outer, rows))
            leaves = [next(outputs) if isinstance(x, Tensor) else x for x in leaves]
            return pytree.tree_unflatten(leaves, layout)
    turns = []
    with resumed(interceptor):
        for turn in range(length):
            leaves, layout = pytree.tree_flatten(function(*state, *(x[turn] for x in rows)))
            state = leaves[:count]
            turns.append(leaves[count:])
        stacks = [torch.stack(xs) if isinstance(xs[0], Tensor) else xs[0] for xs in zip(*turns)]
    return pytree.tree_unflatten([*state, *stacks], layout)


def scan(interceptor: Any, step: Function, state: Any, rows: Any, additional_inputs: Any) -> Any:
    """torch's `scan`, which has put the axis first and flipped it if asked to."""
    return folded(interceptor, lambda *xs: step(*xs, *additional_inputs), state, rows)


def map_rows(interceptor: Any, function: Function, rows: Any, extra: Any, **_: Any) -> Any:
    """torch's `map`."""
    return folded(interceptor, lambda *xs: function(*xs, *extra), (), rows)


def associative_scan(interceptor: Any, combine: Function, rows: Any, additional_inputs: Any) -> Any:
    """The pointwise form. Like JAX's own, it is a tree of logarithmic depth."""
    with resumed(interceptor):
        return torch_higher_order.scan_by_halves(combine, rows, 0, additional_inputs)


def while_loop(
    interceptor: Any, test: Function, step: Function, state: Any, extra: Any, **_: Any
) -> Any:
    """torch's `while_loop`. The result has the layout of the body's."""
    recorder = interceptor.tracer.recorder
    layouts = []

    def turn(*given: Any) -> list[Any]:
        after, layout = pytree.tree_flatten(step(*given, *extra))
        layouts.append(layout)
        return [*after, test(*after, *extra)]

    with resumed(interceptor):
        go = test(*state, *extra)
    if all(isinstance(x, Tensor) for x in (go, *state)) and not are_active():
        body, outer, _leaves, _layout = _traced(interceptor, turn, state, ())
        if body is not None and spec_of(body.results) == [spec_of(go)]:
            last = _Loop.apply(body, recorder.node(go), *state, *outer)
            return pytree.tree_unflatten(last, layouts[0])
    with resumed(interceptor):
        state = map_tensors(torch.clone, state)
        while go:
            *state, go = turn(*state)
    if not layouts:
        Cut(interceptor).trace(Block(recorder), turn, *state)
    return pytree.tree_unflatten(state, layouts[0])
