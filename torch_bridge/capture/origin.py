"""Finds the user's source line, and the running module, for an operator being recorded."""

import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from torch_bridge.compat import torch_private

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
INTERNAL = (_TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
_MODULE_CALL = torch_private.call_module.__code__


def origin(
    outermost: CodeType, module_names: dict[int, str], repeats: dict[int, int] | None = None
) -> dict[str, Any]:
    """A node's "where", "scope" and marks of checkpointing, from the frames inside `outermost`.

    In the call's backward pass, `repeats` numbers the steps that turn grad mode on. Activation
    checkpointing does that to run a block again, whoever has written it.
    """
    meta: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    user = layer = scope = None
    while frame is not None and frame.f_code is not outermost and (user is None or scope is None):
        code = frame.f_code
        if code is _MODULE_CALL:
            if scope is None:
                scope = module_names.get(id(frame.f_locals["self"]))
        elif user is None:
            if not code.co_filename.startswith(INTERNAL):
                user = frame
            elif layer is None and code.co_filename.startswith(_LAYERS):
                layer = frame
            elif code.co_qualname.startswith("save_on_cpu."):
                meta["offloads"] = True
        frame = frame.f_back
    found = user or layer
    where = f"{found.f_code.co_filename}:{found.f_lineno}" if found else "the backward pass"
    meta.update(where=where, scope=scope or "")
    if repeats is not None and (step := torch_private.current_node()) is not None:
        number = torch_private.node_number(step)()
        if torch.is_grad_enabled():
            repeats.setdefault(number, len(repeats) + 1)
        meta["after"] = len(repeats)
        if number in repeats:
            meta["repeats"] = repeats[number]
    return meta
