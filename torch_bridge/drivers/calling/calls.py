"""A call of the wrapper: through its program if one can stand for it, else in eager PyTorch."""

from collections.abc import Callable
from typing import Any

from torch_bridge.capture.trace import ModelError, is_capturing
from torch_bridge.drivers.calling.eager import fall_back
from torch_bridge.drivers.calling.repeat import Repeat, is_repeatable
from torch_bridge.drivers.calling.variant import CallVariant
from torch_bridge.drivers.functional.calls import call_under_transformation
from torch_bridge.errors import Untraceable
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages.call import Call, Method, resolve
from torch_bridge.stages.core import Core
from torch_bridge.stages.modes import is_intercepted
from torch_bridge.stages.variants import run_variant
from torch_bridge.xla.mode import program_mode


def make_call(core: Core, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the method returns."""
    store, arguments = core.store, None
    if is_capturing():  # This module is part of a larger one that is wrapped too.
        if store.ahead():
            raise Untraceable("an inner wrapped module has newer weights; call its write_back()")
        return resolve(core.model, method)(*args, **kwargs)
    with core.lock:
        plain = not is_intercepted()
        repeat = store.bound.get(method) if plain and type(method) is str else None
        if repeat is not None and not store.has_handed_out:
            result = repeat(args, kwargs)
            if result is not NotImplemented:
                return result
        try:
            arguments = Arguments(args, kwargs)
            if arguments.traced:
                return call_under_transformation(core, method, args, kwargs)
            if not plain:
                raise Untraceable(
                    "the call is inside a torch.func transform, a dual level, or a function or "
                    "dispatch mode"
                )
            with program_mode():
                call = Call(core, method, arguments)
                return run_variant(call, CallVariant, lambda variant: _run(call, variant))
        except (Untraceable, ModelError) as error:
            if arguments is not None and arguments.traced:
                raise
            failure = error
        return fall_back(core, method, arguments, args, kwargs, failure)


def _run(call: Call, variant: CallVariant) -> Any:
    result = variant.run(call, make_call)
    if type(call.method) is str and is_repeatable(call, variant):
        call.core.store.bound[call.method] = Repeat(call, variant)
    return result


def prepare(
    core: Core, method: Method, args: Any, kwargs: Any, use: Callable[[Call, CallVariant], Any]
) -> Any:
    """Trace a call without making it, and return `use(call, variant)`."""
    with core.locked():
        call = Call(core, method, Arguments(args, kwargs))
        try:
            return run_variant(call, CallVariant, lambda variant: use(call, variant))
        except ModelError as failure:
            raise failure.located() from failure.__cause__


def precompile(core: Core, args: Any, kwargs: Any) -> None:
    """Compile the program of a call of forward."""
    prepare(core, "forward", args, kwargs, lambda c, v: core.compiler.executable(v.plain(c)))
