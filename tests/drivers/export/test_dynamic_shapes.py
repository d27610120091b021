"""Exports whose sizes vary: equal to eager at every size that they take."""

import numpy as np
import pytest
import torch
from export_cases import exported, manifest, matches
from helpers import Lambda, mlp
from torch import nn
from torch.export import Dim

from torch_bridge import BridgeError


def test_several_dimensions_vary_at_once(tmp_path):
    model = Lambda(lambda self, a, b: ((a @ b).softmax(-1).flatten() / b.shape[0], a.shape[0] * 2))
    shapes = [{0: "rows", 1: "inner"}, ("inner", "columns")]
    loaded = exported(tmp_path, model, torch.ones(2, 3), torch.ones(3, 4), dynamic_shapes=shapes)
    for rows, inner, columns in ((2, 3, 4), (5, 5, 5), (1, 7, 2), (1, 1, 1)):
        matches(loaded, model, torch.randn(rows, inner), torch.randn(inner, columns))
    with pytest.raises(BridgeError, match=r"shape \(4, 2\).*inner is 3 in args\[0\]"):
        loaded(np.ones((2, 3)), np.ones((4, 2)))


@pytest.mark.parametrize(
    "shapes",
    [
        {"input": {0: Dim("batch")}},
        [(Dim.DYNAMIC, Dim.STATIC)],
        [(Dim.AUTO, Dim.AUTO)],
        ["batch, 4"],
    ],
    ids=["Dim", "DYNAMIC", "AUTO", "text"],
)
def test_the_forms_of_dynamic_shapes(tmp_path, shapes):
    model = mlp()
    loaded = exported(tmp_path, model, torch.ones(1, 4), dynamic_shapes=shapes)
    matches(loaded, model, torch.randn(7, 4))
    with pytest.raises(BridgeError, match=r"shape \(7, 5\)"):
        loaded(np.ones((7, 5)))


def test_bounds_and_derived_sizes_are_checked(tmp_path):
    n = Dim("n", min=2, max=6)
    model = Lambda(lambda self, a, b: a + b[1:].view(-1, 2).sum(1))
    shapes = [{0: n}, {0: 2 * n + 1}]
    loaded = exported(tmp_path, model, torch.ones(3), torch.ones(7), dynamic_shapes=shapes)
    matches(loaded, model, torch.randn(6), torch.randn(13))
    for sizes in ((7, 15), (1, 3), (3, 8)):
        with pytest.raises(BridgeError, match="2 <= n <= 6"):
            loaded(*map(np.ones, sizes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x.cumsum(0) if x.shape[0] > 8 else -x,
        lambda self, x: x[None].squeeze(),
        lambda self, x: x[:5] * x.shape[0] ** -0.5,
        lambda self, x: x[: int(x.shape[0] * 0.5)].sum() + x[::3].sum(),
        lambda self, x: torch.cat([x, x.new_zeros(-x.shape[0] % 4)]).view(-1, 4).sum(0),
        lambda self, x: torch.ones(x.shape[0], x.shape[0]).tril() @ x + torch.arange(x.shape[0]),
    ],
    ids=["branch", "squeeze", "slice", "rounding", "padding", "creation"],
)
def test_code_that_reads_a_size(tmp_path, forward):
    model = Lambda(forward)
    loaded = exported(tmp_path, model, torch.ones(6), dynamic_shapes=[{0: "n"}])
    for size in (1, 2, 5, 8, 9):
        matches(loaded, model, torch.randn(size))


@pytest.mark.slow
def test_images_of_any_size(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.BatchNorm2d(3), nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    ).eval()  # fmt: skip
    shapes = [{2: Dim("height", min=8), 3: Dim("width", min=8)}]
    loaded = exported(tmp_path, model, torch.ones(1, 2, 12, 16), dynamic_shapes=shapes)
    for size in ((8, 8), (13, 22)):
        matches(loaded, model, torch.randn(1, 2, *size))


def test_state_is_shared_by_all_sizes_and_eagers_error_is_passed_on(tmp_path):
    model = nn.BatchNorm1d(4)
    loaded = exported(tmp_path, model, torch.randn(3, 4), dynamic_shapes=[{0: "batch"}])
    for batch in (3, 6):
        matches(loaded, model, torch.randn(batch, 4))
    for name in ("running_mean", "running_var"):
        np.testing.assert_allclose(loaded.buffers[name], getattr(model, name), 1e-4, 1e-5)
    with pytest.raises(BridgeError, match=r"batch=1.*more than 1 value per channel"):
        loaded(np.ones((1, 4)))
    assert len(manifest(tmp_path)["programs"]) == 1


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (nn.Linear(4, 2), [{1: "features"}], "features cannot be dynamic"),
        (Lambda(lambda self, x: sum(x)), [{0: "rows"}], "rows cannot be dynamic"),
        (nn.Tanh(), [{0: "n", 1: "n"}], "sizes 3 and 4"),
        (nn.Tanh(), [{2: "n"}], "the axis 2, which input lacks"),
        (nn.Tanh(), {"x": {0: "n"}}, r"keys among \['input'\]"),
        (nn.Tanh(), [{0: Dim("n", max=2)}], "the example has n=3"),
        (nn.Tanh(), [{0: 1.5}], "gives 1.5"),
    ],
)
def test_sizes_that_cannot_vary_are_refused(tmp_path, model, shapes, message):
    with pytest.raises(BridgeError, match=message):
        exported(tmp_path, model, torch.ones(3, 4), dynamic_shapes=shapes)
