"""The network and numerical rules under JAX's own transformations, in 32-bit mode."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, as_torch, same
from torch import nn

from torch_bridge import JittableModule, load


def ctc(x):
    lengths = torch.tensor([5, 4]), torch.tensor([2, 1])
    return F.ctc_loss(x[:, 0].transpose(0, 1), torch.tensor([[1, 1], [3, 2]]), *lengths)


def experts(x):
    ends = torch.tensor([9, 9, 36], dtype=torch.int32)
    return F.grouped_mm(x.flatten(0, 2), x.flatten()[:96].view(3, 4, 8).mT, offs=ends)


def spectral(x):
    a = x[0, :, :, :6]
    factor = torch.linalg.cholesky(a @ a.mT + torch.eye(6))
    return torch.linalg.solve(factor, (a / 4).matrix_exp()) + torch.linalg.svdvals(a).sum()


CASES = {
    "max pool with ties": lambda self, x: F.max_pool2d(x + (x.round() - x).detach(), 3, 2, 1),
    "average pools": lambda self, x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 3, 1, 1), 5),
    "interpolation": lambda self, x: F.interpolate(F.interpolate(x, 9), 7, mode="bicubic"),
    "grid": lambda self, x: F.grid_sample(x, x[..., :2] / 2, align_corners=False),
    "patches": lambda self, x: F.unfold(F.pad(x, (1, 2, 1, 0), "reflect"), 2),
    "cross entropy": lambda self, x: F.cross_entropy(x, x.argmin(1)),
    "ctc": lambda self, x: ctc(x),
    "bags": lambda self, x: F.embedding_bag(torch.tensor([[1, 4], [4, 0]]), x[0, 0], mode="max"),
    "distances": lambda self, x: torch.cdist(x[0], x[0], 3),
    "fourier": lambda self, x: torch.fft.irfft2(torch.fft.rfft2(x)[..., 1:4, :3], (5, 7)),
    "special": lambda self, x: torch.special.log_ndtr(x) + x.exp().polygamma(2).atan(),
    "linear algebra": lambda self, x: spectral(x),
    "recurrent": lambda self, x: self.lstm(x[:, 0])[0],
    "experts": lambda self, x: experts(x),
    "cond": lambda self, x: torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos()),
}


ANY_BATCH = [
    "max pool with ties", "average pools", "interpolation", "grid", "cross entropy",
    "recurrent", "cond",
]  # fmt: skip


def pair(name):
    model = Lambda(CASES[name], lstm=nn.LSTM(8, 4, batch_first=True))
    return JittableModule(model, strict=True), model


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradient_under_jit(name):
    fast, model = pair(name)

    def loss(x):
        return jnp.sin(fast.functional_call("forward", fast.params, fast.buffers, x)).sum()

    x = torch.randn(2, 3, 6, 8, requires_grad=True)
    model(x).sin().sum().backward()
    same(as_torch(jax.jit(jax.grad(loss))(jnp.array(x.detach().numpy()))), x.grad, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_export_for_every_platform(name, tmp_path):
    fast, model = pair(name)
    sizes = ({0: "batch"},) if name in ANY_BATCH else None
    fast.export(tmp_path, (torch.randn(2, 3, 6, 8),), dynamic_shapes=sizes)
    x = torch.randn(3 if sizes else 2, 3, 6, 8)
    same(as_torch(load(tmp_path)(x.numpy())), model(x), atol=1e-4)
