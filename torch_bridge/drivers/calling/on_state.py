"""`functional_call`: a call on other arrays than the module's own."""

from collections.abc import Mapping
from typing import Any

import jax
import torch

from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.calls import make_call
from torch_bridge.drivers.functional import pure, state
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.call import Method, resolve
from torch_bridge.stages.core import Core
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.xla.mode import is_outside_jax


def functional_call(
    core: Core, method: Method, params: Any, buffers: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The output of a method on the given state. An entry that is left out is the wrapper's."""
    resolve(core.model, method)
    with core.lock:
        tensors = {kind: core.store.tensors(kind) for kind in (PARAMS, BUFFERS)}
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
    if traced or rng is not None or not is_outside_jax():
        given = [(named[name], array) for name, array in entries.items()]
        return pure.make_pure_call(core, method, given, args, kwargs, rng)[0]
    first = {id(named[name]): name for name in entries}
    aliases = tuple((name, first[id(t)]) for name, t in named.items() if id(t) in first)
    # All by keyword, since the positions that the user donates count those of a plain call.
    call = {"target": method, "state": entries, "aliases": aliases, "call": (args, kwargs)}
    return make_call(core, _with_state, (), call)


def _with_state(
    model: torch.nn.Module, target: Method, state: Mapping[str, Any], aliases: Any, call: Any
) -> Any:
    """Call with other tensors in the module's places, as `torch.func.functional_call` does."""
    replaced = []
    try:
        for name, entry in aliases:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            members = torch_private.parameters_of(module)
            members = members if leaf in members else torch_private.buffers_of(module)
            old, new = members[leaf], state[entry]
            replaced.append((members, leaf, old))
            members[leaf] = new if new.is_floating_point() else new.to(old.dtype)
        return resolve(model, target)(*call[0], **call[1])
    finally:
        for members, leaf, old in reversed(replaced):
            members[leaf] = old
