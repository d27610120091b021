"""torchax's tensors and modes."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import overrides

from torch_bridge.compat import torch_private
from torch_bridge.signature.template import Flattener
from torch_bridge.state.convert import host_copy


def is_torchax(value: Any) -> bool:
    """Whether a tensor or a mode is one of torchax's."""
    return type(value).__module__.startswith("torchax.")


def is_involved(nest: Any) -> bool:
    """Whether torchax is enabled, or a nest of arguments holds one of its tensors."""
    if "torchax" not in sys.modules:
        return False
    if any(map(is_torchax, torch_private.dispatch_modes())):
        return True
    flat = Flattener()
    flat.describe(nest)
    return any(map(is_torchax, flat.tensors))


def _names_jax(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "jax"


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Takes torchax's modes off PyTorch's two stacks, and leaves any others in their order."""
    with contextlib.ExitStack() as undo:
        api = torch_private
        for push, pop, modes in (
            (api.push_function_mode, api.pop_function_mode, api.function_modes()),
            (api.push_dispatch_mode, api.pop_dispatch_mode, api.dispatch_modes()),
        ):
            for _ in modes:
                undo.callback(push, pop())
            for mode in modes:
                if not (is_torchax(mode) or _names_jax(getattr(mode, "device", None))):
                    push(mode)
                    undo.callback(pop)
        yield


class JaxMeansHere(overrides.TorchFunctionMode):
    """Capture shows the model CPU tensors, so `device="jax"` in its code has to mean the CPU."""

    only_places = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _names_jax(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to:
            args = ["cpu" if _names_jax(value) else value for value in args]
        return func(*args, **kwargs)


def as_array(value: Any) -> Any:
    """The array of any tensor."""
    if is_torchax(value):
        return value.jax()
    return host_copy(value) if isinstance(value, torch.Tensor) else value


def narrowed(array: Any) -> Any:
    """The array in a dtype that torchax can compute on: 32 bits wide, unless x64 is on."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with jax.enable_x64():
        return array.astype(dtype)


def overwrite(tensor: Any, array: Any) -> None:
    """Give one of torchax's tensors a new value."""
    if hasattr(tensor, "apply_jax_"):
        tensor.apply_jax_(lambda _: array)
    else:  # A view of another tensor.
        tensor.update(array)
