"""The few sizes that varying axes are padded to."""

import torch

_FINER_FROM = 256


def bucket(size: int, smallest: int = 1) -> int:
    """The next power of two. Large sizes, whose padding costs more, have a step in between."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    between = power * 3 // 4
    return between if power > _FINER_FROM and size <= between else power


def padded(tensor: torch.Tensor, axis: int, size: int, fill: float | None) -> torch.Tensor:
    """A tensor extended along an axis with `fill`, or for None with copies of its last entry."""
    shape = list(tensor.shape)
    shape[axis] = size - shape[axis]
    if not shape[axis]:
        return tensor
    last = tensor.narrow(axis, -1, 1).expand(shape) if fill is None else None
    return torch.cat([tensor, tensor.new_full(shape, fill or 0) if last is None else last], axis)
