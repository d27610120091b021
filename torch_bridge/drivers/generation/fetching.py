"""Code around the forward may compute with a weight that is only on the devices.

An image encoder does, and a tuned prompt. Given a meta tensor, `F.linear` would return garbage.
"""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.stages import Core
from torch_bridge.state.convert import CPU
from torch_bridge.state.store import gathered

_VIEWS = {"data", "H", "imag", "mH", "mT", "real", "T"}
_SHAPE_ONLY = {"__hash__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size"}


def fetching(core: Core) -> contextlib.AbstractContextManager[Any]:
    """A block in which the model's tensors have current values. Meta ones are fetched per use."""
    with core.locked():
        if not any(parameter.is_meta for parameter in core.model.parameters()):
            core.store.write_back()
        core.store.write_back_in_place()
        return _Fetching(core) if core.store.ahead() else contextlib.nullcontext()


class _Fetching(TorchFunctionMode):
    only_places = True  # So calls are compiled all the same.

    def __init__(self, core: Core) -> None:
        super().__init__()
        self._core = core

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _SHAPE_ONLY or self._core.lock.is_held:  # The wrapper's own work sees no change.
            return func(*args, **kwargs)
        if name == "__get__" and (field := getattr(func.__self__, "__name__", "")) not in _VIEWS:
            return CPU if field == "device" and args[0].is_meta else func(*args)
        copies: list[tuple[torch.Tensor, int]] = []

        def with_values(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_meta:
                return tensor
            with self._core.locked(), torch.inference_mode(False):
                if not (slot := self._core.store.slot(tensor)).ahead:
                    return tensor
                copy = gathered(slot)
            copies.append((copy, torch_private.version(copy)))
            return copy

        filled = torch_private.pytree.tree_map_only(torch.Tensor, with_values, (args, kwargs))
        result = func(*filled[0], **filled[1]) if copies else func(*args, **kwargs)
        if any(torch_private.version(copy) != version for copy, version in copies):
            raise BridgeError(
                "generate writes to a weight that is only on the devices. Call write_back() first"
            )
        return result
