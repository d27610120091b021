"""What the tests with fake and with real CUDA tensors share."""

import torch
import torch.nn.functional as F
from helpers import Lambda, grads, same, same_state
from torch import nn


def _flattening(m, x):
    m.rnn.flatten_parameters()
    return m.rnn(x)


def _attend(m, x):
    return m.layer(x, x, x, need_weights=False)[0]


def _sample(_, x, theta):
    return F.grid_sample(x, F.affine_grid(theta, x.shape, True), align_corners=True)


# Those that reach other kernels on CUDA than on the CPU, with the shapes of their inputs.
LAYERS = {
    "attention": (lambda: Lambda(_attend, layer=nn.MultiheadAttention(16, 2)), (5, 2, 16)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), (2, 5, 16)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)), (2, 2, 5, 5)),
    "batch norm in eval": (lambda: nn.BatchNorm2d(2).eval(), (2, 2, 5, 5)),
    "instance norm": (lambda: nn.InstanceNorm1d(2, affine=True), (3, 2, 5)),
    "rms norm": (lambda: nn.RMSNorm(4), (2, 3, 4)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
    "lstm": (lambda: Lambda(_flattening, rnn=nn.LSTM(3, 4)), (5, 2, 3)),
    "grid sample": (lambda: Lambda(_sample), (1, 2, 4, 4), (1, 2, 3)),
    "log sigmoid": (nn.LogSigmoid, (2, 3)),
}
# Views of a [4, 6] tensor that DLPack does not carry as they are.
AWKWARD = {
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[:, ::2],
    "expanded": lambda x: x[:1].expand(3, 6),
    "unaligned": lambda x: x.flatten()[1:],
    "odd stride of one row": lambda x: x.as_strided((2, 1, 6), (6, 24, 1)),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag[0, :1],
    "scalar": lambda x: x[1, 1],
}


def agree_with_gradients(fast, reference, *inputs):
    """The same results, gradients and state."""
    found = []
    for module in (fast, reference):
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        result = module(*given)
        sum(leaf.sin().sum() for leaf in torch.utils._pytree.tree_leaves(result)).backward()
        found.append([result, [x.grad for x in given], list(grads(module).values())])
    same(*found)
    same_state(fast, reference)
