"""The dynamic sizes of one capture as torch's symbols, and all that torch assumed about them."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy

from torch_bridge.compat.torch_symbolic import ConstantSource, DimDynamic, ShapeEnv
from torch_bridge.drivers.export.expressions import Expression
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import SYMBOLIC

_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "abs": "Abs",
    "ceil": "CeilToInt ceiling",
    "float": "ToFloat",
    "floor": "FloorToInt floor",
    "log2": "OpaqueUnaryFn_log2",
    "max": "Max",
    "min": "Min",
    "round": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "trunc": "TruncToInt",
}
_OPERATIONS = {kind: name for name, kinds in _CLASSES.items() for kind in kinds.split()}


class Symbols:
    """Symbols whose examples are `point`. torch takes a symbol to be at least 2, so a 1 stays 1."""

    def __init__(self, point: Mapping[str, int]) -> None:
        self.point = dict(point)
        self.sizes: dict[str, Any] = dict(point)
        self.shape_env: Any = None
        self._names: dict[Any, str] = {}
        for name, size in point.items():
            if size > 1:
                self.shape_env = self.shape_env or ShapeEnv(
                    allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
                )
                source = ConstantSource(f"size{len(self._names)}")
                symbol = self.shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
                self.sizes[name] = self.shape_env.create_symintnode(symbol, hint=size)
                self._names[symbol] = name

    def expression(self, size: Any) -> Expression:
        """A number or a symbolic one, with the equalities that torch has found applied."""
        if not isinstance(size, SYMBOLIC):
            return size
        return self._convert(self.shape_env.replace(size.node.expr))

    def guards(self, simplified: bool = False) -> list[Expression]:
        """Conditions under which the capture so far is valid, in the order in which they arose.

        If `simplified`, they mention only the names that are left in `expression`s.
        """
        found = [["==", name, 1] for name, size in self.point.items() if size == 1]
        found += [[">=", name, 2] for name in self._names.values()]
        env = self.shape_env
        if env is None:
            return [] if simplified else found
        facts = [guard.expr for guard in env.guards]
        facts += [item.expr for items in env.deferred_runtime_asserts.values() for item in items]
        for symbol in self._names:  # Some of torch's checks narrow a symbol and leave no guard.
            bounds = env.var_to_range[symbol]
            facts.append(symbol >= bounds.lower)
            if bounds.upper.is_Integer:
                facts.append(symbol <= bounds.upper)
            facts.append(sympy.Eq(symbol, env.replace(symbol)))
        if simplified:
            found, facts = [], [fact.xreplace(self._replacements()) for fact in facts]
        for guard in map(self._convert, facts):
            if guard is not True and guard not in found:
                found.append(guard)
        return found

    def _replacements(self) -> dict[Any, Any]:
        return {symbol: self.shape_env.replace(symbol) for symbol in self._names}

    def _convert(self, term: Any) -> Expression:
        if term in (sympy.true, sympy.false) and not term.is_Number:
            return bool(term)
        if term.is_Integer or term.is_Float:
            return int(term) if term.is_Integer else float(term)
        if term.is_Rational:
            return ["/", term.p, term.q]
        if term in self._names:
            return self._names[term]
        kind = type(term).__name__
        if kind not in _OPERATIONS:
            raise Untraceable(f"the model computes {term} from a dynamic size, which has no export")
        expression = [_OPERATIONS[kind], *map(self._convert, term.args)]
        return _without_floats(expression)


def _without_floats(expression: list[Any]) -> Expression:
    """A rounded quotient, such as `int(n * 0.5)`, in integers: a shape of JAX has no floats."""
    name, operand = expression[:2]
    if name not in ("floor", "ceil", "trunc") or (ratio := _ratio(operand)) is None:
        return expression
    top, bottom = ratio
    if name == "ceil":
        return ["*", -1, ["//", ["*", -1, top], bottom]]
    if name == "floor":
        return ["//", top, bottom]
    above, below = (["max", ["*", sign, top], 0] for sign in (1, -1))
    return ["+", ["//", above, bottom], ["*", -1, ["//", below, bottom]]]


def _ratio(expression: Expression) -> tuple[Expression, int] | None:
    """An expression as an integer over a positive constant, if floats compute just that."""
    if isinstance(expression, float):
        exact = Fraction(expression)
        return (exact.numerator, exact.denominator) if exact.denominator <= 1024 else None
    if not isinstance(expression, list) or _is_whole(expression):
        return expression, 1
    name, *operands = expression
    if name == "/" and (of := _ratio(operands[0])) and _is_exact(operands[0]):
        by = _ratio(operands[1]) if isinstance(operands[1], (int, float)) else None
        return (["*", of[0], by[1]], of[1] * by[0]) if by and by[0] > 0 else None
    parts = [_ratio(operand) for operand in operands]
    if name not in ("float", "*", "+") or not _is_exact(expression) or None in parts:
        return None
    (top, bottom), *rest = filter(None, parts)
    for other, under in rest:
        top = ["*", top, other] if name == "*" else ["+", ["*", top, under], ["*", other, bottom]]
        bottom *= under
    return top, bottom


def _is_whole(expression: Expression) -> bool:
    if not isinstance(expression, list):
        return not isinstance(expression, float)
    return expression[0] in ("+", "*", "//", "%", "max", "min") and all(
        map(_is_whole, expression[1:])
    )


def _is_exact(expression: Expression) -> bool:
    """Whether no division rounds on the way."""
    return not isinstance(expression, list) or (
        expression[0] != "/" and all(map(_is_exact, expression[1:]))
    )
