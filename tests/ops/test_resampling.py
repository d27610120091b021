"""Interpolation, grid sampling, patches and padding equal eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from with_gradients import matches

RESIZES = [
    {"mode": "nearest", "scale_factor": 2},
    {"mode": "nearest", "scale_factor": 2.05},
    {"mode": "nearest", "scale_factor": (1.07, 13.3)},
    {"mode": "nearest-exact", "size": (5, 17)},
    {"mode": "bilinear", "scale_factor": 1.7},
    {"mode": "bilinear", "size": (1, 20), "align_corners": True},
    {"mode": "bicubic", "scale_factor": (0.6, 3)},
    {"mode": "bilinear", "size": (4, 13), "antialias": True},
    {"mode": "bicubic", "size": (3, 5), "antialias": True},
]


@pytest.mark.parametrize("options", RESIZES, ids=str)
def test_interpolation(options):
    matches(lambda x: F.interpolate(x, **options), torch.randn(2, 3, 9, 11))


@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_rounded_as_in_eager(antialias):
    image = torch.randint(256, (1, 3, 20, 17), dtype=torch.uint8)
    matches(
        lambda x: F.interpolate(x, (9, 30), mode="bicubic", antialias=antialias), image, grad=False
    )


def test_infinity_stays_local():
    x = torch.randn(1, 1, 8, 8)
    x[0, 0, 4, 4] = torch.inf
    matches(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x, grad=False)


@pytest.mark.parametrize(
    ("mode", "padding", "align"),
    [("bilinear", "zeros", False), ("nearest", "border", True), ("bicubic", "reflection", False)],
)
def test_grid_sample(mode, padding, align):
    x, grid = torch.randn(2, 3, 5, 6).double(), torch.randn(2, 4, 3, 2).double()
    matches(lambda x, grid: F.grid_sample(x, grid, mode, padding, align), x, grid)


def test_patches():
    geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
    matches(
        lambda x: F.fold(F.unfold(x, **geometry) ** 2, (6, 7), **geometry), torch.randn(2, 3, 6, 7)
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_and_cropping(mode):
    matches(lambda x: F.pad(x, (2, 0, -1, 3), mode), torch.randn(2, 3, 6, 5))
