"""The kernels that PyTorch picks only for CUDA tensors, as the operators that every device has.

Some have no shape function, so capture takes their results as they come from here.
`capture/cuda_layers.py` has the attentions and the recurrent layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.ir.schemas import overloads
from torch_bridge.ops.registry import Function, decomposition

aten = torch.ops.aten
OPERATORS: set[Any] = set()


def _kernel(*names: str) -> Callable[[Function], Function]:
    OPERATORS.update(overload for name in names for overload in overloads(name))
    return decomposition(*names)


@_kernel("cudnn_convolution")
def _convolution(x: Tensor, w: Tensor, padding: Any, stride: Any, *options: Any) -> Tensor:
    dilation, groups, *_ = options
    return aten.convolution(x, w, None, stride, padding, dilation, False, [0], groups)


@_kernel("cudnn_convolution_transpose")
def _transposed(x: Tensor, w: Tensor, padding: Any, more: Any, *options: Any) -> Tensor:
    stride, dilation, groups, *_ = options
    return aten.convolution(x, w, None, stride, padding, dilation, True, more, groups)


@_kernel("cudnn_convolution_relu", "miopen_convolution_relu")
def _convolution_relu(x: Tensor, w: Tensor, bias: Any, *options: Any) -> Tensor:
    return aten.convolution(x, w, bias, *options[:3], False, [0], options[3]).relu()


@_kernel("cudnn_convolution_add_relu", "miopen_convolution_add_relu")
def _convolution_add_relu(x: Tensor, w: Tensor, z: Tensor, alpha: Any, *options: Any) -> Tensor:
    y = aten.convolution(x, w, *options[:4], False, [0], options[4])
    return y.add(z, alpha=1 if alpha is None else alpha).relu()


@_kernel("miopen_batch_norm")
def _batch_norm(*args: Any) -> Any:
    return aten.native_batch_norm(*args)


@_kernel("cudnn_batch_norm")
def _batch_norm_with_reserve(x: Tensor, *args: Any) -> Any:
    return *aten.native_batch_norm(x, *args), x.new_zeros(0, dtype=torch.uint8)


@_kernel("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> Any:
    """Autograd calls it only for training mode."""
    return aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)


@_kernel("cudnn_grid_sampler")
def _grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    """Bilinear, with zeros outside and aligned corners."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@_kernel("cudnn_grid_sampler_backward")
def _grid_sampler_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


def _like(model: Tensor, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.to(model.dtype) for tensor in tensors)


def _require_fit(gates: Tensor, more: Tensor, state: Tensor, count: int) -> None:
    if not gates.shape == more.shape == (state.shape[0], count * state.shape[1]):
        raise RuntimeError(f"gates of {[*gates.shape]} do not fit a state of {[*state.shape]}")


# A cell's last result is what it saves for its backward kernel. Its layout is PyTorch's.


@_kernel("_thnn_fused_lstm_cell")
def _lstm_cell(from_input: Tensor, from_hidden: Tensor, memory: Tensor, *biases: Any) -> Any:
    _require_fit(from_input, from_hidden, memory, 4)
    raw = (_wide(from_input, biases[0]) + _wide(from_hidden, biases[1])).chunk(4, 1)
    write, keep, new, read = gates = [
        g.tanh() if n == 2 else g.sigmoid() for n, g in enumerate(raw)
    ]
    following = keep * memory + write * new
    return _like(memory, read * following.tanh(), following, torch.cat(gates, 1))


@_kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    to_hidden: Any, to_memory: Any, memory: Tensor, following: Tensor, saved: Tensor, biased: bool
) -> Any:
    if to_hidden is None and to_memory is None:
        return None, None, None
    write, keep, new, read = _wide(saved).chunk(4, 1)
    squashed = _wide(following).tanh()
    to_hidden = torch.zeros_like(squashed) if to_hidden is None else to_hidden
    total = _wide(to_hidden * read * (1 - squashed * squashed), to_memory)
    parts = [
        total * new * write * (1 - write),
        total * memory * keep * (1 - keep),
        total * write * (1 - new * new),
        to_hidden * squashed * read * (1 - read),
    ]
    gates = torch.cat(parts, 1)
    return _like(saved, gates, total * keep, gates.sum(0) if biased else None)


@_kernel("_thnn_fused_gru_cell")
def _gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Any) -> Any:
    _require_fit(from_input, from_hidden, hidden, 3)
    x, h = _wide(from_input, biases[0]).chunk(3, 1), _wide(from_hidden, biases[1]).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    saved = torch.cat([reset, keep, new, _wide(hidden), h[2]], 1)
    return _like(hidden, new + keep * (hidden - new), saved)


@_kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Tensor, saved: Tensor, biased: bool) -> Any:
    reset, keep, new, hidden, recalled = _wide(saved).chunk(5, 1)
    to_new = grad * (1 - keep) * (1 - new * new)
    shared = to_new * recalled * reset * (1 - reset), grad * (hidden - new) * keep * (1 - keep)
    gates = torch.cat([*shared, to_new], 1), torch.cat([*shared, to_new * reset], 1)
    return _like(saved, *gates, grad * keep, *(g.sum(0) if biased else None for g in gates))
