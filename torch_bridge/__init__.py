"""Run an unmodified PyTorch model on JAX: `jit(model)`, or `JittableModule(model)`."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_bridge.errors import BridgeError, BridgeWarning

if TYPE_CHECKING:
    from torch_bridge.diagnosis.verify import verify as verify
    from torch_bridge.drivers.export.loader import load as load
    from torch_bridge.extension.jax_op import jax_op as jax_op
    from torch_bridge.extension.rules import register_rule as register_rule
    from torch_bridge.functional import to_jax as to_jax
    from torch_bridge.hub import from_pretrained as from_pretrained
    from torch_bridge.in_place import jit as jit
    from torch_bridge.in_place import unjit as unjit
    from torch_bridge.in_place import wrapper_of as wrapper_of
    from torch_bridge.interop import extract_jax as extract_jax
    from torch_bridge.module import JittableModule as JittableModule
    from torch_bridge.planning.entry import plan as plan

# Imported on first use, so that importing is quick and `load` works without torch.
_HOMES = {
    "JittableModule": "module",
    "extract_jax": "interop",
    "from_pretrained": "hub",
    "jax_op": "extension.jax_op",
    "jit": "in_place",
    "load": "drivers.export.loader",
    "plan": "planning.entry",
    "register_rule": "extension.rules",
    "to_jax": "functional",
    "unjit": "in_place",
    "verify": "diagnosis.verify",
    "wrapper_of": "in_place",
}
__all__ = ["BridgeError", "BridgeWarning", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torch_bridge' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
