"""Functions of torch that would fix a symbolic size or not check it, written in another way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_bridge.capture.counts import is_mask

_INDICES = (torch.int64, torch.int32)


def _width(entry: Any) -> int:
    """How many axes an entry of a subscript reads."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    return entry.ndim if isinstance(entry, Tensor) and is_mask(entry) else 1


def _with_numbers(entry: Any) -> Any:
    """An entry of a subscript, with the number for a tensor that torch would read as one."""
    if type(entry) is slice:
        return slice(*map(_with_numbers, (entry.start, entry.stop, entry.step)))
    is_number = isinstance(entry, Tensor) and entry.dtype in _INDICES and not entry.ndim
    return entry.item() if is_number else entry


def _subscript(function: Any, x: Tensor, index: Any, *value: Any) -> Any:
    """torch too applies the integers of a subscript before all else."""
    index = tuple(map(_with_numbers, index)) if type(index) is tuple else _with_numbers(index)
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


def _average_pool(rank: int, function: Any, input: Tensor, output_size: Any) -> Tensor:
    """torch takes the mean too, but may then set the strides of the result."""
    is_global = output_size in (1, (1,) * rank, [1] * rank) and input.ndim == rank + 2
    if is_global and all(size > 0 for size in input.shape[1:]):
        return input.mean(list(range(-rank, 0)), keepdim=True)
    return function(input, output_size)


def _interpolate(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its form for symbolic sizes leaves out the kernel's check."""
    result = function(*args, **kwargs)
    if not all(size > 0 for size in result.shape[2:]):
        raise RuntimeError("Input and output sizes should be greater than 0")
    return result


def _scatter(function: Any, input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Their shape functions do not look at `src`."""
    view = getattr(torch.ops.aten, function.__name__.removesuffix("_scatter"))
    if view(input, *args, **kwargs).shape != src.shape:
        raise RuntimeError("expected src to have a size equal to the slice of self")
    return function(input, src, *args, **kwargs)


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
    F.adaptive_avg_pool1d: functools.partial(_average_pool, 1),
    F.adaptive_avg_pool2d: functools.partial(_average_pool, 2),
    F.interpolate: _interpolate,
    **{
        getattr(owner, f"{view}_scatter"): _scatter
        for owner in (torch, Tensor)
        for view in ("slice", "select", "diagonal")
    },
    torch.masked_select: _masked_select,
    Tensor.masked_select: _masked_select,
}
