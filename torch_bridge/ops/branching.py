"""Branches and loops: two operators of our own that hold graphs, and their rules."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch_bridge.ir.graph import inputs_of, outputs_of
from torch_bridge.ops.context import Condition, Context
from torch_bridge.ops.registry import rule

Tensors = Sequence[torch.Tensor]


def _interpret(graph: fx.Graph, inputs: Tensors) -> list[torch.Tensor]:
    values: dict[fx.Node, Any] = dict(zip(inputs_of(graph), inputs))
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return [values[node] for node in outputs_of(graph)]


def branch(which: torch.Tensor, graphs: Sequence[fx.Graph], inputs: Sequence[Tensors]) -> Tensors:
    """The results of the second graph if `which` is true, else of the first, each on its inputs."""
    return _interpret(graphs[bool(which)], inputs[bool(which)])


def loop(go: torch.Tensor, body: fx.Graph, state: Tensors, constants: Tensors) -> Tensors:
    """Repeat `go, *state = body(*state, *constants)` while `go` is true."""
    while go:
        go, *state = _interpret(body, [*state, *constants])
    return state


@dataclasses.dataclass
class _Inner:
    """Carries the conditions that inner graphs report out of JAX's control flow, as a status.

    A status is the number of the first condition that failed, or -1, and the value that it saw.
    """

    ctx: Context
    conditions: list[Condition] = dataclasses.field(default_factory=list)

    @staticmethod
    def fine() -> tuple[Array, Array]:
        return jnp.asarray(-1, np.int32), jnp.zeros((), int)

    def run(self, graph: fx.Graph, inputs: Sequence[Array]) -> tuple[list[Array], Any]:
        reported, (number, seen) = self.ctx.conditions, self.fine()
        before = len(reported)
        results = self.ctx.lower(graph, *inputs)
        while len(reported) > before:
            condition, ok, value = reported.pop()
            number = jnp.where(ok, number, np.int32(len(self.conditions)))
            seen = jnp.where(ok, seen, jnp.real(value).astype(seen.dtype))
            self.conditions.append(condition)
        return results, (number, seen)

    def report(self, number: Array, seen: Array) -> None:
        self.ctx.conditions += [(c, number != i, seen) for i, c in enumerate(self.conditions)]


@rule(branch)
def _branch(ctx: Context, which: Array, graphs: Any, inputs: Any) -> list[Array]:
    inner = _Inner(ctx)
    results, status = lax.cond(
        which.reshape(()).astype(bool),
        lambda: inner.run(graphs[1], inputs[1]),
        lambda: inner.run(graphs[0], inputs[0]),
    )
    inner.report(*status)
    return results


@rule(loop)
def _loop(ctx: Context, go: Array, body: fx.Graph, state: Any, constants: Any) -> list[Array]:
    inner = _Inner(ctx)

    def step(carry: Any) -> Any:
        (go, *state), status = inner.run(body, [*carry[1], *constants])
        return go & (status[0] < 0), state, status

    _, state, status = lax.while_loop(lambda carry: carry[0], step, (go, state, inner.fine()))
    inner.report(*status)
    return state
