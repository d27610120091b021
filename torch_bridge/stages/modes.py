"""torch's modes and settings around a call."""

from typing import Any

import torch
from torch.autograd import forward_ad

from torch_bridge.compat import torch_private
from torch_bridge.ops.registry import revision

_AUTOCAST_DEVICES = ("cpu", "cuda")


def matmul_precision() -> str:
    """torch's setting for float32 products, by whichever of its two interfaces it was made."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def _only_places(mode: Any) -> bool:
    """Whether a function mode does no more than choose devices."""
    return type(mode) is torch_private.DeviceContext or getattr(mode, "only_places", False)


def is_intercepted() -> bool:
    """Whether something around the call has to see each of PyTorch's operators."""
    return bool(
        torch_private.dispatch_depth()
        or torch_private.in_transform()
        or torch_private.dual_level(forward_ad) >= 0
        or (
            torch_private.function_depth()
            and not all(map(_only_places, torch_private.function_modes()))
        )
    )


MODE_NAMES = ("grad mode", "autocast", "the default dtype", "matmul precision", "the set of rules")


def modes() -> tuple[Any, ...]:
    """The settings outside the model that change what it computes, in the order of MODE_NAMES."""
    autocast = torch_private.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in _AUTOCAST_DEVICES
    )
    grad = torch.is_grad_enabled()
    return grad, autocast, torch.get_default_dtype(), matmul_precision(), revision()
