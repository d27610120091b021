"""`functional_call` outside JAX: a plain call on given state, whose changes to state are lost."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.capture.values import really
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.signature.effects import Effect, Snapshot
from torch_bridge.signature.subclasses import has_parts, taken_apart, with_parts
from torch_bridge.signature.template import KNOWN, Builder, Flattener, leaves
from torch_bridge.stages import Call, Core, Method, resolve


def with_state(
    model: torch.nn.Module, target: Method, state: Mapping[str, Any], aliases: Any, call: Any
) -> Any:
    """Call with copies of other tensors in the module's places."""
    replaced, copies = [], {name: tensor.clone() for name, tensor in state.items()}
    entries = dict(aliases)

    def given(name: str, old: torch.Tensor) -> torch.Tensor:
        new = copies[entries[name]] if name in entries else old
        return new if new.is_floating_point() else new.to(old.dtype)

    listings = model.named_parameters, model.named_buffers
    named = [entry for listing in listings for entry in listing(remove_duplicate=False)]
    try:
        for name, old in named:
            if entries.keys().isdisjoint(dict(taken_apart([(name, old)]))):
                continue
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            members = torch_private.parameters_of(module)
            members = members if leaf in members else torch_private.buffers_of(module)
            replaced.append((members, leaf, old))
            members[leaf] = with_parts(name, old, given)
        return resolve(model, target)(*call[0], **call[1])
    finally:
        for members, leaf, old in reversed(replaced):
            members[leaf] = old


class _Unapplied(Effect):
    """Its value is still built, since the returned value may refer to objects in it."""

    def apply(self, target: Any, value: Any) -> None:
        """Leave the target as it is."""


def confined(call: Call, trace: Trace) -> Trace:
    """The trace of a call. If that is of `with_state`, it changes only its arguments."""
    if call.method is not with_state:
        return trace
    given = len(call.arguments.objects)
    changed = {(KNOWN, effect.number) for effect in trace.effects if effect.number >= given}
    if any(leaf in changed for _, leaf in leaves(trace.template)):
        raise Untraceable("functional_call returns one of the model's objects, and changes it")
    written = {write.source for write in trace.writes if call.is_state(write.source)}
    results = [
        result._replace(same_as=None, view_of_input=None, steps=())
        if written & {result.same_as, result.view_of_input}
        else result
        for result in trace.results
    ]
    return dataclasses.replace(
        trace,
        results=results,
        writes=[write for write in trace.writes if write.source not in written],
        effects=[e if e.number < given else _Unapplied(*e) for e in trace.effects],
    )


def call_confined(core: Core, /, **kwargs: Any) -> Any:
    """`with_state` in eager PyTorch, after which the state is put back."""
    scan = core.scanner.scan([kwargs["target"]] if callable(kwargs["target"]) else ())
    if any(map(torch.nn.parameter.is_lazy, scan.tensors)):
        raise BridgeError("functional_call cannot initialise a lazy module. Call it once before")
    snapshot = Snapshot(scan.surroundings.objects, scan.surroundings.global_names)
    with really():
        dense = (t for t in scan.tensors if t.layout is torch.strided and not t.is_nested)
        before = [(t, t.clone()) for t in dense if not (t.is_meta or has_parts(t))]
    try:
        result = with_state(core.model, **kwargs)
        with really():
            same = all(torch.equal(*pair) for pair in before) and not snapshot.changes()
        return result if same else _copied(result, kwargs["call"])
    finally:
        snapshot.restore()
        with really():
            for tensor, value in before:
                if not torch.equal(tensor, value):
                    tensor.data.copy_(value)  # Autograd may have saved it, and checks its version.


def _copied(result: Any, arguments: Any) -> Any:
    """A result that shares nothing with the state, though still with the arguments."""
    given = Flattener()
    given.describe(arguments)
    shared = given.objects
    flat = Flattener({id(value): number for number, value in enumerate(shared)}, torch.Tensor)
    template = flat.describe(result)
    return Builder([t.clone() for t in flat.tensors], flat.code, shared.__getitem__).build(template)
