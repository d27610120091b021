"""When two results count as the same."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge.signature.objects import Identity
from torch_bridge.signature.template import ARRAY, TENSOR, Flattener, leaves

# The error allowed, as a share of a tensor's largest value: room for another order of operations.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """The tolerance of a computation that passes through all of these dtypes."""
    inexact = {dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in inexact), default=0.0)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The largest relative error, and the first thing that differs by more than the tolerance."""

    error: float = 0.0
    difference: str | None = None


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """Copies of the tensors and plain values in any nest of objects, by their paths."""
    flat = Flattener(arrays=torch.Tensor)
    found: dict[str, Any] = {}
    for path, leaf in leaves(flat.describe(value), name):
        if type(leaf) is not tuple:
            found[path] = type(leaf.value) if isinstance(leaf, Identity) else leaf
        elif leaf[0] == TENSOR:
            found[path] = flat.tensors[leaf[1]].detach().clone()
        elif leaf[0] == ARRAY and leaf[1].value.dtype.kind in "biufc":
            found[path] = torch.tensor(leaf[1].value)
    return found


def compare(got: dict[str, Any], want: dict[str, Any], tolerance: float) -> Comparison:
    """Compare two results of `named_leaves`."""
    if odd := [path for path in want | got if path not in got or path not in want]:
        side = "eager PyTorch" if odd[0] in want else "JAX"
        return Comparison(float("inf"), f"{odd[0]} exists only in {side}")
    each = {path: _compare_leaves(got[path], want[path], tolerance) for path in want}
    differences = (f"{path} {one.difference}" for path, one in each.items() if one.difference)
    error = max((one.error for one in each.values()), default=0.0)
    return Comparison(error, next(differences, None))


def _form(value: Any) -> Any:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else value


def _compare_leaves(got: Any, want: Any, tolerance: float) -> Comparison:
    if got is want:
        return Comparison()
    numbers = [getattr(leaf, "value", None) for leaf in (got, want)]
    if all(type(number) is float for number in numbers):  # As from `.item()`.
        got, want = (torch.tensor(number, dtype=torch.float64) for number in numbers)
    if _form(got) != _form(want):
        return Comparison(float("inf"), f"is {_form(got)}, not {_form(want)}")
    if not isinstance(want, torch.Tensor) or not want.numel():
        return Comparison()
    got, want = got.to_dense().cpu(), want.to_dense().cpu()
    if not (want.is_floating_point() or want.is_complex()):
        errors, tolerance = torch.where(got == want, 0.0, float("inf")), 0.0
    else:
        # An additive mask's huge entries are no measure for the others.
        huge = torch.finfo(want.dtype).max / 4
        wide = torch.complex128 if want.is_complex() else torch.float64
        got, want = got.to(wide), want.to(wide)
        sizes = want.abs()
        scale = sizes.where(sizes < huge, 0).max().item() or 1.0
        errors = ((got - want).abs() / sizes.clamp(min=scale)).nan_to_num(*[float("inf")] * 2)
        errors = errors.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)
    error = errors.max().item()
    if error <= tolerance:
        return Comparison(error)
    at = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
    return Comparison(
        error,
        f"differs in {int((errors > tolerance).sum())} of {errors.numel()} elements: at {list(at)} "
        f"it is {got[at].item():.7g}, not {want[at].item():.7g}",
    )
