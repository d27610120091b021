"""Reductions, scans, softmax, norms and losses. Padding gets the number that changes nothing."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_bridge.ir.graph import Spec
from torch_bridge.ir.schemas import schema_of
from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import extreme, masks, wide
from torch_bridge.passes.padding.rules.indexing import require_within
from torch_bridge.passes.padding.rules.reshaping import flattened
from torch_bridge.passes.padding.values import Padded, dims_of, size_of

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def _dims(p: Builder, x: Padded, *args: Any, **kwargs: Any) -> list[int]:
    named = schema_of(p.node.target).bind((x, *args), kwargs)
    return dims_of(x, named.get("dim", named.get("dims")))


def _count(x: Padded, dims: Any) -> Size:
    return size_of(tuple(x.shape[dim] for dim in dims))


def require_entries(p: Builder, x: Padded, dims: Any, least: Size = 1) -> None:
    """Guard that axes are long enough. Otherwise there has to be another trace, which raises."""
    if not all(p.decide(x.shape[dim] >= least) for dim in dims if x.ndim):
        raise Unmaskable


def _neutral(value: Any, p: Builder, x: Padded, *args: Any, **kwargs: Any) -> Any:
    return p.same(p.filled(x, value, _dims(p, x, *args, **kwargs)), *args, **kwargs)


_ZERO = "sum.default sum.dim_IntList prims::sum nansum count_nonzero any _is_any_true"
masks(*_ZERO.split(), along=())(functools.partial(_neutral, 0))
masks("prod", "prims::prod", "all", "_is_all_true", along=())(functools.partial(_neutral, 1))
masks("cumsum", "cummax", "cummin", "logcumsumexp", "_logcumsumexp", "cumprod", along="dim")(
    functools.partial(_neutral, 0)
)


def _extreme(largest: bool, p: Builder, x: Padded, *args: Any, **kwargs: Any) -> Any:
    require_entries(p, x, _dims(p, x, *args, **kwargs))
    return _neutral(extreme(x.dtype, not largest), p, x, *args, **kwargs)


def _position(largest: bool, p: Builder, x: Padded, dim: int | None, keep: bool) -> Tensor:
    if dim is not None:
        return _extreme(largest, p, x, dim, keep)
    require_entries(p, flat := flattened(p, x), [0])
    filled = p.filled(flat, extreme(x.dtype, not largest))
    return p.node.target(filled, 0).reshape(p.shape)


for _name, _largest in (("max", True), ("min", False)):
    _rule = functools.partial(_extreme, _largest)
    masks(f"a{_name}", f"{_name}.default", f"prims::a{_name}", along=())(_rule)
    masks(f"{_name}.dim", along="dim")(_rule)
    masks(f"arg{_name}", along="dim")(functools.partial(_position, _largest))


@masks("aminmax", along=())
def _aminmax(p: Builder, x: Padded, *, dim: int | None, keepdim: bool) -> Any:
    require_entries(p, x, dims := dims_of(x, dim))
    low, high = (p.filled(x, extreme(x.dtype, largest), dims) for largest in (True, False))
    return low.amin(dims, keepdim), high.amax(dims, keepdim)


def _as(x: Padded, dtype: torch.dtype) -> Padded:
    return x if x.dtype == dtype else Padded(x.tensor.to(dtype), x.axes)


def _mean(p: Builder, x: Padded, dims: list[int]) -> Tensor:
    return p.filled(x, 0, dims).sum(dims, keepdim=True) / p.size(_count(x, dims))


def _moments(p: Builder, x: Padded, dims: list[int], spent: Any = 0) -> tuple[Tensor, ...]:
    """The mean, the deviations from it, and the variance."""
    x = _as(x, wide(x.dtype))
    mean = _mean(p, x, dims)
    centred = p.filled(Padded(x.tensor - mean, x.axes), 0, dims)
    squares = (centred * centred.conj()).real if x.dtype.is_complex else centred * centred
    freedom = (p.size(_count(x, dims)).to(squares.dtype) - spent).clamp(min=0)
    return mean, centred, squares.sum(dims, keepdim=True) / freedom


@masks("mean.default", "mean.dim", along=())
def _mean_rule(p: Builder, x: Padded, *args: Any, **kwargs: Any) -> Tensor:
    if not x.varies(*(dims := _dims(p, x, *args, **kwargs))):
        return p.same(x, *args, **kwargs)
    return _mean(p, _as(_as(x, p.out.dtype), wide(p.out.dtype)), dims).reshape(p.shape)


@masks("var.correction", "var_mean.correction", "std.correction", "std_mean.correction", along=())
@masks("prims::var", along=())
def _variance(p: Builder, x: Padded, *args: Any, **kwargs: Any) -> Any:
    if not x.varies(*(dims := _dims(p, x, *args, **kwargs))):
        return p.same(x, *args, **kwargs)
    spent = schema_of(p.node.target).bind((x, *args), kwargs)["correction"]
    mean, _, variance = _moments(p, x, dims, 1 if spent is None else spent)
    spread = variance.sqrt() if p.node.target.__name__.startswith("std") else variance
    results = [spread.reshape(p.shape), mean.reshape(p.shape)]
    return results[0] if isinstance(p.out, Spec) else results


@masks("logsumexp.default", along=())
def _logsumexp(p: Builder, x: Padded, *args: Any) -> Tensor:
    return _neutral(-math.inf, p, _as(x, p.out.dtype), *args)


@masks("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", along=())
@masks("norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype", along=())
def _norm(p: Builder, x: Padded, order: Any, *args: Any, **kwargs: Any) -> Tensor:
    is_negative = order is not None and p.decide(order < 0)
    if is_negative or order == math.inf:
        require_entries(p, x, _dims(p, x, order, *args, **kwargs))
    return _neutral(math.inf if is_negative else 0, p, x, order, *args, **kwargs)


@masks("_softmax", "_safe_softmax", along=())
def _softmax(p: Builder, x: Padded, dim: int, *options: Any) -> Tensor:
    """In attention, rows of padding get plain scores too. A fused kernel cannot mask them later."""
    if x.ndim < 3 or dim not in (-1, x.ndim - 1):
        return _neutral(-math.inf, p, x, dim, *options)
    x = Padded(p.filled(x, 0, [-2], "rows"), x.axes)
    return p.same(p.filled(x, -math.inf, [-1], "columns"), dim, *options)


masks("_log_softmax", along=())(functools.partial(_neutral, -math.inf))


@masks("_softmax_backward_data", "_log_softmax_backward_data", along=())
def _softmax_backward(p: Builder, grad: Padded, y: Padded, dim: int, dtype: Any) -> Tensor:
    is_log = p.node.target is aten._log_softmax_backward_data.default
    return p.same(p.filled(grad, 0, [dim]), y if is_log else p.filled(y, 0, [dim]), dim, dtype)


def _standardized(p: Builder, x: Padded, dims: list[int], eps: float) -> tuple[Tensor, ...]:
    mean, centred, variance = _moments(p, x, dims)
    scale = (variance + eps).rsqrt()
    return centred * scale, mean, scale


def _affine(y: Tensor, weight: Padded | None, bias: Padded | None, trailing: int = 0) -> Tensor:
    for combine, x in ((torch.mul, weight), (torch.add, bias)):
        if x is not None:
            y = combine(y, x.tensor.reshape(*x.tensor.shape, *[1] * trailing))
    return y


@masks("native_layer_norm", along=())
def _layer_norm(p: Builder, x: Padded, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    if not x.varies(*(dims := list(range(x.ndim - len(shape), x.ndim)))):
        return p.same(x, shape, weight, bias, eps)
    y, mean, scale = _standardized(p, x, dims, eps)
    return _affine(y, weight, bias), mean, scale


@masks("native_group_norm", along=[1])
def _group_norm(p: Builder, x: Padded, weight: Any, bias: Any, *sizes: Any) -> Any:
    _, channels, area, groups, eps = sizes
    if is_symbolic(channels):
        raise Unmaskable(channels)
    batch, _, *space = x.tensor.shape
    if not is_symbolic(area):
        return p.same(x, weight, bias, batch, channels, area, groups, eps)
    axes = (x.axes[0], (groups,), (channels // groups,), *x.axes[2:])
    grouped = Padded(x.tensor.reshape(batch, groups, -1, *space), axes)
    y, mean, scale = _standardized(p, grouped, list(range(2, x.ndim + 1)), eps)
    y = _affine(y.reshape(x.tensor.shape), weight, bias, len(space))
    return y, mean.reshape(batch, groups), scale.reshape(batch, groups)


masks("native_batch_norm", along=())(lambda p, *args: p.same(*args))  # Only that of eval mode.


def _classes(named: dict[str, Any]) -> list[Size]:
    return [named["self"].shape[min(named["self"].ndim - 1, 1)]]


@masks("nll_loss_forward", "nll_loss2d_forward", along=_classes)
def _nll_loss(p: Builder, x: Padded, target: Padded, weight: Any, how: int, ignored: int) -> Any:
    labels = p.filled(_as(target, torch.int64), ignored)
    p.require_same(target.axes, x.axes[:1] + x.axes[2:] if x.ndim > 1 else ())
    p.require_same(weight.axes if weight else (), [x.axes[min(x.ndim - 1, 1)]])
    if is_symbolic(classes := _classes({"self": x})[0]):
        counted = Padded(labels.masked_fill(labels == ignored, 0), target.axes)
        require_within(p, counted, classes, "Target {} is out of bounds.")
    return p.same(x, labels, weight, how, ignored)


@masks("nll_loss_backward", "nll_loss2d_backward", along=_classes)
def _nll_loss_backward(p: Builder, grad: Padded, x: Padded, target: Padded, *rest: Any) -> Tensor:
    return p.same(grad, x, p.filled(_as(target, torch.int64), rest[2]), *rest)


@masks("binary_cross_entropy", along=())
def _binary_cross_entropy(p: Builder, x: Padded, target: Padded, weight: Any, how: int) -> Tensor:
    for other in filter(None, (target, weight)):
        p.require_same(other.axes, x.axes, or_one=other is weight)
    given = p.filled(x, 0), p.filled(target, 0).reshape(x.tensor.shape), weight and weight.tensor
    losses = _as(Padded(p.node.target(*given, _NONE), x.axes), wide(x.dtype))
    if how == _NONE:
        return losses.tensor
    total = p.filled(losses, 0).sum()
    return total if how == _SUM else total / p.size(size_of(x.shape))
