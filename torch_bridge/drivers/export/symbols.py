"""The dynamic sizes of one capture for an export, and its guards in a form that JAX takes."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from torch_bridge.capture import symbols
from torch_bridge.ir.expressions import Expression


class Symbols(symbols.Symbols):
    """Symbols whose examples are `point`. torch takes a symbol to be at least 2, so a 1 stays 1."""

    def __init__(self, point: Mapping[str, int]) -> None:
        super().__init__()
        self.point, self.sizes = dict(point), dict(point)
        for name, size in point.items():
            if size > 1:
                self.add(name, size, 2)

    def guards(self, simplified: bool = False) -> list[Expression]:
        """Conditions under which the capture so far is valid, in the order in which they arose.

        If `simplified`, they mention only the names that are left in `expression`s.
        """
        found = [["==", name, 1] for name, size in self.point.items() if size == 1]
        found += [[">=", name, 2] for name in self.names.values()]
        facts = self.facts()
        if simplified:
            replacements = {symbol: self.shape_env.replace(symbol) for symbol in self.names}
            found, facts = [], [fact.xreplace(replacements) for fact in facts]
        for guard in map(self.convert, facts):
            if guard is not True and guard not in found:
                found.append(guard)
        return found

    def convert(self, term: Any) -> Expression:
        """A term of sympy's in our form, in integers where it can be."""
        expression = super().convert(term)
        return _without_floats(expression) if isinstance(expression, list) else expression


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
