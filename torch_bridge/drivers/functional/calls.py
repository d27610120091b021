"""The three ways to call a module from JAX."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.extend
import torch

from torch_bridge.compat import torch_private
from torch_bridge.drivers.functional import pure, state
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.engine import Engine, Method
from torch_bridge.state.store import BUFFERS, PARAMS

Arrays = dict[str, jax.Array]


def to_jax(
    model: torch.nn.Module, **options: Any
) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """A module as a pure function: `apply, params, buffers = to_jax(model)`.

    `out, buffers = apply(params, buffers, *args, rng=key, **kwargs)` composes with `jax.jit`,
    `grad`, `vmap`, `scan`, `checkpoint` and `shard_map`. Its gradients are PyTorch's own.

    `params` and `buffers` are copies, with a tied tensor once, under its first name. `buffers` also
    has the other tensors that the model keeps, so that none becomes a constant of a program.

    Args:
        model: A module or a `JittableModule`. Its mode and attributes are read at each trace.
        **options: Those of `JittableModule`, such as `checks=False`.
    """
    from torch_bridge.module import JittableModule

    if options or not isinstance(model, JittableModule):
        model = JittableModule(model, **options)
    engine, store = model._engine, model._engine.store

    def copy_of(name: str, tensor: torch.Tensor) -> jax.Array:
        slot = store.slot(tensor)
        if slot.ahead or store.placement.mesh is not None:
            return state.current(store, tensor).copy()
        return state.to_array(tensor, name)

    with engine.lock:
        others = state.unregistered(engine.frame("forward", Arguments((), {}))[0])
        owners = {kind: store.slots(kind) for kind in (PARAMS, BUFFERS)}
        params = {name: copy_of(name, slot.tensor) for name, slot in owners[PARAMS].items()}
        buffers = {name: copy_of(name, slot.tensor) for name, slot in owners[BUFFERS].items()}
        buffers |= {name: copy_of(name, tensor) for name, tensor in others.items()}

    def apply(
        params: Arrays, buffers: Arrays, /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> tuple[Any, Arrays]:
        """The model's output on this state, and the buffers as the call leaves them."""
        with engine.lock:
            weights, kept = store.tensors(PARAMS), store.tensors(BUFFERS)
            if others:
                kept |= state.unregistered(engine.frame("forward", Arguments((), {}))[0])
        given = [
            (tensors[name], array)
            for tensors, arrays, kind in ((kept, buffers, BUFFERS), (weights, params, PARAMS))
            for name, array in state.by_tensor(tensors, arrays, kind, kind == PARAMS).items()
        ]
        output, changed = pure.call(engine, "forward", given, args, kwargs, rng)
        returned = {id(kept[name]) for name in buffers}
        for name, tensor in (weights | kept).items() if changed else ():
            if id(tensor) in changed and id(tensor) not in returned:
                warnings.warn(
                    f"the model changes {name}, which is not among the buffers that were passed, "
                    "so the new value is lost",
                    BridgeWarning,
                    stacklevel=2,
                )
        return output, {name: changed.get(id(kept[name]), old) for name, old in buffers.items()}

    return apply, params, buffers


def functional_call(
    engine: Engine, method: Method, params: Any, buffers: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The output of a method on the given state. An entry that is left out is the wrapper's."""
    engine.function(method)
    with engine.lock:
        tensors = {kind: engine.store.tensors(kind) for kind in (PARAMS, BUFFERS)}
    entries = {
        name: array
        for kind, arrays in ((BUFFERS, buffers), (PARAMS, params))
        for name, array in state.by_tensor(tensors[kind], arrays or {}, kind, False).items()
    }
    named = tensors[BUFFERS] | tensors[PARAMS]
    rng = pure.as_key(kwargs.get("rng"))
    if rng is not None:
        kwargs = {name: value for name, value in kwargs.items() if name != "rng"}
    arguments = Arguments(args, kwargs)
    traced = arguments.traced or any(isinstance(x, jax.core.Tracer) for x in entries.values())
    if traced or rng is not None or not _outside_jax():
        given = [(named[name], array) for name, array in entries.items()]
        return pure.call(engine, method, given, args, kwargs, rng)[0]
    first = {id(named[name]): name for name in entries}
    aliases = tuple((name, first[id(t)]) for name, t in named.items() if id(t) in first)
    # All by keyword, since the positions that the user donates count those of a plain call.
    call = {"target": method, "state": entries, "aliases": aliases, "call": (args, kwargs)}
    return engine.call(_with_state, (), call)


def _outside_jax() -> bool:
    """Under `jax.jit`, even work on concrete arrays is traced, so no program of ours can run."""
    with jax.core.eval_context():
        outside = jax.extend.core.get_opaque_trace_state()
    return bool(outside == jax.extend.core.get_opaque_trace_state())


def _with_state(
    model: torch.nn.Module, target: Method, state: Mapping[str, Any], aliases: Any, call: Any
) -> Any:
    """Call with other tensors in the module's places, as `torch.func.functional_call` does."""
    replaced = []
    try:
        for name, entry in aliases:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            members: Any = (
                torch_private.parameters_of(module)
                if leaf in torch_private.parameters_of(module)
                else torch_private.buffers_of(module)
            )
            old, new = members[leaf], state[entry]
            replaced.append((members, leaf, old))
            members[leaf] = new if new.is_floating_point() else new.to(old.dtype)
        if callable(target):
            function: Any = functools.partial(target, model)
        else:
            function = model if target == "forward" else getattr(model, target)
        return function(*call[0], **call[1])
    finally:
        for members, leaf, old in reversed(replaced):
            members[leaf] = old


def call_under_transformation(engine: Engine, method: Method, args: Any, kwargs: Any) -> Any:
    """A call of the wrapper on tracers. Its state is a constant to the transformation."""
    output, changed = pure.call(engine, method, [], args, kwargs)
    if changed:
        named = engine.store.tensors(PARAMS) | engine.store.tensors(BUFFERS)
        name = next((name for name, t in named.items() if id(t) in changed), "one of its tensors")
        raise BridgeError(
            f"the model changes {name}, which the wrapper cannot keep from inside a JAX "
            "transformation. Use torch_bridge.to_jax, which returns the new buffers, or eval()"
        )
    return output
