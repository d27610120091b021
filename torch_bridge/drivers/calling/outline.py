"""What a step would do, from a capture of it alone. A step without an outline runs in PyTorch."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge.capture import containment
from torch_bridge.capture.dispatcher import Dispatcher
from torch_bridge.capture.inputs import Form, Inputs
from torch_bridge.capture.interceptor import Interceptor
from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.values import Evaluator
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.steps import Step, members, writes_by_name
from torch_bridge.ir.graph import has_condition, is_random

_PRODUCTS = ("mm", "conv", "attention", "lstm", "gru", "rnn")  # Parts of operators' names.


class Part(NamedTuple):
    """One tensor of a step's result."""

    form: Form
    base: int | None  # The operand whose memory it has.
    is_base: bool  # Whether it is that very object.


class Outline(NamedTuple):
    """A step that a program can do."""

    container: type | None  # Of the result, if that has several parts.
    parts: tuple[Part | None, ...]
    written: tuple[int, ...]  # The operands that it changes.
    is_view: bool
    is_random: bool
    has_product: bool
    can_fail: bool  # Whether it checks values, or has an operator that runs on the host.


class _Recorder(Recorder):
    def stream(self) -> int:
        """An outline draws nothing from torch's generator."""
        return 0


def form_of(tensor: torch.Tensor) -> Form:
    """What an outline depends on. A capture shows the meta device as the CPU."""
    device = torch.device("cpu") if tensor.is_meta else tensor.device
    return Form(tuple(tensor.shape), tensor.dtype, False, tensor.stride(), device)


def outline_of(step: Step, operands: Sequence[Any], numbers: Sequence[Any]) -> Outline | None:
    """None if it needs values, raises, or does more than make and change tensors.

    An operand is given by its `Form`, and a tensor subclass as itself.
    """
    is_foreign = type(step.function) is types.FunctionType and not (
        step.function.__module__.startswith(("torch.", "torch_bridge.drivers."))
    )
    if is_foreign or getattr(step.function, "__name__", "") == "__set__":
        return None
    recorder = _Recorder(Evaluator(None, None), lambda: {"where": "", "scope": ""})
    forms = [x if type(x) is Form else form_of(x) for x in operands]
    wholes = [x for x in operands if type(x) is not Form]
    around: Any = types.SimpleNamespace(first_alias=range(len(wholes)), tensors=wholes)
    try:
        inputs = Inputs(recorder, len(forms), around, dict(enumerate(forms)))
        tracer = Dispatcher(recorder, inputs)
        with containment.shape_errors_unlogged(), recorder.fake_mode, tracer, Interceptor(tracer):
            given = [new if type(x) is Form else x for x, new in zip(operands, inputs.arguments)]
            result = step(given, numbers)
    except Exception:  # PyTorch then gives the result, or its own error.
        return None
    if tracer.reads_storage or list(map(form_of, inputs.arguments)) != forms:
        return None
    return _read(step, result, inputs, recorder)


def _read(step: Step, result: Any, inputs: Inputs, recorder: Recorder) -> Outline | None:
    tensors = [part for part in members(result) if part is not None]
    written = tuple(number for number, cell in inputs.cells.items() if cell.regions)
    if not all(map(_is_ordinary, tensors)):
        return None
    if not written and (not tensors or writes_by_name(step.function)):
        return None
    parts = tuple(None if x is None else _part(x, inputs) for x in members(result))
    made = [(x, part) for x, part in zip(members(result), parts) if part and not part.is_base]
    own = [x for x, part in made if part.base is None]
    sources = *written, *(part.base or 0 for _, part in made)
    if max(sources, default=0) >= len(inputs.arguments):  # That is a part of a subclass.
        return None
    is_view = len(own) < len(made)
    if (is_view and (own or written)) or len({alias_of(x).cell for x in own}) < len(own):
        return None
    if any(size > 1 and not stride for x in own for size, stride in zip(x.shape, x.stride())):
        return None
    nodes = recorder.graph.nodes
    return Outline(
        type(result) if isinstance(result, (tuple, list)) else None, parts, written, is_view,
        is_random(recorder.graph), any(x in str(node.target) for node in nodes for x in _PRODUCTS),
        any(has_condition(node) or node.meta.get("host") for node in nodes),
    )  # fmt: skip


def _is_ordinary(value: Any) -> bool:
    return type(value) is torch_private.FakeTensor and not (
        value.requires_grad or value.is_conj() or value.is_neg()
    )


def _part(tensor: torch.Tensor, inputs: Inputs) -> Part:
    base = alias_of(tensor).cell.source
    return Part(form_of(tensor), base, any(tensor is given for given in inputs.arguments))
