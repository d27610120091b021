"""Sorts and searches. Sorts are stable, so padding that ties with a true entry comes after it."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import extreme, masks
from torch_bridge.passes.padding.rules.reductions import require_entries
from torch_bridge.passes.padding.rules.reshaping import flattened
from torch_bridge.passes.padding.values import Padded

aten = torch.ops.aten


def _last(p: Builder, x: Padded, dim: int, descending: bool = False) -> Tensor:
    """A tensor whose padding sorts last. NaN is larger than every number."""
    largest = math.nan if x.dtype.is_floating_point else extreme(x.dtype, True)
    return p.filled(x, extreme(x.dtype, False) if descending else largest, [dim])


@masks("sort.default", along="dim")
def _sort(p: Builder, x: Padded, dim: int, descending: bool) -> Any:
    return p.same(_last(p, x, dim, descending), dim, descending)


@masks("sort.stable", along="dim")
def _stable_sort(p: Builder, x: Padded, **options: Any) -> Any:
    return p.same(_last(p, x, options["dim"], options["descending"]), **options)


@masks("topk", along="dim")
def _topk(p: Builder, x: Padded, k: Size, dim: int, largest: bool, ordered: bool) -> Any:
    require_entries(p, x, [dim], k)
    filled = _last(p, x, dim, largest)
    return filled.topk(min(p.room(k), filled.shape[dim]), dim, largest, ordered)


def _ranked(p: Builder, x: Padded, dim: int, ranks: Any) -> list[Tensor]:
    ordered = _last(p, x, dim).sort(dim=dim, stable=True)
    ranks = torch.zeros_like(ordered.indices.narrow(dim, 0, 1)) + ranks
    return [part.gather(dim, ranks).reshape(p.shape) for part in ordered]


@masks("kthvalue.default", along="dim")
def _kthvalue(p: Builder, x: Padded, k: Size, dim: int, keep: bool) -> Any:
    require_entries(p, x, [dim], k)
    return _ranked(p, x, dim, p.size(k) - 1)


@masks("median.default", "median.dim", "nanmedian.default", "nanmedian.dim", along="dim")
def _median(p: Builder, x: Padded, dim: int | None = None, keep: bool = False) -> Any:
    if dim is None:
        return _median(p, flattened(p, x), 0)[0]
    require_entries(p, x, [dim])
    numbers = p.filled(Padded(x.tensor == x.tensor, x.axes), 0, [dim]).sum(dim, keepdim=True)
    ranks = (numbers - 1).clamp(min=0) // 2
    if p.node.target.overloadpacket is aten.median:
        ranks = torch.where(numbers < p.size(x.shape[dim]), numbers, ranks)
    return _ranked(p, x, dim, ranks)


@masks("searchsorted", along=())
def _searchsorted(p: Builder, rows: Padded, values: Any, **options: Any) -> Tensor:
    if rows.varies(-1) or (options["sorter"] is not None and rows.varies(*range(rows.ndim))):
        raise Unmaskable(*rows.shape)
    return p.same(rows, values, **options)


@masks("bucketize", "isin.Tensor_Scalar", along=())
def _look_up(p: Builder, values: Any, table: Any, **options: Any) -> Tensor:
    if isinstance(table, Padded) and table.varies(*range(table.ndim)):
        raise Unmaskable(*table.shape)
    return p.same(values, table, **options)


@masks("isin.Tensor_Tensor", along=())
def _isin(p: Builder, values: Padded, table: Padded, *, assume_unique: bool, invert: bool) -> Any:
    require_entries(p, table, range(table.ndim))
    tests, mask = table.tensor, p.mask(table)
    tests = tests if mask is None else torch.where(mask, tests.reshape(-1)[0], tests)
    return p.same(values, tests, assume_unique=False, invert=invert)


@masks("histc", along=())
def _histc(p: Builder, x: Padded, bins: int, low: Any, high: Any) -> Tensor:
    if is_symbolic(high - low) or low == high:
        raise Unmaskable
    outside = math.nan if x.dtype.is_floating_point else math.floor(low) - 1
    return p.same(p.filled(x, outside), bins, low, high)
