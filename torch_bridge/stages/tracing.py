"""The one way from a call to its trace."""

from collections.abc import Mapping
from typing import Any

import jax
import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import ModelError, Request, Trace
from torch_bridge.capture.values import concrete
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.stages.call import Call, Method, resolve
from torch_bridge.stages.layout.inputs import note_layouts
from torch_bridge.stages.layout.settling import settle
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.xla import signals

# What JAX's 32-bit mode makes of PyTorch's indices, and NumPy of its floats.
_CUSTOMARY = {torch.int32: torch.int64, torch.float64: torch.float32}


def trace(
    call: Call,
    forms: Mapping[int, Form] | None = None,
    *,
    method: Method | None = None,
    has_values: bool = True,
    recovers: bool = False,
    shape_env: Any = None,
) -> Trace:
    """Capture a call. If the model fails on loose arguments, it gets PyTorch's usual dtypes.

    Args:
        call: It takes over the trace's strays and dtypes.
        forms: By number, the inputs that are to look different to the model than they are.
        method: A function around the call's method, to run in its place.
        has_values: Whether the model's code may read the values of tensors.
        recovers: Whether the caller has another way, and so wants a failure as a `ModelError`.
        shape_env: The symbols of `forms`, if they have symbolic sizes.
    """
    core, scan = call.core, call.scan
    shown = {number: call.form(number) for number in range(call.given)} | dict(forms or {})

    def attempt(retyped: dict[int, torch.dtype]) -> Trace:
        shown.update((n, shown[n]._replace(dtype=dtype)) for n, dtype in retyped.items())
        request = Request(
            resolve(core.model, method or call.method), call.arguments, scan.surroundings,
            core.model, shown, value_of if has_values else None, call.seed, shape_env,
            core.placement.agreed,
        )  # fmt: skip
        core.stats.traces += 1
        found = call.capture(request)
        call.strays, call.retyped, found.retyped = found.strays, retyped, retyped
        return found

    def value_of(number: int, tensor: Any) -> torch.Tensor:
        """An argument is cut or repeated to the sizes that the model is shown."""
        if isinstance(tensor, jax.ShapeDtypeStruct):
            raise Untraceable("the model reads the values of its input. Pass real arrays")
        own = isinstance(tensor, torch.Tensor)
        value = core.store.slot(tensor).value() if own else copy_to_torch(tensor, scan.device)
        for axis, size in enumerate(map(concrete, shown[number].shape if number in shown else ())):
            if size != value.shape[axis]:
                positions = torch.arange(size, device=value.device) % value.shape[axis]
                value = value.index_select(axis, positions)
        return value

    usual = {n: _CUSTOMARY[shown[n].dtype] for n in call.loose if shown[n].dtype in _CUSTOMARY}
    try:
        try:
            found = attempt({})
        except ModelError:
            if not usual:
                raise
            found = attempt(usual)
    except ModelError as failure:
        if recovers:
            raise
        raise failure.located() from failure.__cause__
    settle(call, found)
    if signals.have_run():  # A handler may have changed the model since the key was made.
        core.scanner.confirm(call.scan)
    if found.guesses and core.options.strict:
        raise BridgeError(
            f"the code at {found.guesses[0]} depends on the value of a tensor, and strict=True "
            "forbids specialising to it. Use torch.where or torch.cond there"
        )
    if core.placement.mesh is not None and shape_env is None:
        note_layouts(call, found)
    return found
