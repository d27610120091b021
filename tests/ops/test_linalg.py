"""Linear algebra and Fourier transforms equal eager PyTorch."""

import pytest
import torch
from with_gradients import matches

linalg = torch.linalg


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1])


def rebuilt_from_svd(a):
    u, s, vh = linalg.svd(a[..., :3], full_matrices=False)
    return s, u * s[..., None, :].sqrt() @ vh


FUNCTIONS = {
    "solve": lambda a: (linalg.solve(a, a[..., 0].sin()), linalg.solve(a, a.cos(), left=False)),
    "inverse": linalg.inv,
    "determinant": lambda a: (linalg.det(a), linalg.det(a.mT), linalg.slogdet(a)[1]),
    "lu": lambda a: linalg.lu(a[..., :3]),
    "cholesky": lambda a: torch.cholesky_solve(a, linalg.cholesky(positive(a), upper=True), True),
    "eigenvalues": lambda a: linalg.eigvalsh(a, "U"),
    "svd": rebuilt_from_svd,
    "qr": linalg.qr,
    "pseudo-inverse": lambda a: linalg.pinv(a[..., :3]),
    "exponential": lambda a: linalg.matrix_exp(3 * a),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_real_matrices(name):
    matches(FUNCTIONS[name], torch.randn(2, 4, 4, dtype=torch.float64), tolerance=1e-8)


@pytest.mark.parametrize("name", ["solve", "determinant", "pseudo-inverse"])
def test_complex_matrices(name):
    matches(FUNCTIONS[name], torch.randn(4, 4, dtype=torch.complex128), tolerance=1e-8)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_a_singular_matrix_raises_the_error_of_torch(function):
    fast = matches(function, torch.eye(3), grad=False)
    with pytest.raises(linalg.LinAlgError, match="2"):
        fast(torch.diag(torch.tensor([1.0, 0, 1])))


def test_failures_are_reported_by_matrix():
    a = torch.stack([torch.eye(3), torch.diag(torch.tensor([1.0, 1, -1])), torch.zeros(3, 3)])
    matches(lambda a: (linalg.cholesky_ex(a).info, linalg.inv_ex(a).info), a, grad=False)


TRANSFORMS = {
    "real": lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho").sin(), x.shape[-2:]),
    "four axes": lambda x: (torch.fft.rfftn(x), torch.fft.ifftn(x)),
    "short-time": lambda x: torch.stft(
        x.flatten(), 8, window=torch.hann_window(8), return_complex=True
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_fourier_transforms(name):
    matches(TRANSFORMS[name], torch.randn(2, 3, 4, 5), tolerance=1e-4)
