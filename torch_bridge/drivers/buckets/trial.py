"""Tries a bucket before its use: does padding change the result, and which axes does it reach?"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torch_bridge.drivers.buckets.padding import Padded, Sizes
from torch_bridge.errors import BridgeError
from torch_bridge.signature.template import TENSOR, Flattener, leaves

# For each tensor of the result, the label of each axis that has to be trimmed.
Trims = list[dict[int, Hashable]]
# As a share of the largest value: room for another order of summation.
_TOLERANCES = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_ADVICE = (
    "Pass a mask that the model obeys and name its axes in buckets=, leave this axis out of "
    "buckets=, or do without buckets"
)


def trimmed(array: Any, axes: dict[int, Hashable], real: Sizes) -> Any:
    """An array or a tensor without its padding."""
    if not axes:
        return array
    part = array[tuple(slice(real[axes[a]] if a in axes else None) for a in range(array.ndim))]
    return part.contiguous() if isinstance(part, torch.Tensor) else part


def _shorter(real: Sizes, sizes: Sizes) -> Sizes:
    """Smaller sizes on the padded axes, all different if they can be."""
    shorter = dict(real)
    for label in sorted(real, key=real.__getitem__):
        if real[label] < sizes[label]:
            others = {size for other, size in shorter.items() if other != label}
            options = range((real[label] + 1) // 2, 0, -1)
            shorter[label] = next((size for size in options if size not in others), options[0])
    return shorter


def try_padding(run: Callable[[dict[str, Any]], Any], call: Padded, sizes: Sizes) -> Trims:
    """Compare the padded call with the plain one, and again with less data and loud padding.

    The second comparison shows what luck may hide in the first, such as a maximum over padding
    or a size that depends on the length in steps.
    """
    real, shorter = call.sizes, _shorter(call.sizes, sizes)
    plain = run(call.resized(real, real))
    try:
        short = run(call.resized(shorter, shorter))
    except Exception:  # The model has a least size.
        shorter, short = real, plain
    trials = []
    for lengths, want, noisy in ((real, plain, False), (shorter, short, True)):
        try:
            got = run(call.resized(lengths, sizes, noisy))
        except Exception as error:
            raise BridgeError(
                f"the model fails on inputs padded from {lengths} to {sizes}: {error}. "
                "Name in buckets= every argument that has these axes"
            ) from error
        trials.append((lengths, *_tensors(got, want)))
    trims = []
    for number, name in enumerate(trials[0][1]):
        cases = [(lengths, got[number], want[number]) for lengths, _, got, want in trials]
        axes = _varying_axes(name, cases, sizes)
        for lengths, got, want in cases:
            if not _agree(trimmed(got, axes, lengths), want):
                raise BridgeError(f"padding from {lengths} to {sizes} changes {name}. {_ADVICE}")
        trims.append(axes)
    return trims


def _tensors(got: Any, want: Any) -> tuple[list[str], list[Any], list[Any]]:
    """The names and the tensors of two results that agree in everything else."""
    ours, theirs = Flattener(), Flattener()
    template, expected = ours.describe(got), theirs.describe(want)
    parts = leaves(template, "the result")
    if template != expected:
        pairs = zip(parts, leaves(expected, "the result"))
        name = next((a[0] for a, b in pairs if a != b), "the structure of the result")
        advice = "Pass use_cache=False" if "cache" in name else _ADVICE
        raise BridgeError(f"padding changes {name}. {advice}")
    names = {
        part[1]: name for name, part in parts[::-1] if type(part) is tuple and part[0] == TENSOR
    }
    return [names[number] for number in range(len(ours.tensors))], ours.tensors, theirs.tensors


def _varying_axes(name: str, cases: Sequence[Any], sizes: Sizes) -> dict[int, Hashable]:
    axes = {}
    for axis in range(cases[0][1].ndim):
        pairs = [(real, got.shape[axis], want.shape[axis : axis + 1]) for real, got, want in cases]
        if all((got,) == want for _, got, want in pairs):
            continue
        labels = [
            label
            for label in sizes
            if all(got == sizes[label] and want == (real[label],) for real, got, want in pairs)
        ]
        if not labels:
            raise BridgeError(
                f"padding to {sizes} changes the shape of {name} from {[*cases[0][2].shape]} to "
                f"{[*cases[0][1].shape]}, which trimming cannot undo. Return the padded axes as "
                "they are, or leave them out of buckets="
            )
        axes[axis] = labels[0]
    return axes


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape or not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    # Masked scores stand at the dtype's minimum, and say nothing of the scale of the others.
    sizes = want.abs()
    ordinary = sizes[sizes < torch.finfo(want.dtype).max / 4]
    scale = float(ordinary.max()) if ordinary.numel() else 0.0
    tolerance = _TOLERANCES.get(want.dtype, 2e-5)
    return torch.allclose(got, want, tolerance, tolerance * scale, equal_nan=True)
