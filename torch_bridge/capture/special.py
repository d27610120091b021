"""Operators that move data between Python and tensors: literals in, and values out."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.capture.counts import symbol_for
from torch_bridge.capture.subnormals import require_normal_scalars
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.values import really
from torch_bridge.ir.graph import constant, spec_of

aten = torch.ops.aten
CONSTANTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_LARGEST_LITERAL = 16


def lift(tracer: Tracer, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor made from Python data. All but a few numbers become an input of the program."""
    if tracer.inputs.is_traced(tensor):
        return tensor
    with really():
        borrowed = not tensor.untyped_storage().resizable()  # It shares memory with NumPy.
        literal = tensor.numel() <= _LARGEST_LITERAL and not borrowed
        if literal and tensor.numel() == 1:
            require_normal_scalars([tensor.item()], tensor, tracer.recorder.here["where"])
    blank = tracer.recorder.blank_like(tensor)
    if literal:
        node = tracer.recorder.emit(constant, (tensor,), {}, spec_of(tensor))
    elif borrowed:
        return tracer.inputs.stand_in(tensor)
    else:
        node = tracer.recorder.node(tracer.inputs.stand_in(tensor))
        node.meta["varies"] = False
        node.meta["literal"] = tensor
    return tracer.recorder.bind(blank, node)


def lift_number(tracer: Tracer, number: Any) -> torch.Tensor:
    """Autograd conjugates the scalars of complex arithmetic as if they were tensors."""
    with really():
        wide = {float: torch.float64, complex: torch.complex128}.get(type(number))
        tensor = torch.tensor(number, dtype=wide)
    return lift(tracer, tensor)


def _item(tracer: Tracer, tensor: torch.Tensor) -> Any:
    recorder = tracer.recorder
    if recorder.pads and recorder.symbols.items and tensor.dtype != torch.bool:
        return symbol_for(tracer, tensor, least=None)
    value = recorder.read_value(tensor)
    with really():
        return value.item()


def _equal(tracer: Tracer, left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.shape != right.shape:
        return False
    with tracer:
        return bool((left == right).all())


def _allclose(tracer: Tracer, *args: Any) -> bool:
    with tracer:
        return bool(torch.isclose(*args).all())


HANDLERS: dict[Any, Callable[..., Any]] = {
    # TransformerEncoder asks this to choose nested tensors. padded_encoder.py follows that path.
    aten._nested_tensor_from_mask_left_aligned.default: lambda *_: False,
    aten._local_scalar_dense.default: _item,
    aten.equal.default: _equal,
    aten.allclose.default: _allclose,
}
