"""An operator's forward pass, shared with its gradient so that a kernel does not run twice."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import fx

from torch_bridge.ir.graph import pullback
from torch_bridge.ops.arrays import cast
from torch_bridge.ops.fused_attention import fused_attention
from torch_bridge.ops.registry import Context, apply_rule, rule
from torch_bridge.xla.status import Status


def differentiated(graph: fx.Graph) -> dict[fx.Node, Any]:
    """Each fused attention with its gradient's node."""
    found = {}
    for node in graph.find_nodes(op="call_function", target=fused_attention):
        for user in node.all_input_nodes[0].users:
            is_twin = user.target is pullback and user.args[:2] == (node.target, node.args)
            if is_twin and node < user and user.meta.get("stream") == node.meta.get("stream"):
                found[node] = user
    return found


def linearize(
    call: Callable[[Any, Status], Any], args: Any, wanted: Sequence[int], status: Status
) -> tuple[Any, Any]:
    """`call(args, status)`, and the function from its gradient to those of the `wanted` arrays."""
    leaves, structure = jax.tree.flatten(args)
    inner = status.inner()

    def forward(*chosen: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(wanted, chosen))
        return call(jax.tree.unflatten(structure, given.values()), inner), inner.array()

    result, pull_back, report = jax.vjp(forward, *map(leaves.__getitem__, wanted), has_aux=True)
    status.include(report)
    return result, pull_back


def _parts(
    ctx: Context, out: Any, operator: Any, args: Any, wanted: Sequence[int], status: Status
) -> tuple[Array, Any, list[int]]:
    """The result, its pullback, and which leaves of that are worth keeping. A mask's are not."""

    def call(args: Any, status: Status) -> Array:
        inner = dataclasses.replace(ctx, out=out, status=status)
        return cast(apply_rule(operator, inner, args, {}), out.dtype)

    result, pull_back = linearize(call, args, wanted, status)
    given = set(map(id, jax.tree.leaves(args)))
    places = [
        place
        for place, leaf in enumerate(jax.tree.leaves(pull_back))
        if id(leaf) not in given and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        if 1 < jnp.size(leaf) <= 2 * result.size  # A kernel may have padded it.
    ]
    return result, pull_back, places


def keeping(ctx: Context, operator: Any, args: Any, wanted: Sequence[int]) -> list[Array]:
    """An operator's result, and then arrays for `pullback_with`, which may be in another loop."""
    result, pull_back, places = _parts(ctx, ctx.out[0], operator, args, wanted, ctx.status)
    return [result, *map(jax.tree.leaves(pull_back).__getitem__, places)]


def pullback_with(
    ctx: Context, operator: Any, args: Any, kept: Any, cotangent: Array, wanted: Sequence[int]
) -> list[Array]:
    """A `pullback` whose forward pass is traced for its form, and dropped where `kept` serves."""
    out = jax.ShapeDtypeStruct(cotangent.shape, cotangent.dtype)
    _, pull_back, places = _parts(ctx, out, operator, args, wanted, ctx.status.unread())
    leaves, structure = jax.tree.flatten(pull_back)
    leaves = dict(enumerate(leaves)) | dict(zip(places, kept, strict=True))  # type: ignore[assignment]
    return list(jax.tree.unflatten(structure, leaves.values())(cotangent))  # type: ignore[attr-defined]


rule(keeping)(keeping)
rule(pullback_with)(pullback_with)
