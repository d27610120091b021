"""Reads and writes at indices, which are checked against true sizes. Padding writes nothing."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torch_bridge.capture.counts import is_mask
from torch_bridge.ir.graph import Spec
from torch_bridge.ops.axes import resized
from torch_bridge.ops.padding import require_range
from torch_bridge.passes.padding.bounds import Size, Unmaskable, plain
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks
from torch_bridge.passes.padding.rules.reshaping import flattened, reshaped
from torch_bridge.passes.padding.values import Axis, Padded, size_of

aten = torch.ops.aten
Indices = Sequence[Padded | None]


def require_within(p: Builder, index: Padded, size: Size, message: str, wrap: bool = False) -> None:
    """Check an index whose padding is zero. That is in range even if there is nothing else."""
    high = plain(sympy.Max(size, 1 - sympy.Min(size_of(index.shape), 1)))
    p.emit(require_range, None, index, p.size(-size if wrap else 0), p.size(high), message)


def _checked(p: Builder, index: Padded, x: Padded, dim: int, wrap: bool = False) -> Tensor:
    """An index that is in range in its padding too, and not negative if the axis has padding."""
    filled = p.filled(index, 0)
    if not x.varies(dim):
        return filled
    message = f"index {{}} is out of range for dimension {dim % x.ndim}"
    require_within(p, Padded(filled, index.axes), x.shape[dim], message, wrap)
    return torch.where(filled < 0, filled + p.size(x.shape[dim]), filled) if wrap else filled


def _indexed(named: dict[str, Any]) -> list[Size]:
    x = named.get("self") or named["weight"]
    return list(x.shape[named.get("dim", 0) :][:1])


@masks("embedding", along=_indexed)
def _embedding(p: Builder, weight: Padded, index: Padded, padding: Size, *options: Any) -> Tensor:
    return p.same(weight, _checked(p, index, weight, 0), padding, *options)


@masks("embedding_dense_backward", along=lambda named: [named["num_weights"]])
def _embedding_backward(p: Builder, grad: Padded, index: Padded, rows: Size, *options: Any) -> Any:
    """Its rule drops what is out of range."""
    if options[1]:
        raise Unmaskable
    return p.same(grad, p.filled(index, p.room(rows)), p.room(rows), *options)


@masks("index_select.default", along=_indexed)
def _index_select(p: Builder, x: Padded, dim: int, index: Padded) -> Tensor:
    return x.tensor.index_select(dim, _checked(p, index, x, dim))


def _with_corners(named: dict[str, Any]) -> list[Size]:
    """Off its own axis, an index takes a corner of a larger tensor."""
    operands = [x for x in map(named.get, ("self", "index", "src")) if isinstance(x, Padded)]
    columns = enumerate(zip(*(x.shape for x in operands)))
    own = named["dim"] % max(operands[0].ndim, 1)
    corners = [
        size for dim, sizes in columns if dim != own and len(set(sizes)) > 1 for size in sizes
    ]
    along = [x.shape[own] for x in operands[1:] if x.ndim]
    return [*_indexed(named), *corners, *(along if len(set(along)) > 1 else ())]


def _require_inside(p: Builder, index: Padded, x: Padded, but: int | None = None) -> None:
    for dim, sizes in enumerate(zip(index.shape, x.shape)):
        if dim != but and not p.decide(sizes[0] <= sizes[1]):
            raise Unmaskable


def _covering(p: Builder, x: Tensor, index: Tensor, dim: int) -> Tensor:
    rooms = list(map(max, x.shape, index.shape))
    return p.fit(x, resized(rooms, dim % x.ndim, x.shape[dim]))


@masks("gather.default", along=_with_corners)
def _gather(p: Builder, x: Padded, dim: int, index: Padded, *, sparse_grad: bool) -> Tensor:
    _require_inside(p, index, x, dim % x.ndim)
    return _covering(p, x.tensor, index.tensor, dim).gather(dim, _checked(p, index, x, dim))


def _aside(p: Builder, x: Padded, dim: int, index: Padded, wrap: bool = False) -> Tensor:
    """An index whose padding points just past the end of the tensor's room. It has been checked."""
    places = _checked(p, index, x, dim, wrap)
    if not x.varies(dim):
        size = x.shape[dim]
        message = f"index {{}} is out of range for dimension {dim % x.ndim} of size {size}"
        require_within(p, Padded(places, index.axes), size, message, wrap)
    return p.filled(Padded(places, index.axes), x.tensor.shape[dim])


@masks("scatter", "scatter_add.default", "scatter_reduce", along=_with_corners)
def _scatter(
    p: Builder, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **options: Any
) -> Any:
    base, operator = _covering(p, x.tensor, index.tensor, dim), p.node.target
    _require_inside(p, index, x, dim % x.ndim)
    if isinstance(source, Padded):
        _require_inside(p, index, source)
        source = p.fit(source.tensor, index.tensor.shape)
    if operator is aten.scatter_add.default:
        zeroed = p.filled(Padded(source, index.axes), 0)
        return operator(base, dim, _checked(p, index, x, dim), zeroed)
    spare = p.fit_axis(base, dim, base.shape[dim] + 1)
    written = operator(spare, dim, _aside(p, x, dim, index), source, *args, **options)
    return written.narrow(dim, 0, base.shape[dim])


@masks("index_reduce", along=_indexed)
def _index_reduce(
    p: Builder, x: Padded, dim: int, index: Padded, source: Padded, *args: Any, **options: Any
) -> Any:
    room = x.tensor.shape[dim]
    p.require_same(source.axes, resized(x.axes, dim % x.ndim, index.axes[0]))
    spare, places = p.fit_axis(x.tensor, dim, room + 1), _aside(p, x, dim, index)
    return p.node.target(spare, dim, places, source.tensor, *args, **options).narrow(dim, 0, room)


def _put(p: Builder, x: Padded, places: list[Any], values: Any, accumulate: bool) -> Tensor:
    """That operator's rule drops what is out of range."""
    spec = Spec(tuple(x.tensor.shape), x.dtype)
    return p.emit(aten._unsafe_index_put.default, spec, x, places, values, accumulate)


@masks("index_add.default", "index_copy.default", "index_fill", along=_indexed)
def _put_slices(p: Builder, x: Padded, dim: int, index: Padded, source: Any, alpha: Any = 1) -> Any:
    kind = p.node.target.overloadpacket
    values = source.tensor if isinstance(source, Padded) else x.tensor.new_full((), source)
    if values.ndim:
        p.require_same(source.axes, resized(x.axes, dim % x.ndim, (*index.axes, (1,))[0]))
    values = values if alpha == 1 else values * p.value(alpha)
    places = _aside(p, x, dim, index, wrap=kind is aten.index_fill).reshape(-1)
    return _put(p, x, [None] * (dim % x.ndim) + [places], values, kind is aten.index_add)


def _subscripted(named: dict[str, Any]) -> list[Size]:
    """The axes that a subscript reads, and that of the entries which a mask selects."""
    x, dim = named["self"], 0
    found: list[Size] = []
    for index in named["indices"]:
        width = index.ndim if is_mask(index) else 1
        found += x.shape[dim : dim + width] if index is not None else ()
        dim += width
    selects = "values" in named and any(map(is_mask, named["indices"]))
    return found + list(named["values"].shape if selects else ())


@masks("index.Tensor", "_unsafe_index", along=_subscripted)
def _index(p: Builder, x: Padded, indices: Indices) -> Tensor:
    if any(map(is_mask, indices)):
        raise Unmaskable
    if p.node.target is aten._unsafe_index.Tensor:
        places = [i and _wrapped(p, i.tensor, x, dim) for dim, i in enumerate(indices)]
    else:
        places = [i and _checked(p, i, x, dim, wrap=True) for dim, i in enumerate(indices)]
    return p.node.target(x.tensor, places)


def _wrapped(p: Builder, index: Tensor, x: Padded, dim: int) -> Tensor:
    return torch.where(index < 0, index + p.size(x.shape[dim]), index) if x.varies(dim) else index


def _selection(p: Builder, x: Padded, given: dict[int, Padded]) -> tuple[Axis, ...]:
    """The axes of `x[indices]`, for indices by the axis that they read."""
    chosen: tuple[Axis, ...] = ()
    for index in given.values():
        p.require_same(chosen, index.axes, or_one=True)
        pairs = itertools.zip_longest(chosen[::-1], index.axes[::-1], fillvalue=(1,))
        chosen = tuple(other if one == (1,) else one for one, other in pairs)[::-1]
    rest = [axis for dim, axis in enumerate(x.axes) if dim not in given]
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    return (*rest[:at], *chosen, *rest[at:])


@masks("index_put", "_index_put_impl", "_unsafe_index_put", along=_subscripted)
def _index_put(
    p: Builder, x: Padded, indices: Indices, values: Padded, accumulate: bool, *_: Any
) -> Any:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not any(map(is_mask, indices)):
        places = [i and _aside(p, x, dim, i, wrap=True) for dim, i in enumerate(indices)]
        p.require_same(values.axes, _selection(p, x, given), or_one=True)
        return _put(p, x, places, values, accumulate)
    if len(given) != 1:
        raise Unmaskable
    ((dim, mask),) = given.items()
    p.require_same(mask.axes, x.axes[dim : dim + mask.ndim])
    chosen, at = p.filled(mask, 0), values.ndim - (x.ndim - dim - mask.ndim) - 1
    entries = values.axes[at] if at >= 0 else (1,)
    p.require_same(values.axes, (*x.axes[:dim], entries, *x.axes[dim + mask.ndim :]), or_one=True)
    if entries == (1,):
        return p.same(x, [*indices[:dim], chosen], values, accumulate)
    length, shape = p.size(values.shape[at]), chosen.shape
    fits = (torch.count_nonzero(chosen) == length) | (length == 1)
    aten._assert_async(fits, "a mask selects another number of entries than it is assigned")
    ranks = (chosen.reshape(-1).bool().cumsum(0) - 1).clamp(max=length - 1)
    spread = p.pick(values.tensor, at, ranks.reshape(shape)).to(x.dtype)
    spread = spread.reshape(spread.shape[-x.ndim :])
    chosen = chosen.bool().reshape(*shape, *[1] * (x.ndim - dim - mask.ndim))
    return torch.where(chosen, x.tensor + spread if accumulate else spread, x.tensor)


@masks("take")
def _take(p: Builder, x: Padded, index: Padded) -> Tensor:
    flat = flattened(p, x)
    return flat.tensor.take(_checked(p, index, flat, 0, wrap=True))


@masks("nonzero_static")
def _nonzero_static(p: Builder, x: Padded, *, size: Size, fill_value: int) -> Tensor:
    return p.same(p.filled(x, 0), size=p.room(size), fill_value=fill_value)


def _selected(p: Builder, mask: Padded, like: Sequence[Size]) -> Tensor:
    axes = p.axes_for(like)
    return p.filled(Padded(mask.tensor.expand(list(map(p.length, axes))), axes), 0)


@masks("masked_scatter", along=())
def _masked_scatter(p: Builder, x: Padded, mask: Padded, source: Padded) -> Tensor:
    chosen, flat = _selected(p, mask, p.out.shape), flattened(p, source)
    if flat.varies(0):
        message = "masked_scatter has fewer values than its mask selects"
        aten._assert_async(torch.count_nonzero(chosen) <= p.size(flat.shape[0]), message)
    return p.same(x, chosen, flat)


@masks("masked_scatter_backward", along=())
def _masked_scatter_backward(p: Builder, grad: Padded, mask: Padded, sizes: Any) -> Padded:
    count = size_of(tuple(sizes))
    spec, chosen = Spec((p.room(count),), grad.dtype), _selected(p, mask, grad.shape)
    flat = p.emit(p.node.target, spec, grad, chosen, list(spec.shape))
    return reshaped(p, Padded(flat, ((count,),)), sizes)


@masks("repeat_interleave.Tensor")
def _repeat_interleave(p: Builder, repeats: Padded, *, output_size: Size) -> Tensor:
    counts = p.filled(repeats, 0)
    aten._assert_async((counts >= 0).all(), "repeats can not be negative")
    aten._assert_async(counts.sum() == p.size(output_size), "the repeats do not add up to the size")
    return torch.searchsorted(counts.cumsum(0), torch.arange(p.shape[0]), right=True)
