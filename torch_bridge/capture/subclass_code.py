"""Runs a tensor subclass's own code at capture, so that what it does to its parts is recorded.

torch would call that code from inside a function, where every function mode is off.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import torch_private, torch_quantized
from torch_bridge.errors import Untraceable
from torch_bridge.ir.schemas import map_tensors, tensors_in
from torch_bridge.signature.subclasses import can_have_parts

_Tensor: Any = torch.Tensor


class _StandIns(TorchFunctionMode):
    """Without it, `tolist` would read a global tensor unseen, and `.data =` would be lost."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _Tensor.data.__set__:
            raise Untraceable(f"the code at {self._tracer.recorder.origin()['where']} sets .data")
        args, kwargs = map_tensors(self._tracer.inputs.stand_in, (args, kwargs or {}))
        if func is _Tensor.tolist:
            return args[0].tolist()  # A traced tensor has its own, which reads each item.
        if has_say(types):
            return call_function(self._tracer, func, types, args, kwargs)
        return func(*args, **kwargs)


def has_say(types: Any) -> bool:
    """Whether torch would ask a subclass about the function that a mode is told of."""
    return any(map(can_have_parts, types)) and torch_quantized.asks_subclasses()


def call_function(tracer: Tracer, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A function of stand-ins, by the first subclass's `__torch_function__` that takes it."""
    hooks = _hooks("__torch_function__", types, args, kwargs)
    with _StandIns(tracer):
        for hook in (hook for hook in hooks if hook is not torch_private.no_torch_function):
            if (result := hook(func, types, args, kwargs)) is not NotImplemented:
                return result
    return func(*args, **kwargs)


def call_operator(tracer: Tracer, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """An operator, by the first subclass's `__torch_dispatch__` that takes it."""
    if torch.Tag.inplace_view in func.tags:
        raise Untraceable(f"{func} changes the shape of a tensor subclass in place")
    with torch_private.no_function_modes():
        args, kwargs = map_tensors(tracer.inputs.stand_in, (args, kwargs))
    with tracer, _StandIns(tracer):
        for hook in _hooks("__torch_dispatch__", types, args, kwargs):
            if (result := hook(func, types, args, kwargs)) is not NotImplemented:
                return result
    raise Untraceable(f"no tensor subclass takes {func} on tensors without data")


def _hooks(name: str, types: Any, args: Any, kwargs: Any) -> list[Any]:
    """In the order of `types`, which is torch's."""
    owners: dict[type, Any] = {type(x): x for x in reversed(tensors_in((args, kwargs)))}
    return [getattr(owners.get(kind, kind), name) for kind in types if can_have_parts(kind)]
