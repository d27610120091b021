"""Branches and loops: operators of our own that hold graphs, and their rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import interpret
from torch_bridge.ops.registry import Context, rule
from torch_bridge.xla.loops import models_loop
from torch_bridge.xla.varying import vary, varying

Tensors = Sequence[torch.Tensor]
KEPT_STATES = 16  # By `unwind`, whose time is then about n log n up to 2**15 turns.


def branch(which: torch.Tensor, graphs: Sequence[fx.Graph], inputs: Sequence[Tensors]) -> Tensors:
    """The results of the second graph if `which` is true, else of the first, each on its inputs."""
    return interpret(graphs[bool(which)], inputs[bool(which)])


def loop(go: torch.Tensor, body: fx.Graph, state: Tensors, constants: Tensors) -> Tensors:
    """Repeat `go, *state = body(*state, *constants)` while `go`. Gives the state, and the turns."""
    turns = torch.zeros((), dtype=torch.int32, device=go.device)
    while go:
        go, *state = interpret(body, [*state, *constants])
        turns += 1
    return [*state, turns]


def unwind(
    turns: torch.Tensor, graphs: Sequence[fx.Graph], starts: Sequence[Tensors],
    constants: Sequence[Tensors],
) -> Tensors:  # fmt: skip
    """Take a loop's turns from the last to the first. Each argument is a pair: forward, backward.

    The first graph gives the next state. The second is `back = body(*back, *state, *constants)`.
    """
    states, back = [starts[0]], starts[1]
    while len(states) < turns:
        states.append(interpret(graphs[0], [*states[-1], *constants[0]]))
    for state in reversed(states[: int(turns)]):
        back = interpret(graphs[1], [*back, *state, *constants[1]])
    return back


def fold(
    body: fx.Graph, state: Tensors, rows: Tensors, constants: Tensors, reverse: bool, live: Any
) -> Tensors:
    """Repeat `*state, *results = body(*state, *row, *constants)` for each row of the `rows`.

    It gives the last state, and the results stacked. A turn that is not `live` keeps the state, and
    its results may be anything.
    """
    count, turns = len(state), {}
    for turn in range(len(rows[0]))[:: -1 if reverse else 1]:
        if live is None or live[turn]:
            found = interpret(body, [*state, *(x[turn] for x in rows), *constants])
            state, turns[turn] = found[:count], found[count:]
    filled = (turns.get(turn, found[count:]) for turn in range(len(rows[0])))
    return [*state, *map(torch.stack, zip(*filled))]


def slot(first: torch.Tensor) -> torch.Tensor:
    """An input of a body while that is traced. In the body's own graph it is a placeholder."""
    return first


HOLDERS = branch, loop, unwind, fold


class _Runner:
    """Lowers graphs. In a caller's `shard_map`, what they give varies as any of `inputs` does."""

    def __init__(self, ctx: Context, *inputs: Any) -> None:
        self._ctx, self._axes = ctx, varying(jax.tree.leaves(inputs))

    def typed(self, values: Any) -> Any:
        return jax.tree.map(lambda x: vary(jnp.asarray(x), self._axes), values)

    def fresh(self) -> Array:
        """A status in which all holds."""
        return self.typed(self._ctx.status.inner().array())

    def __call__(self, graph: fx.Graph, inputs: Any, turn: Any = None) -> tuple[list[Array], Array]:
        status = self._ctx.status.inner()
        results = self._ctx.lower(graph, inputs, status, turn)
        return self.typed((results, status.array()))

    def unchecked(self, graph: fx.Graph, inputs: Any, turn: Any) -> list[Array]:
        return self.typed(self._ctx.lower(graph, inputs, self._ctx.status.unread(), turn))


@rule(branch)
def _branch(ctx: Context, which: Array, graphs: Any, inputs: Any) -> list[Array]:
    run = _Runner(ctx, which, inputs)
    results, status = lax.cond(
        which.reshape(()).astype(bool),
        lambda: run(graphs[1], inputs[1]),
        lambda: run(graphs[0], inputs[0]),
    )
    ctx.status.include(status)
    return results


@rule(loop)
def _loop(ctx: Context, go: Array, body: fx.Graph, state: Any, constants: Any) -> list[Array]:
    run = _Runner(ctx, go, state, constants)

    def step(carry: Any) -> Any:
        _, state, turn, _ = carry
        (go, *state), status = run(body, [*state, *constants], turn)
        return go & (status[0] < 0), state, turn + 1, status

    start = run.typed((go, state, np.int32(0), run.fresh()))
    with models_loop():
        _, state, turns, status = lax.while_loop(lambda carry: carry[0], step, start)
    ctx.status.include(status)
    return [*state, turns]


@rule(unwind)
def _unwind(ctx: Context, turns: Array, graphs: Any, starts: Any, constants: Any) -> list[Array]:
    """The number of turns has no bound, so a stack keeps a few states and the rest are redone."""
    run = _Runner(ctx, turns, starts, constants)

    def entry(stacks: Any, top: Array) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, top, keepdims=False), stacks)

    def forward(turn: Array, state: Any) -> list[Array]:
        return run.unchecked(graphs[0], [*state, *constants[0]], turn)

    def backward(carry: Any) -> Any:
        turn, top, stacks, back = carry

        def push(carry: Any) -> Any:
            top, stacks = carry
            place, state = entry(stacks, top)
            gap, free = turn - place, KEPT_STATES - 1 - top
            end = place + jnp.where(gap <= free, 1, jnp.where(free == 1, gap, (gap + 1) // 2))
            later = end, lax.fori_loop(place, end, forward, state)
            return top + 1, jax.tree.map(
                lambda stack, x: lax.dynamic_update_index_in_dim(stack, x, top + 1, 0),
                stacks,
                later,
            )

        top, stacks = lax.while_loop(lambda c: entry(c[1][0], c[0]) < turn, push, (top, stacks))
        back = run.unchecked(graphs[1], [*back, *entry(stacks[1], top), *constants[1]], turn)
        return turn - 1, top - 1, stacks, back

    stacks = jax.tree.map(lambda x: lax.broadcast(x, (KEPT_STATES,)), (np.int32(0), starts[0]))
    start = run.typed((turns - 1, np.int32(0), stacks, starts[1]))
    with models_loop():
        return lax.while_loop(lambda carry: carry[0] >= 0, backward, start)[3]


@rule(fold)
def _fold(
    ctx: Context, body: fx.Graph, state: Any, rows: Any, constants: Any, reverse: bool, live: Any
) -> list[Array]:
    run, count = _Runner(ctx, state, rows, constants), len(state)

    def step(carry: Any, given: Any) -> Any:
        (state, earlier), (turn, row, is_live) = carry, given

        def taken() -> Any:
            return run(body, [*state, *row, *constants], turn)

        def skipped() -> Any:
            blanks = [jnp.zeros(out.shape[1:], out.dtype) for out in ctx.out[count:]]
            return run.typed([*state, *blanks]), earlier

        results, status = taken() if live is None else lax.cond(is_live, taken, skipped)
        return (results[:count], jnp.where(earlier[0] < 0, status, earlier)), results[count:]

    turns = lax.iota(np.int32, rows[0].shape[0])
    start = run.typed(state), run.fresh()
    with models_loop():
        (last, status), stacks = lax.scan(step, start, (turns, rows, live), reverse=reverse)
    ctx.status.include(status)
    return [*last, *stacks]


@rule(slot)
def _slot(ctx: Context, first: Array) -> Array:
    raise Untraceable(
        f"a tensor leaves the body of the loop at {ctx.where} other than as its result. Return it"
    )
