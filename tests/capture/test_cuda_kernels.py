"""CUDA's kernels by name. Capture never runs one, so they can be given CPU tensors here."""

import pytest
import torch
import torch.nn.functional as F
from cuda_layers import agree_with_gradients
from helpers import Lambda, same
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torch_bridge import JittableModule

aten = torch.ops.aten
sweep = pytest.mark.sweep
QUERY, KEY, BIAS, IMAGE, FILTER = (
    (2, 2, 3, 8),
    (2, 2, 5, 8),
    (2, 2, 3, 5),
    (2, 2, 5, 5),
    (2, 2, 3, 3),
)
TOP_LEFT, BOTTOM_RIGHT = (torch.ones(3, 5, dtype=torch.bool).tril(shift) for shift in (0, 2))
attend = F.scaled_dot_product_attention
flash = aten._scaled_dot_product_flash_attention
efficient = aten._scaled_dot_product_efficient_attention
cudnn = aten._scaled_dot_product_cudnn_attention

# The kernel, what it means, and the shapes of their inputs.
DIFFERENTIABLE = {
    "efficient": (
        lambda *x: efficient(*x, True, is_causal=True)[0],
        lambda q, k, v, bias: attend(q, k, v, bias.masked_fill(~TOP_LEFT, -torch.inf)),
        QUERY, KEY, KEY, BIAS,
    ),
    "flash": (
        lambda *x: flash(*x, is_causal=True, scale=0.5)[0],
        lambda *x: attend(*x, BOTTOM_RIGHT, scale=0.5, enable_gqa=True),
        (2, 4, 3, 8), KEY, KEY,
    ),
    "cudnn": (
        lambda *x: cudnn(*x, None, True, is_causal=True)[0],
        lambda *x: attend(*x, TOP_LEFT),
        QUERY, KEY, KEY,
    ),
    "batch norm": (
        lambda *x: aten.cudnn_batch_norm(*x, None, None, True, 0.1, 1e-5)[0],
        lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
        IMAGE, (2,), (2,),
    ),
    "batch norm of ROCm": (
        lambda *x: aten.miopen_batch_norm(*x, None, None, True, 0.1, 1e-5)[0],
        lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
        IMAGE, (2,), (2,),
    ),
    "convolution": (
        lambda *x: aten.cudnn_convolution(*x, [1, 0], [2, 1], [1, 2], 1, False, False, False),
        lambda *x: F.conv2d(*x, None, [2, 1], [1, 0], [1, 2]),
        IMAGE, FILTER,
    ),
    "transposed": (
        lambda *x: aten.cudnn_convolution_transpose(*x, [0, 1], [1, 0], [2, 1], [1, 2], 1, 0, 0, 0),
        lambda *x: F.conv_transpose2d(*x, None, [2, 1], [0, 1], [1, 0], 1, [1, 2]),
        IMAGE, FILTER,
    ),
    "grid sampler": (
        aten.cudnn_grid_sampler, lambda *x: F.grid_sample(*x, align_corners=True),
        IMAGE, (2, 3, 3, 2),
    ),
}  # fmt: skip
FORWARD_ONLY = {
    "log sums": (
        lambda q, k, bias: efficient(q, k, k, bias, True)[1][..., :3],
        lambda q, k, bias: (q @ k.mT / 8**0.5 + bias).logsumexp(-1),
        QUERY, KEY, BIAS,
    ),
    "convolution and relu": (
        lambda *x: aten.cudnn_convolution_relu(*x, [2, 1], [1, 0], [1, 1], 1),
        lambda *x: F.conv2d(*x, [2, 1], [1, 0]).relu(),
        IMAGE, FILTER, (2,),
    ),
    "convolution, sum and relu": (
        lambda x, w, b: aten.cudnn_convolution_add_relu(x, w, x, 2, b, [1, 1], [2, 2], [2, 2], 1),
        lambda x, w, b: (F.conv2d(x, w, b, 1, 2, 2) + 2 * x).relu(),
        IMAGE, FILTER, (2,),
    ),
}  # fmt: skip


def module(function):
    return Lambda(lambda _, *x: function(*x))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "efficient" else sweep) for n in DIFFERENTIABLE]
)
def test_a_kernel_and_its_backward(name):
    kernel, meaning, *shapes = DIFFERENTIABLE[name]
    fast = JittableModule(module(kernel), strict=True)
    agree_with_gradients(fast, module(meaning), *map(torch.randn, shapes))


@sweep
@pytest.mark.parametrize("name", FORWARD_ONLY)
def test_a_kernel_without_a_backward(name):
    kernel, meaning, *shapes = FORWARD_ONLY[name]
    inputs = list(map(torch.randn, shapes))
    same(JittableModule(module(kernel), strict=True)(*inputs), meaning(*inputs))


@sweep
def test_the_backward_of_attention_drops_what_its_forward_dropped():
    fast = JittableModule(module(lambda *x: flash(*x, dropout_p=0.5)[0]), strict=True)
    value = torch.eye(8).expand(1, 1, 8, 8).clone().requires_grad_()
    weights = fast(torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 8), value)
    weights.backward(torch.eye(8).expand(1, 1, 8, 8))
    assert (weights == 0).any()
    same(value.grad, weights.mT)


@sweep
@pytest.mark.parametrize(
    ("kind", "mode", "sizes"), [(nn.LSTM, 2, []), (nn.GRU, 3, [2, 2, 1]), (nn.RNN, 1, [])]
)
def test_cudnns_recurrent_layers(kind, mode, sizes):
    def by_kernel(m, x, h):
        memory, weights = h + 1 if kind is nn.LSTM else None, list(m.rnn.parameters())
        options = mode, 4, 0, 2, False, 0.0, True, True, sizes, None
        return aten._cudnn_rnn(x, weights, 4, None, h, memory, *options)[:2]

    def by_layer(m, x, h):
        x = PackedSequence(x, torch.tensor(sizes)) if sizes else x
        y, state = m.rnn(x, (h, h + 1) if kind is nn.LSTM else h)
        return y.data if sizes else y, state[0] if kind is nn.LSTM else state

    layers = [kind(3, 4, 2, bidirectional=True) for _ in range(2)]
    layers[1].load_state_dict(layers[0].state_dict())
    fast = JittableModule(Lambda(by_kernel, rnn=layers[0]), strict=True)
    x = torch.randn(5, 3) if sizes else torch.randn(3, 2, 3)
    agree_with_gradients(fast, Lambda(by_layer, rnn=layers[1]), x, torch.randn(4, 2, 4))
