"""The least and the greatest value that each integer result of a JAX primitive can have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

Range = tuple[int, int]

# Each entry of the result is one of an operand's, whatever their values are.
_MOVES = """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad pvary reshape
    rev scatter select_n sharding_constraint slice split squeeze stack stop_gradient tile transpose
    unstack
"""
MOVES = frozenset(_MOVES.split())
_ADDRESSES = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "select_n": slice(0, 1),
    **{f"scatter{kind}": slice(1, 2) for kind in ("", "-add", "-max", "-min", "-mul")},
}


def addresses(equation: Any) -> range:
    """The positions of the operands that say where, and not what."""
    return range(len(equation.invars))[_ADDRESSES.get(equation.primitive.name, slice(0))]


def limits(dtype: Any) -> Range | None:
    """The range of an integer type or of bool."""
    kind = getattr(dtype, "kind", None)
    if kind in ("i", "u"):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if kind == "b" else None


def within(inner: Range, outer: Any) -> bool:
    """Whether one range lies in another."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(*ranges: Sequence[int]) -> Range:
    return min(map(min, ranges)), max(map(max, ranges))


def _size(equation: Any, axes: Sequence[int]) -> int:
    return math.prod(equation.invars[0].aval.shape[axis] for axis in axes)


def _sum(count: int, x: Range) -> Range:
    return _hull([0, count * x[0], count * x[1]])


def _gathered(equation: Any, x: Range) -> Range:
    fills = equation.params["mode"] == GatherScatterMode.FILL_OR_DROP
    return _hull(x, [int(equation.params["fill_value"])]) if fills else x


def _extreme(equation: Any, x: Range) -> Range | None:
    return x if _size(equation, equation.params["axes"]) else None


def _quotient(_: Any, x: Range, y: Range) -> Range:
    """XLA's quotient by zero is -1."""
    if y[0] <= 0:
        return _hull(x, [-x[0], -x[1], -1])
    return _hull([0, x[0] // y[0], x[1] // y[0]])


def _remainder(_: Any, x: Range, y: Range) -> Range:
    """XLA's remainder by zero is the dividend."""
    low, high = _hull(x, [0])
    return (max(low, 1 - y[1]), min(high, y[1] - 1)) if y[0] > 0 else (low, high)


def _bits(_: Any, x: Range, y: Range) -> Range:
    low, high = _hull(x, y)
    top = 2 ** max(high, -low - 1, 0).bit_length()
    return -top if low < 0 else 0, top - 1


def _masked(equation: Any, x: Range, y: Range) -> Range:
    tops = [high for low, high in (x, y) if low >= 0]
    return (0, min(tops)) if tops else _bits(equation, x, y)


# From the equation and the ranges of its operands other than addresses, as if nothing overflowed.
_RULES: dict[str, Callable[..., Range | None]] = {
    **dict.fromkeys([*MOVES, "clamp", "cummax", "cummin"], lambda _, *given: _hull(*given)),
    "abs": lambda _, x: (0, max(-x[0], x[1])),
    "add": lambda _, x, y: (x[0] + y[0], x[1] + y[1]),
    "and": _masked,
    "convert_element_type": lambda _, x: x,
    "cumsum": lambda equation, x: _sum(_size(equation, [equation.params["axis"]]), x),
    "div": _quotient,
    "gather": _gathered,
    "iota": lambda equation: (0, equation.params["shape"][equation.params["dimension"]]),
    "max": lambda _, x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "min": lambda _, x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "mul": lambda _, x, y: _hull([left * right for left in x for right in y]),
    "neg": lambda _, x: (-x[1], -x[0]),
    "or": _bits,
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "reduce_sum": lambda equation, x: _sum(_size(equation, equation.params["axes"]), x),
    "rem": _remainder,
    "shift_right_arithmetic": lambda _, x, y: _hull(x, [0]),
    "sign": lambda _, x: (-1, 1),
    "sub": lambda _, x, y: (x[0] - y[1], x[1] - y[0]),
    "xor": _bits,
}
# These give the same in every integer type that holds their operands and their results.
ANY_WIDTH = {*_RULES, "argmax", "argmin", "eq", "ge", "gt", "le", "lt", "ne", "sort", "top_k"}


def of_results(equation: Any, given: Sequence[Any]) -> list[Range | None]:
    """For each result its range, or None if it is no integer. `given` has the operands'."""
    name = equation.primitive.name
    results = [getattr(var.aval, "dtype", None) for var in equation.outvars]
    data = [x for at, x in enumerate(given) if at not in addresses(equation)]
    found: Sequence[Any] = [None] * len(results)
    if name == "sort":
        found = given
    elif name == "top_k":
        found = given[0], (0, max(equation.invars[0].aval.shape))
    elif name in ("argmax", "argmin"):
        found = [(0, _size(equation, equation.params["axes"]))]
    elif name in _RULES and None not in data and limits(results[0]):
        found = [_RULES[name](equation, *data)] * len(results)
    return [
        x if x and whole and within(x, whole) else whole
        for x, whole in zip(found, map(limits, results))
    ]
