"""The dynamic sizes of one capture as JAX's symbolic dimensions."""

import ast
import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_bridge.drivers.export.symbols import Symbols
from torch_bridge.ir.expressions import OPERATIONS, Expression, evaluate, holds

_IN_JAX: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "max": lambda *sizes: functools.reduce(jax.core.max_dim, sizes),
    "min": lambda *sizes: functools.reduce(jax.core.min_dim, sizes),
    "**": lambda base, power: (base if type(power) is int and power >= 0 else base * 1.0) ** power,
    "float": lambda size: jnp.asarray(size).astype(float),
    "log2": jnp.log2,
    "sqrt": jnp.sqrt,
}
_FUNCTIONS = {"floordiv": "//", "mod": "%", "max": "max", "min": "min"}
_INFIX = {ast.Add: "+", ast.Mult: "*", ast.Pow: "**"}
_UNDECIDED = re.compile(r"comparison '(.+?)' (>=|<=|>|<) '(.+?)' is inconclusive")
_OPPOSITE = {">=": "<", "<=": ">", ">": "<=", "<": ">="}


class Scope:
    """JAX's dimensions, told what torch's guards and the `assumed` ones say of them."""

    def __init__(self, symbols: Symbols, assumed: list[Expression]) -> None:
        self._symbols = symbols
        self._variables = {
            name: name if re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and name not in _FUNCTIONS
            else f"size_{number}_"
            for number, name in enumerate(symbols.point)
        }  # fmt: skip
        constraints: list[str] = []
        free = self._dimensions([])
        for guard in [*symbols.guards(simplified=True), *assumed]:
            # JAX takes only some kinds of facts. The loader checks them all.
            with contextlib.suppress(Exception):
                constraint = _constraint(guard, free)
                jax.export.SymbolicScope([*constraints, constraint])
                constraints.append(constraint)
        self._sizes = self._dimensions(constraints)

    def _dimensions(self, constraints: list[str]) -> dict[str, Any]:
        scope = jax.export.SymbolicScope(constraints)
        return {
            name: jax.export.symbolic_shape(variable, scope=scope)[0]
            for name, variable in self._variables.items()
        }

    def dimension(self, size: Any) -> Any:
        """A size of torch as one of JAX."""
        if isinstance(size, torch.SymBool):
            return bool(size)
        return evaluate(self._symbols.expression(size), self._sizes, _IN_JAX)

    def assumption_for(self, error: BaseException | None) -> Expression | None:
        """If JAX failed for want of knowing how two sizes compare: how they do in the example."""
        while error is not None and not (found := _UNDECIDED.search(str(error))):
            error = error.__cause__ or error.__context__
        if error is None or found is None:
            return None
        names = {variable: name for name, variable in self._variables.items()}
        try:
            left, right = (
                _parse(ast.parse(side.replace("^", "**"), mode="eval").body, names)
                for side in found.group(1, 3)
            )
        except (SyntaxError, KeyError, AttributeError):
            return None
        guard = [found[2], left, right]
        return guard if holds(guard, self._symbols.point) else [_OPPOSITE[found[2]], left, right]


def _constraint(guard: Expression, sizes: Mapping[str, Any]) -> str:
    relation, *sides = guard
    left, right = (evaluate(side, sizes, _IN_JAX) for side in sides)
    if relation == "==":
        return f"{right} == {left}" if isinstance(left, int) else f"{left} == {right}"
    margin = {">=": 0, "<=": 0, ">": 1, "<": 1}[relation]
    larger, smaller = (left, right) if relation.startswith(">") else (right, left)
    return f"{larger} >= {smaller + margin}"


def _parse(node: Any, names: Mapping[str, str]) -> Expression:
    """One of JAX's dimensions, from the syntax tree of its printed form."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.UnaryOp):
        return ["*", -1, _parse(node.operand, names)]
    if isinstance(node, ast.Call):
        return [_FUNCTIONS[node.func.id], *(_parse(arg, names) for arg in node.args)]  # type: ignore[attr-defined]
    left, right = _parse(node.left, names), _parse(node.right, names)
    if isinstance(node.op, ast.Sub):
        return ["+", left, ["*", -1, right]]
    return [_INFIX[type(node.op)], left, right]
