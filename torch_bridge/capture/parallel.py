"""Notices `DistributedDataParallel`, whose forward prepares a reduction that no graph shows."""

import inspect

import torch
from torch.nn.parallel import DistributedDataParallel

from torch_bridge.errors import Unbreakable


def require_no_reducer() -> None:
    """Called as a profiler's range opens, which is the first thing that this forward does."""
    frame, opening = inspect.currentframe(), torch.profiler.record_function.__enter__.__code__
    while frame is not None and frame.f_code is not opening:
        frame = frame.f_back
    frame = frame and frame.f_back
    if frame is None or frame.f_code is not DistributedDataParallel.forward.__code__:
        return
    if torch.is_grad_enabled() or frame.f_locals["self"].will_sync_module_buffers():
        raise Unbreakable(
            "DistributedDataParallel has to run its own forward on each call, to reduce gradients "
            "and share buffers. Put it around the wrapper, as DistributedDataParallel("
            "JittableModule(model)). A train step takes the plain model, wrapped with mesh="
        )
