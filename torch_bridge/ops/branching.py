"""Branches and loops: two operators of our own that hold graphs, and their rules."""

from collections.abc import Sequence
from typing import Any

import torch
from jax import Array, lax
from torch import fx

from torch_bridge.ir.graph import interpret
from torch_bridge.ops.registry import Context, rule

Tensors = Sequence[torch.Tensor]


def branch(which: torch.Tensor, graphs: Sequence[fx.Graph], inputs: Sequence[Tensors]) -> Tensors:
    """The results of the second graph if `which` is true, else of the first, each on its inputs."""
    return interpret(graphs[bool(which)], inputs[bool(which)])


def loop(go: torch.Tensor, body: fx.Graph, state: Tensors, constants: Tensors) -> Tensors:
    """Repeat `go, *state = body(*state, *constants)` while `go` is true."""
    while go:
        go, *state = interpret(body, [*state, *constants])
    return state


def _run(ctx: Context, graph: fx.Graph, inputs: Sequence[Array]) -> tuple[list[Array], Array]:
    status = ctx.status.inner()
    return ctx.lower(graph, inputs, status), status.array()


@rule(branch)
def _branch(ctx: Context, which: Array, graphs: Any, inputs: Any) -> list[Array]:
    results, status = lax.cond(
        which.reshape(()).astype(bool),
        lambda: _run(ctx, graphs[1], inputs[1]),
        lambda: _run(ctx, graphs[0], inputs[0]),
    )
    ctx.status.include(status)
    return results


@rule(loop)
def _loop(ctx: Context, go: Array, body: fx.Graph, state: Any, constants: Any) -> list[Array]:
    def step(carry: Any) -> Any:
        (go, *state), status = _run(ctx, body, [*carry[1], *constants])
        return go & (status[0] < 0), state, status

    start = go, state, ctx.status.inner().array()
    _, state, status = lax.while_loop(lambda carry: carry[0], step, start)
    ctx.status.include(status)
    return state
