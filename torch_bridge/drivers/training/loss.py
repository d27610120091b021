"""Traces a loss function, with its backward pass, on one part of a batch, and finds the loss."""

import contextlib
from collections.abc import Collection, Mapping

import numpy as np
import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import outputs_of
from torch_bridge.signature.template import TENSOR, Builder
from torch_bridge.stages import Call, trace


def trace_loss(call: Call, split: Collection[int], parts: int, autocast: bool) -> Trace:
    """A trace that a step can repeat for each part. The arguments `split` hold examples."""
    whole = {number: call.form(number) for number in split}
    forms = {n: f._replace(shape=(f.shape[0] // parts, *f.shape[1:])) for n, f in whole.items()}
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.enable_grad())
        devices = {"cpu", *(t.device.type for t in call.scan.tensors)} - {"meta"}
        for device in devices if autocast else ():
            modes.enter_context(torch.autocast(device, torch.bfloat16))
        found = trace(call, forms)
    if parts > 1 and (found.effects or any(write.source < call.given for write in found.writes)):
        raise BridgeError(
            "loss_fn assigns to Python objects or writes to its arguments, which accumulate= "
            "cannot repeat for each part. Accumulate over steps, with optax.MultiSteps"
        )
    return found


def loss_position(trace: Trace) -> int:
    """The output that is the loss: what is returned, its first item, or its entry "loss"."""
    markers = [(TENSOR, result) for result in trace.results]
    effects = Builder(markers, trace.code, lambda number: None)
    for effect in trace.effects:  # The returned value may refer to objects that they made.
        if type(effect.value) is tuple:
            effects.build(effect.value)
    found = effects.build(trace.template)
    if isinstance(found, (tuple, list)) and found and not any(found is m for m in markers):
        found = found[0]
    if isinstance(found, Mapping):
        found = found.get("loss")
    if not any(found is marker for marker in markers):
        raise BridgeError(
            "loss_fn has to return the loss as a tensor: alone, first in a tuple, or under the key "
            "'loss'. A Hugging Face model has a loss only if it is given labels"
        )
    position: int = found[1].position
    shape, dtype = outputs_of(trace.graph)[position].meta["spec"]
    if np.prod(shape) != 1 or not dtype.is_floating_point:
        raise BridgeError(
            f"the loss has the shape {list(shape)} and the dtype {dtype}, but has to be one real "
            "number. Reduce it with .mean() or .sum()"
        )
    if trace.backward is None or position not in trace.backward.outputs:
        raise no_gradient()
    if trace.backward.error is not None:
        raise trace.backward.error
    return position


def no_gradient() -> BridgeError:
    """The error for a loss that cannot be trained on."""
    return BridgeError(
        "the loss depends on none of the model's parameters that require a gradient. Compute it "
        "from the model that loss_fn is given, outside torch.no_grad() and without detach()"
    )
