"""What a platform lacks gets another form, or runs on the host."""

import pytest
import torch
from helpers import same
from other_targets import for_a_tpu, running_as, wrapped
from rule_cases import floats, matches

from torch_bridge import BridgeError, BridgeWarning


def test_eig_runs_on_the_host_of_a_tpu():
    a = floats(3, 3)
    with running_as("tpu"):
        fast, strict = (wrapped(torch.linalg.eigvals, strict=strict) for strict in (False, True))
    with pytest.warns(BridgeWarning, match="eig.* no JAX rule for this device"):
        same(fast(a), torch.linalg.eigvals(a))
    with pytest.raises(BridgeError, match="strict=True"):
        strict(a)


def test_64_bits_cross_to_the_host_whole():
    def function(a, whole):
        return a.inverse(), torch.fft.fft(a), torch.conv1d(whole, whole)

    args = floats(3, 3).double().abs() / 3, torch.tensor([[[2**30 + 1, -3]]])
    with running_as("tpu"), pytest.warns(BridgeWarning), torch.no_grad():
        fast = wrapped(function)
        same(fast(*args), function(*args), rtol=1e-14, atol=1e-14)
    assert len(fast.stats.host_operators) == 3 and not fast.stats.eager_calls


def test_products_of_int64_are_exact():
    def function(a, b):
        return a @ b, a[0] @ b[0], a[0] @ b[0, :, 0], a[0, 0] @ a[1, 0], a[..., :0] @ b[:, :0]

    with running_as("tpu"):
        matches(function, *(torch.randint(2**40, shape) for shape in [(2, 3, 4), (2, 4, 5)]))


def _awkward(rows, columns, dtype):
    """A batch of a plain matrix, one of rank one, zeros, equal values, and extreme scales."""
    a = torch.randn(rows, columns, dtype=dtype)
    graded = a * torch.logspace(0, -12, columns)
    eye = torch.eye(rows, columns, dtype=dtype)
    return torch.stack([a, a[:, :1] * a[:1], a * 0, eye, graded, a * 1e25, a * 1e-25])


SHAPES = [(1, 1), (2, 2), (1, 4), (4, 1), (3, 8), (33, 33), (150, 120)]
SLOW = [(*s, d, f) for s in SHAPES for d in (torch.float32, torch.complex64) for f in (True, False)]


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "full"),
    [(7, 5, torch.float32, True), *(pytest.param(*c, marks=pytest.mark.sweep) for c in SLOW)],
)
def test_a_tpus_svd_is_one(rows, columns, dtype, full):
    a, rank = _awkward(rows, columns, dtype), min(rows, columns)
    with running_as("tpu"):
        u, values, vh = wrapped(lambda a: torch.linalg.svd(a, full), strict=True)(a)
    want = torch.linalg.svdvals(a)
    scale = want[:, :1].double().clamp_min(1e-30)
    same((values / scale).float(), (want / scale).float())
    same(
        ((u[..., :rank] * values[:, None]) @ vh[:, :rank] / scale[..., None]).to(dtype),
        (a / scale[..., None]).to(dtype),
    )
    for product in (u.mH @ u, vh @ vh.mH):
        same(product, torch.eye(product.shape[-1], dtype=dtype).expand_as(product))


def test_pinv_does_without_jaxs_svd_on_a_tpu():
    assert "@Eigh" not in for_a_tpu(torch.linalg.pinv, floats(2, 5, 5))
