"""The results of whole operators that PyTorch cannot run without data, or only step by step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.values import really
from torch_bridge.ir.graph import Spec
from torch_bridge.ops.grouped import grouped_mm_transposed

aten = torch.ops.aten


def _like(tensor: Tensor, *shape: Any) -> Spec:
    return Spec(shape, tensor.dtype)


def _recurrent(recorder: Recorder, x: Tensor, state: Any, *options: Any) -> list[Spec]:
    states = [state] if isinstance(state, Tensor) else state
    width = states[0].shape[-1] * (2 if options[5] else 1)
    return [_like(x, *x.shape[:-1], width), *(_like(x, *part.shape) for part in states)]


def _recurrent_packed(recorder: Recorder, data: Tensor, _sizes: Tensor, *rest: Any) -> list[Spec]:
    return _recurrent(recorder, data, *rest)


def _values(recorder: Recorder, tensor: Tensor) -> list[int]:
    """The values of this call, for a shape that the operator's rule guards."""
    value = recorder.evaluate(recorder.node(tensor), recorder.here["where"])
    with really():
        return value.tolist()


def _pack(recorder: Recorder, x: Tensor, lengths: Tensor, batch_first: bool) -> list[Spec]:
    batch = x.shape[0 if batch_first else 1]
    if lengths.shape != (batch,) or x.numel() == 0:
        raise RuntimeError(f"cannot pack {tuple(x.shape)} by lengths of {tuple(lengths.shape)}")
    values = _values(recorder, lengths)
    if min(values) <= 0:
        raise RuntimeError("Length of all samples has to be greater than 0")
    return [_like(x, sum(values), *x.shape[2:]), _like(lengths, max(values))]


def _pad(
    recorder: Recorder, data: Tensor, sizes: Tensor, batch_first: bool, _fill: Any, length: int
) -> list[Spec]:
    batch, steps = _values(recorder, sizes)[0], max(length, len(sizes))
    if 0 < length < steps:
        raise RuntimeError(f"total_length is {length}, but the longest sequence has {steps} steps")
    front = (batch, steps) if batch_first else (steps, batch)
    return [_like(data, *front, *data.shape[1:]), _like(sizes, batch)]


def _ctc_loss(recorder: Recorder, log_probs: Tensor, *options: Any) -> Spec:
    reduced = options[4] != 0
    return _like(log_probs, *(() if reduced else log_probs.shape[1:-1]))


def _grouped(recorder: Recorder, left: Tensor, right: Tensor, ends: Any, *options: Any) -> Spec:
    """PyTorch's own shape function refuses every dtype but bfloat16, unlike its kernels."""
    groups = {len(x) for x in (left, right) if x.ndim == 3} | {
        len(x) for x in [ends] if x is not None
    }
    ragged = 2 in (left.ndim, right.ndim)
    matches = left.shape[-1] == right.shape[-2] and left.dtype == right.dtype
    if len(groups) != 1 or ragged == (ends is None) or not matches:
        raise RuntimeError("grouped_mm: the operands and offsets do not match")
    return _like(
        left, *(groups if left.ndim == right.ndim else ()), left.shape[-2], right.shape[-1]
    )


def _grouped_transposed(recorder: Recorder, left: Tensor, right: Tensor, ends: Any) -> Spec:
    return _grouped(recorder, left, right.mT, ends)


RECURRENT = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
SHAPES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([packet.input for packet in RECURRENT], _recurrent),
    **dict.fromkeys([packet.data for packet in RECURRENT], _recurrent_packed),
    aten._pack_padded_sequence.default: _pack,
    aten._pad_packed_sequence.default: _pad,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.ctc_loss.IntList: _ctc_loss,
    aten._grouped_mm.default: _grouped,
    grouped_mm_transposed: _grouped_transposed,
}
FROM_VALUES = (aten._pack_padded_sequence.default, aten._pad_packed_sequence.default)
