"""The wrapper's calls: through a program if one can stand for them, else in eager PyTorch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

from torch_bridge.capture.trace import ModelError, is_capturing
from torch_bridge.drivers.calling import stateless
from torch_bridge.drivers.calling.eager import fall_back
from torch_bridge.drivers.calling.repeat import Repeat, is_repeatable
from torch_bridge.drivers.calling.variant import CallVariant
from torch_bridge.drivers.functional import pure, state
from torch_bridge.drivers.functional.calls import call_under_transformation
from torch_bridge.errors import Unbreakable, Untraceable
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.withheld import WasRead
from torch_bridge.stages import Call, Core, Method, resolve
from torch_bridge.stages.key import is_intercepted
from torch_bridge.state.store import BUFFERS, PARAMS
from torch_bridge.xla import turns
from torch_bridge.xla.mode import is_outside_jax, program_mode

# By the id of each array that a driver wants padded, the axis and its bucket. They have one size.
Padding = Mapping[int, tuple[int, int]]
_INTERCEPTED = (
    "the call is inside a torch.func transform, a dual level, or a function or dispatch mode"
)


def _call_of(core: Core, method: Method, arguments: Arguments, padding: Padding | None) -> Call:
    call = Call(core, method, arguments)
    if padding is not None:
        call.finds_symbols = False
        for number, array in enumerate(arguments.tensors):
            if id(array) in padding:
                axis, top = padding[id(array)]
                call.varying.add_axis((number, axis % array.ndim), "length", array.shape[axis], top)
    return call


def make_call(
    core: Core, method: Method, args: Any, kwargs: dict[str, Any], padding: Padding | None = None
) -> Any:
    """What the method returns. With `padding`, nothing else is padded."""
    store = core.store
    if is_capturing():  # This module is part of a larger one that is wrapped too.
        if not core.lock.is_held and store.ahead():
            raise Untraceable("an inner wrapped module has newer weights; call its write_back()")
        return resolve(core.model, method)(*args, **kwargs)
    if turns.is_forked:
        return _call_in_child(core, method, args, kwargs)
    with core.lock.bare:  # A repeated call changes nothing, so a signal's handler need not wait.
        plain = not is_intercepted()
        repeat = store.bound.get(method) if plain and type(method) is str else None
        if repeat is not None and not store.has_handed_out:
            result = repeat(args, kwargs)
            if result is not NotImplemented:
                return result
    with core.lock:
        refusal = None if plain else Unbreakable(_INTERCEPTED)
        return _make_locked(core, method, args, kwargs, padding, refusal)


def _make_locked(
    core: Core, method: Method, args: Any, kwargs: dict[str, Any], padding: Padding | None = None,
    refusal: Exception | None = None,
) -> Any:  # fmt: skip
    arguments = None
    try:
        arguments = Arguments(args, kwargs, withholds=True)
        if arguments.traced:
            return call_under_transformation(core, method, args, kwargs)
        if refusal is None:
            with program_mode():
                call = _call_of(core, method, arguments, padding)
                return CallVariant.serve(call, functools.partial(_run, call))
    except WasRead:
        return _make_locked(core, method, args, kwargs, padding)
    except (Untraceable, ModelError) as error:
        if arguments is not None and arguments.traced:
            raise
        refusal = refusal or error
    try:
        arguments = arguments and arguments.in_full()
        return fall_back(core, method, arguments, args, kwargs, refusal, _make_locked)
    finally:
        del refusal  # Its traceback has this frame, and would keep the call's tensors alive.


def _call_in_child(core: Core, method: Method, args: Any, kwargs: Any) -> Any:
    """Eager PyTorch works after a fork, if neither arguments nor results are JAX's."""
    arguments = Arguments(args, kwargs)
    if not all(isinstance(tensor, torch.Tensor) for tensor in arguments.tensors):
        turns.refuse_if_forked()
    with core.reading():
        return fall_back(core, method, arguments, args, kwargs, Unbreakable(turns.FORKED))


def _run(call: Call, variant: CallVariant) -> Any:
    result = variant.run(call, make_call)
    if type(call.method) is str and is_repeatable(call, variant):
        call.core.store.bound[call.method] = Repeat(call, variant)
    return result


def prepare(
    core: Core, method: Method, args: Any, kwargs: Any, use: Callable[[Call, CallVariant], Any],
    padding: Padding | None = None,
) -> Any:  # fmt: skip
    """Trace a call without making it, and return `use(call, variant)`."""
    with core.locked():
        call = _call_of(core, method, Arguments(args, kwargs), padding)
        call.is_made = False
        try:
            return CallVariant.serve(call, lambda variant: use(call, variant))
        except ModelError as failure:
            raise failure.located() from failure.__cause__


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
    return make_call(core, stateless.with_state, (), call)
