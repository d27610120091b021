"""Captures a loss function, with its backward pass, on one part of a batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_bridge.capture.trace import ModelError, Trace
from torch_bridge.drivers.calling.eager import located
from torch_bridge.drivers.functional.pure import CUSTOMARY
from torch_bridge.drivers.training import batches
from torch_bridge.drivers.training.program import Settings
from torch_bridge.errors import BridgeError
from torch_bridge.stages.engine import Engine
from torch_bridge.stages.frame import Frame


def capture_loss(
    engine: Engine, loss_fn: Callable[..., Any], frame: Frame, split: list[int], settings: Settings
) -> Trace:
    """A trace that a step with these settings can repeat. The arguments `split` hold examples."""

    def attempt(dtypes: Any) -> Trace:
        with torch.no_grad():
            part = batches.first_part(frame.arguments, split, settings.accumulate, dtypes)
        seen = Frame(frame.store, part, frame.scan)
        seen.seed = frame.seed
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.enable_grad())
            devices = {"cpu", *(t.device.type for t in frame.scan.tensors)} - {"meta"}
            for device in devices if settings.autocast else ():
                modes.enter_context(torch.autocast(device, torch.bfloat16))
            return engine.capture(loss_fn, seen)

    trace = None
    arrays = [x for x in frame.arguments.tensors if not isinstance(x, torch.Tensor)]
    if any(x.dtype in (np.int32, np.float64) for x in arrays):
        with contextlib.suppress(ModelError):
            trace = attempt({})
    try:
        trace = trace or attempt(CUSTOMARY)
    except ModelError as failure:
        raise located(failure.__cause__ or failure, failure) from failure.__cause__
    if trace.guesses and engine.options.strict:
        raise BridgeError(
            f"the code at {trace.guesses[0]} depends on the value of a tensor, and strict=True "
            "forbids specialising to it. Use torch.where or torch.cond there"
        )
    writes_arguments = any(write.source < frame.given for write in trace.writes)
    if settings.accumulate > 1 and (trace.effects or writes_arguments):
        raise BridgeError(
            "loss_fn assigns to Python objects or writes to its arguments, which accumulate= "
            "cannot repeat for each part. Accumulate over steps, with optax.MultiSteps"
        )
    return trace
