"""Arithmetic on named sizes, in a form that JSON can hold.

An expression is a number, a bool, the name of a symbol, or a list of an operation and its operands.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Expression = Any

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: functools.reduce(operator.add, terms),
    "*": lambda *factors: functools.reduce(operator.mul, factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
    "not": operator.not_,
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "log2": math.log2,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
    "trunc": math.trunc,
}


def evaluate(
    expression: Expression,
    sizes: Mapping[str, Any],
    operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
) -> Any:
    """The value of an expression at these sizes."""
    if isinstance(expression, list):
        name, *operands = expression
        return operations[name](*(evaluate(operand, sizes, operations) for operand in operands))
    return sizes[expression] if isinstance(expression, str) else expression


def holds(guard: Expression, sizes: Mapping[str, int]) -> bool:
    """Whether a condition is true at these sizes. One that has no value there is not."""
    try:
        return bool(evaluate(guard, sizes))
    except (ArithmeticError, ValueError):
        return False


def atoms(expression: Expression) -> Iterator[Any]:
    """The names and numbers in an expression."""
    if isinstance(expression, list):
        for operand in expression[1:]:
            yield from atoms(operand)
    else:
        yield expression


def show(expression: Expression, nested: bool = False) -> str:
    """An expression as a person would write it."""
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name.isalnum() and name not in ("and", "or"):
        return f"{name}({', '.join(map(show, operands))})"
    text = f" {name} ".join(show(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text


def linear(size: Expression) -> tuple[str, int, int]:
    """The name, factor and offset of a dynamic axis: "n" or ["+", ["*", factor, "n"], offset]."""
    if isinstance(size, str):
        return size, 1, 0
    _, (_, factor, name), offset = size
    return name, factor, offset
