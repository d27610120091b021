"""Computes a size or a number inside the graph, on 0-d tensors, as Python would."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_bridge.ir.expressions import OPERATIONS, Expression, evaluate

_INEXACT = ("/", "float", "sqrt", "log2")


def _as_tensor(number: Any) -> Tensor:
    wide = torch.float64 if isinstance(number, float) else None
    return number if isinstance(number, Tensor) else torch.full((), number, dtype=wide)


def _folded(function: Any) -> Any:
    return lambda *parts: functools.reduce(function, map(_as_tensor, parts))


def _whole(function: Any) -> Any:
    return lambda x: function(x).long()


_ON_TENSORS = OPERATIONS | {
    **{name: _whole(getattr(torch, name)) for name in ("ceil", "floor", "round", "trunc")},
    "and": _folded(operator.and_),
    "or": _folded(operator.or_),
    "not": operator.invert,
    "max": _folded(torch.maximum),
    "min": _folded(torch.minimum),
    "float": lambda x: x,
    "sqrt": torch.sqrt,
    "log2": torch.log2,
}


def _is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)


def _apply(name: str, *operands: Any) -> Any:
    if not any(isinstance(x, Tensor) for x in operands):
        return OPERATIONS[name](*operands)
    if name in _INEXACT or any(map(_is_float, operands)):
        operands = tuple(x.double() if isinstance(x, Tensor) else x for x in operands)
    return _ON_TENSORS[name](*operands)


_OPERATIONS = {name: functools.partial(_apply, name) for name in OPERATIONS}


def in_graph(expression: Expression, symbols: Mapping[str, Tensor]) -> Any:
    """Its value, for symbols of 64 bits."""
    return evaluate(expression, symbols, _OPERATIONS)
