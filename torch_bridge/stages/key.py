"""What a call is filed under, torch's modes among it, and how two such keys differ."""

import itertools
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from torch_bridge.compat import torch_private
from torch_bridge.ops.registry import revision
from torch_bridge.signature.template import NUMBER, TENSOR, leaves
from torch_bridge.stages.scan import State

_ANY_NUMBER = "any number"


class Key(NamedTuple):
    """Calls with one key differ only in the values of their tensors."""

    method: Any
    arguments: Any
    state: State
    modes: tuple[Any, ...]
    devices: Any = ()  # Of the arguments that are not where the model is, and the current card.
    layouts: Any = None  # The strides of the arguments, once a trace has depended on them.
    dtypes: Any = None  # Those of the arrays that a pure function is given for the state.


def _argument_leaves(key: Key) -> dict[str, str]:
    positional, keywords, specs = key.arguments
    found = {}
    for name, template in (*enumerate(positional), *keywords):
        for path, leaf in leaves(template):
            if type(leaf) is tuple and leaf[0] == TENSOR:
                shape, dtype, requires_grad = specs[leaf[1]]
                text = f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
                text += " that requires grad" * requires_grad
            else:
                text = _ANY_NUMBER if type(leaf) is tuple and leaf[0] == NUMBER else repr(leaf)
            found[f"argument {name}{path}"] = text
    return found


def _shown(token: Any) -> str:
    return _ANY_NUMBER if token is int or token is float else repr(token)


def difference(before: Key, after: Key) -> str:
    """The first things in which two keys differ, in words."""
    old, new = _argument_leaves(before), _argument_leaves(after)
    changes = [
        f"{name} changed from {old.get(name, 'nothing')} to {new.get(name, 'nothing')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    for (label, was), (new_label, now) in zip(before.state.tokens, after.state.tokens):
        if (label, was) != (new_label, now):
            is_simple = label == new_label and type(now) is not tuple
            detail = f" from {_shown(was)} to {_shown(now)}" if is_simple else ""
            changes.append(f"{new_label!r} in or around the model changed{detail}")
            break
    changes += [
        f"{name} changed" for name, a, b in zip(MODE_NAMES, before.modes, after.modes) if a != b
    ]
    if before.devices != after.devices:
        changes.append("the device of an argument or the current card changed")
    if before.layouts != after.layouts:
        changes.append("the strides of an argument changed")
    if before.dtypes != after.dtypes and not changes:
        changes.append("the entries or the dtypes of the given state changed")
    return "; ".join(changes[:3]) or "a value that the model reads from a tensor changed"


_SETTINGS = {"tf32": "high", "bf16": "medium"}  # Anything else is "highest".
_SWITCHES = [
    (backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")
]


def precision(backend: str, kind: str) -> str:
    """A backend's setting for float32 "matmul", "conv" or "rnn". The older switches set it too."""
    return _SETTINGS.get(torch_private.fp32_precision(backend, kind), "highest")


def matmul_precision(backend: str = "mkldnn") -> str:
    """The setting for products. torch takes `cuda.matmul.allow_tf32` to mean "high" everywhere."""
    own = precision(backend, "matmul")
    return precision("cuda", "matmul") if own == "highest" else own


def _only_places(mode: Any) -> bool:
    """Whether a function mode does no more than choose devices."""
    return type(mode) is torch_private.DeviceContext or getattr(mode, "only_places", False)


def _default_card() -> Any:
    """Where new tensors go, or 0 if capture shows them on the CPU."""
    modes = (m for m in torch_private.function_modes() if type(m) is torch_private.DeviceContext)
    return next((mode.device for mode in modes if mode.device.type not in ("cpu", "meta")), 0)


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


MODE_NAMES = (
    "grad mode", "autocast", "the default dtype", "float32 precision", "the set of rules",
    "the default device",
)  # fmt: skip


def present_casts() -> tuple[tuple[str, torch.dtype], ...]:
    """The types of device that autocast is on for, with its dtypes."""
    if not torch_private.any_autocast():
        return ()
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return tuple([(device, torch.get_autocast_dtype(device)) for device in devices])


def modes() -> tuple[Any, ...]:
    """The settings outside the model that change what it computes, in the order of MODE_NAMES."""
    grad = torch.is_grad_enabled()
    switches = tuple(itertools.starmap(torch_private.fp32_precision, _SWITCHES))
    device = torch_private.function_depth() and _default_card()
    return grad, present_casts(), torch.get_default_dtype(), switches, revision(), device
