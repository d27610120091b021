"""Runs the model's own code for a call that no one program can stand for."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.trace import ModelError
from torch_bridge.drivers.calling import stateless
from torch_bridge.drivers.calling.breaks import frames
from torch_bridge.drivers.calling.breaks.flow import Run
from torch_bridge.drivers.calling.breaks.mode import Breaks
from torch_bridge.errors import BridgeWarning, Unbreakable
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.template import Builder, Flattener
from torch_bridge.stages import Core, Method, resolve
from torch_bridge.state.convert import as_tensor, home_of
from torch_bridge.xla import signals
from torch_bridge.xla.mode import program_mode


def fall_back(
    core: Core, method: Method, arguments: Arguments | None, args: Any, kwargs: Any, failure: Any,
    run: Run | None = None,
) -> Any:  # fmt: skip
    """The model's code gives the result, or the very error that the user would get without us.

    With `run`, which makes compiled calls, the code leaves to programs whatever they can do.
    """
    refusals = core.variants.setdefault(Breaks, {})  # By method, why breaks have failed.
    if run is not None and method in refusals and type(failure) is not ModelError:
        failure = Unbreakable(refusals[method])
    raised, model = isinstance(failure, ModelError), core.store.model
    is_whole = raised or isinstance(failure, Unbreakable) or core.is_part
    if is_whole or method is stateless.with_state or not frames.is_available():
        run = None
    if core.options.strict or ((run is None or core.placement.is_absent) and _is_away(core)):
        raise failure.located() if raised else failure
    breaks = None
    try:
        with program_mode():
            breaks = None if run is None else Breaks(core, arguments, run)
            function = _function(core, method, breaks)
            result = _call(core, function, arguments, args, kwargs, raised)
    except Exception as error:
        if breaks is not None and breaks.flow.refusal is not None:
            refusals[method] = breaks.flow.refusal
            return fall_back(core, method, arguments, args, kwargs, failure, run)
        if not raised or type(error) not in (RuntimeError, IndexError):
            raise
        raise failure.located(error)  # noqa: B904
    if breaks is not None and breaks.flow.programs:
        core.stats.breaks += max(breaks.flow.breaks, 1)
        what = f"this call of {type(model).__name__} has a break, and is compiled around it"
    else:
        core.stats.eager_calls += 1
        what = f"{'a part of ' * core.is_part}this call of {type(model).__name__} runs in eager"
        what += " PyTorch, not in JAX"
    reason = f"capture raised {failure.__cause__!r}" if raised else str(failure)
    topic = reason.partition(";")[0]
    if topic not in core.warned:
        core.warned.add(topic)
        warnings.warn(
            f"{what}: {reason}. strict=True makes this an error", BridgeWarning, stacklevel=4
        )
    return result


def _is_away(core: Core) -> bool:
    """Whether the weights may be more than the host can compute with."""
    return core.placement.mesh is not None or any(p.is_meta for p in core.store.model.parameters())


def _function(core: Core, method: Method, breaks: Breaks | None) -> Callable[..., Any]:
    """The method on the original module, which is brought up to date."""
    if breaks is not None:
        core.store.write_back_in_place()
        return functools.partial(signals.unheld, breaks.call, resolve(core.model, method))
    core.store.write_back()
    if method is stateless.with_state:  # A signal's handler waits until the state is put back.
        return functools.partial(stateless.call_confined, core)
    return functools.partial(signals.unheld, resolve(core.model, method))


def _call(
    core: Core, function: Any, arguments: Arguments | None, args: Any, kwargs: Any, raised: bool
) -> Any:
    """Its result, in the kind of arrays that the caller uses."""
    if arguments is not None:
        # A model that has raised may want the NumPy arrays among its tensors as they are.
        foreign = jax.Array if raised and not arguments.from_jax else (jax.Array, np.ndarray)
        if any(isinstance(array, foreign) for array in arguments.tensors):
            device = home_of(core.model)
            args, kwargs, _ = arguments.rebuild([as_tensor(x, device) for x in arguments.tensors])
    if arguments is None or not arguments.from_jax:
        return function(*args, **kwargs)
    flat = Flattener(arrays=torch.Tensor)
    with torch.no_grad():
        template = flat.describe(function(*args, **kwargs))
    return Builder(list(map(core.placement.argument, flat.tensors)), flat.code).build(template)
