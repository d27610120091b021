"""Functions of torch that would fix a symbolic size, written with others that do not."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_bridge.capture.counts import is_mask


def _width(entry: Any) -> int:
    """How many axes an entry of a subscript reads."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    return entry.ndim if isinstance(entry, Tensor) and is_mask(entry) else 1


def _subscript(function: Any, x: Tensor, index: Any, *value: Any) -> Any:
    """torch too applies the integers of a subscript before all else."""
    entries = list(index) if type(index) is tuple else [index]
    is_plain = all(
        isinstance(e, Tensor | int | torch.SymInt | slice) or not _width(e) for e in entries
    )
    if not is_plain or not any(type(entry) is torch.SymInt for entry in entries):
        return function(x, index, *value)
    dim, rest, skipped = 0, [], x.ndim - sum(map(_width, entries))
    for entry in entries:
        if type(entry) is torch.SymInt:
            x = x.select(dim, entry)  # type: ignore[call-overload]
        else:
            dim += skipped if entry is ... else _width(entry)
            rest.append(entry)
    return function(x, tuple(rest), *value)


def _max_pool1d(
    function: Any, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    options = kernel_size, stride, padding, dilation, ceil_mode
    return F.max_pool1d_with_indices(input, *options)[0]


def _masked_select(function: Any, input: Tensor, mask: Tensor, **options: Any) -> Tensor:
    if options or mask.dtype != torch.bool:
        return function(input, mask, **options)
    input, mask = torch.broadcast_tensors(torch.atleast_1d(input), mask)
    return input[mask]


# Each takes the function that it stands for, and then that one's arguments.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _subscript,
    Tensor.__setitem__: _subscript,
    F.max_pool1d: _max_pool1d,
    torch.masked_select: _masked_select,
    Tensor.masked_select: _masked_select,
}
