"""Makes symbols of the sizes and numbers that depend on values, for a graph that will be padded.

Each operator whose result has such a size is written with others, which are told the size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.values import concrete, really
from torch_bridge.ir.graph import named

aten = torch.ops.aten
MOST_LISTED = 256  # Numbers of one `tolist()`.


def symbol_for(tracer: Tracer, tensor: Tensor, least: int | None = 0, most: Any = None) -> Any:
    """The one number in a traced tensor: a symbol, unless it is the same on every call."""
    recorder = tracer.recorder
    node = recorder.node(tensor)
    if recorder.has_values or not node.meta["varies"]:
        value = recorder.evaluate(node, recorder.here["where"])
        with really():
            value = value.item()
    else:
        value = None if most is None else concrete(most)
    if not node.meta["varies"]:
        return value
    if value is None or not is_ordinary(value):
        value = recorder.read_value(tensor)
        with really():
            return value.item()
    name = f"value {len(recorder.symbols.point)}"
    symbol = recorder.symbols.add(name, value, least)
    recorder.emit(named, (node, name, most), {}, None, guess=True)
    return symbol


def is_ordinary(number: Any) -> bool:
    """Whether a symbol can stand for a number. It has to be finite, and survive 32-bit floats."""
    if type(number) is int:
        return abs(number) < 2**53
    return type(number) is float and (number == 0 or 2.0**-126 <= abs(number) < 2.0**127)


def _nonzero(tracer: Tracer, x: Tensor) -> Tensor:
    count = symbol_for(tracer, torch.count_nonzero(x), most=x.numel())
    return torch.nonzero_static(x, size=count, fill_value=0)


def _index(tracer: Tracer, x: Tensor, indices: list[Tensor | None]) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    spelled: list[Any] = []
    for index in indices:
        if not is_mask(index):
            spelled.append(index)
        elif index.shape == x.shape[len(spelled) :][: index.ndim]:  # type: ignore[union-attr]
            spelled += _nonzero(tracer, index).unbind(1)  # type: ignore[arg-type]
        else:
            return NotImplemented
    return aten.index(x, spelled)


def is_mask(index: Any) -> bool:
    """Whether an entry of a subscript selects by truth."""
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _distinct(
    tracer: Tracer, x: Tensor, sorts: bool, with_inverse: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    flat, size = x.reshape(-1), x.numel()
    places = torch.arange(size, device=x.device)
    values, order = flat.sort(stable=True) if sorts else (flat, places)
    starts = (values != values.roll(1, 0)) | (places == 0)
    firsts = _nonzero(tracer, starts)[:, 0]
    inverse = counts = places.new_empty(0)
    if with_inverse:
        inverse = places.scatter(0, order, starts.cumsum(0) - 1).reshape(x.shape)
    if with_counts:
        counts = torch.cat([firsts, firsts.new_full((1,), size)]).diff()
    return values.index_select(0, firsts), inverse, counts


def _unique(tracer: Tracer, x: Tensor, _sorted: bool, inverse: bool, counts: bool) -> Any:
    return _distinct(tracer, x, True, inverse or counts, counts)


def _consecutive(tracer: Tracer, x: Tensor, inverse: bool, counts: bool, dim: Any) -> Any:
    return _distinct(tracer, x, False, inverse, counts) if dim is None else NotImplemented


def _bincount(tracer: Tracer, x: Tensor, weights: Tensor | None, least: Any) -> Any:
    if x.ndim != 1 or x.is_floating_point() or x.dtype == torch.bool or least < 0:
        return NotImplemented
    x = x.long()
    aten._assert_async((x >= 0).all(), "bincount only supports non-negative inputs")
    size = symbol_for(tracer, torch.cat([x + 1, x.new_full((1,), least)]).max())
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, x, weights)


def _repeat_interleave(tracer: Tracer, repeats: Tensor, *, output_size: Any) -> Any:
    if output_size is not None:
        return NotImplemented
    size = symbol_for(tracer, repeats.clamp(min=0).sum())
    return aten.repeat_interleave(repeats, output_size=size)


# Each runs under the tracer, and may return NotImplemented.
HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten._unique2.default: _unique,
    aten.unique_consecutive.default: _consecutive,
    aten.bincount.default: _bincount,
    aten.repeat_interleave.Tensor: _repeat_interleave,
}
