"""Walks a graph and calls the rules. Traced metadata decides each result's dtype, here alone."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from torch import fx

from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.dtypes import SATURATES_AT, jax_dtype
from torch_bridge.ir.graph import SYMBOLIC, Spec, inputs_of, is_random
from torch_bridge.ops.arrays import cast
from torch_bridge.ops.host import run_on_host
from torch_bridge.ops.layouts import constrained
from torch_bridge.ops.linearized import differentiated, linearize
from torch_bridge.ops.registry import Context, apply_rule
from torch_bridge.ops.scanning import looked_up
from torch_bridge.targets import Target
from torch_bridge.xla.status import Condition, Status

_TURNS = 2**31 - 1  # A stream that no node has.


@dataclasses.dataclass
class Lowering:
    """Evaluates graphs in JAX.

    `key` is needed if the graph is random. `dimension` turns a symbolic size of torch into JAX's.
    """

    target: Target
    key: Any = None
    dimension: Callable[[Any], Any] | None = None

    def run(self, graph: fx.Graph, inputs: Any, status: Status, turn: Any = None) -> list[Any]:
        """The graph's results, for `inputs[source]`. The rules report to `status`.

        A loop's body draws other random numbers on each `turn`.
        """
        if turn is not None and self.key is not None and is_random(graph):
            key = jax.random.fold_in(jax.random.fold_in(self.key, _TURNS), turn)
            return dataclasses.replace(self, key=key).run(graph, inputs, status)
        values = {
            node: _cast(inputs[node.meta["source"]], self._struct(node.meta["spec"]))
            for node in inputs_of(graph)
        }

        def look_up(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                return values[argument]
            if isinstance(argument, (list, tuple)):
                return [look_up(item) for item in argument]
            if isinstance(argument, dict):
                return {name: look_up(item) for name, item in argument.items()}
            symbolic = isinstance(argument, SYMBOLIC)
            return self.dimension(argument) if symbolic and self.dimension else argument

        twins, pull_backs = differentiated(graph), {}
        for node in graph.nodes:
            stream = node.meta.get("stream")
            if isinstance(stream, tuple):  # The first input of a scan's body counts the rounds.
                stream = looked_up(stream, inputs[0])
            if node.op == "output":
                return look_up(node.args[0])
            if node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            elif node in twins:
                call = functools.partial(self._call, node, stream, {})
                found = linearize(call, look_up(node.args), twins[node].args[4], status)
                values[node], pull_backs[twins[node]] = found
            elif node in pull_backs:
                values[node] = list(pull_backs[node](*look_up(node.args[3])))
            elif node.op == "call_function":
                kwargs, args = look_up(node.kwargs), look_up(node.args)
                values[node] = self._call(node, stream, kwargs, args, status)
            if node.op == "call_function" and "layout" in node.meta:
                values[node] = constrained(self.target, values[node], node.meta["layout"])
        raise AssertionError("the graph has no output node")

    def _struct(self, spec: Any) -> Any:
        if not isinstance(spec, Spec):
            return spec and [self._struct(item) for item in spec]
        if self.dimension is None:
            return _struct(spec.shape, jax_dtype(spec.dtype))
        shape = [size if isinstance(size, int) else self.dimension(size) for size in spec.shape]
        return jax.ShapeDtypeStruct(shape, jax_dtype(spec.dtype))

    def _call(self, node: fx.Node, stream: Any, kwargs: Any, args: Any, status: Status) -> Any:
        meta = node.meta
        out = self._struct(meta["spec"])
        where, reported = meta.get("where", ""), len(status.conditions)
        key = functools.partial(self._key, stream)
        ctx = Context(self.target, out, where, status, key, self.run)
        scope = meta.get("scope")
        try:
            with jax.named_scope(scope) if scope else contextlib.nullcontext():
                if meta.get("host"):
                    result = run_on_host(ctx, node, args, kwargs)
                else:
                    result = apply_rule(node.target, ctx, args, kwargs)
                if meta.get("guess") and len(status.conditions) == reported:
                    raise ValueError("its shape depends on values, but it set no guard")
                return _cast(_restate(ctx, result, out) if self.dimension else result, out)
        except BridgeError:
            raise
        except Exception as error:
            raise Untraceable(f"the rule for {node.target} failed at {where}: {error}") from error

    def _key(self, stream: Any) -> jax.Array:
        if stream is None or self.key is None:
            raise ValueError("it draws random numbers and has no key")
        return jax.random.fold_in(self.key, stream)


def _restate(ctx: Context, value: Any, out: Any) -> Any:
    """Give symbolic sizes PyTorch's form: JAX cannot see that n // 2 // 2 is n // 4."""
    if not isinstance(out, jax.ShapeDtypeStruct):
        return out and [_restate(ctx, *pair) for pair in zip(value, out, strict=True)]
    if not isinstance(value, jax.Array) or value.ndim != out.ndim or value.shape == out.shape:
        return value
    gaps = [wanted - size for size, wanted in zip(value.shape, out.shape)]
    if any(isinstance(gap, int) and gap for gap in gaps):
        return value
    fault = Condition("a rule's result has another shape than PyTorch's", ctx.where, BridgeError)
    ctx.status.require(fault, jnp.all(jnp.array([*map(jnp.asarray, gaps)]) == 0))
    return jax.lax.pad(value, jnp.zeros((), value.dtype), [(0, gap, 0) for gap in gaps])


@functools.lru_cache(maxsize=4096)
def _struct(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _cast(value: Any, out: Any) -> Any:
    if not isinstance(out, jax.ShapeDtypeStruct):
        return out and [_cast(*pair) for pair in zip(value, out, strict=True)]
    if not isinstance(value, jax.Array):
        value = jnp.asarray(value, out.dtype)
    if value.shape != out.shape:
        raise ValueError(f"it gave the shape {value.shape} where PyTorch gives {out.shape}")
    if value.dtype == out.dtype and not value.weak_type:
        return value
    if jnp.iscomplexobj(value) and out.dtype.kind not in "cb":
        value = value.real
    if out.dtype in SATURATES_AT:
        return cast(value, out.dtype)
    return jax.lax.convert_element_type(value, out.dtype)


def key_from_seed(seed: Any) -> jax.Array:
    """The key of a call, from two uint32 words."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")
