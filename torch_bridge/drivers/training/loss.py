"""Traces a loss function, with its backward pass, on one part of a batch, and finds the loss."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import fx

from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.training.accumulation.comparison import compare
from torch_bridge.drivers.training.accumulation.marks import Marks
from torch_bridge.drivers.training.accumulation.operators import Indivisible
from torch_bridge.drivers.training.accumulation.rewriting import Total, Whole, as_mean, as_whole
from torch_bridge.errors import BridgeError, BridgeWarning, Untraceable
from torch_bridge.ir.graph import outputs_of
from torch_bridge.signature.template import TENSOR, Builder
from torch_bridge.stages import Call, trace
from torch_bridge.stages.tracing import Capture, Forms


def trace_loss(
    call: Call, split: Collection[int], parts: int, autocast: bool
) -> tuple[Trace, Whole | None]:
    """A trace that a step can repeat for each part, and how the parts make up the whole.

    The arguments `split` hold examples.
    """
    whole = {number: call.form(number) for number in split}
    forms = {n: f._replace(shape=(f.shape[0] // parts, *f.shape[1:])) for n, f in whole.items()}
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.enable_grad())
        devices = {"cpu", *(t.device.type for t in call.scan.tensors)} - {"meta"}
        for device in devices if autocast else ():
            modes.enter_context(torch.autocast(device, torch.bfloat16))
        if parts == 1:
            return trace(call, forms), None
        notes: list[str] = []
        totals: list[Total] = []
        edit = functools.partial(_accumulating, whole, parts, notes, totals)
        found = trace(call, forms, edit=edit)
    for note in notes:
        _warn(parts, note)
    assert found.backward is not None
    loss, *nodes = found.backward.more
    if (sizes := found.sizes) is not None:  # The arguments come whole, and results are stacked.
        for number in sizes.inputs.keys() & whole.keys():
            sizes.inputs[number] = (whole[number].shape[0], *sizes.inputs[number][1:])
        sizes.outputs = {position: [parts, *shape] for position, shape in sizes.outputs.items()}
    return found, Whole(loss, [t._replace(node=node) for t, node in zip(totals, nodes)])


def _accumulating(
    whole: Forms, parts: int, notes: list[str], totals: list[Total], capture: Capture
) -> Trace:
    """The trace of a part, whose `more` are the whole batch's loss and the nodes of `totals`."""
    marks, call = Marks(), capture.call
    found = capture(method=marks.around(call.method))  # type: ignore[arg-type]
    if found.effects or any(write.source < call.given for write in found.writes):
        raise BridgeError(
            "loss_fn assigns to Python objects or writes to its arguments, which accumulate= "
            "cannot repeat for each part. Accumulate over steps, with optax.MultiSteps"
        )
    if capture.pads and capture.symbols.point.keys() != call.varying.point.keys():
        raise Untraceable("a size depends on the values of each part")
    part = _loss_node(found)
    try:
        loss = compare(part, _whole_loss(capture, whole, parts, bool(found.guesses)), whole, parts)
        made = as_whole(found.backward, loss, marks.gradients, parts)  # type: ignore[arg-type]
    except Indivisible as reason:
        if capture.pads:  # The symbols may be at fault.
            raise
        notes[:] = [f"the loss is the mean of the parts' own losses, because {reason}"]
        found = capture()  # The first graph may have been edited.
        made = as_mean(_loss_node(found))
    else:
        norms = filter(None, [loss.batch_norm()])
        notes[:] = (
            f"the batch norm at {x.meta['where']} takes its statistics from each part"
            for x in norms
        )
    assert found.backward is not None
    totals[:], found.backward.more = made.totals, [made.loss, *(t.node for t in made.totals)]
    return found


def _warn(parts: int, what: str) -> None:
    warnings.warn(
        f"with accumulate={parts}, {what}. So the step is that of a PyTorch loop over the parts, "
        "and not the whole batch's. For that one, leave accumulate= out; remat= saves memory too",
        BridgeWarning,
        stacklevel=3,
    )


def _whole_loss(capture: Capture, forms: Forms, parts: int, reads_values: bool) -> fx.Node:
    """The loss in a trace of the whole batch, which is compared and never run."""
    call = copy.copy(capture.call)
    if reads_values:  # The guards make all parts read what the first does, so that is repeated.
        call.arguments = copy.copy(call.arguments)
        tensors = enumerate(call.arguments.tensors)
        call.arguments.tensors = [x[: len(x) // parts] if n in forms else x for n, x in tensors]
    try:
        return _loss_node(capture(call=call, forms=forms))
    except Exception as error:
        raise Indivisible(f"loss_fn fails on the whole batch ({error})") from error


def _loss_node(trace: Trace) -> fx.Node:
    position = loss_position(trace)
    assert trace.backward is not None
    return trace.backward.forward[position]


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
