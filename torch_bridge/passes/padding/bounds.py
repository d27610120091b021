"""How much room each symbolic size gets, and the guards under which that is enough."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sympy

from torch_bridge.capture.symbols import Symbols
from torch_bridge.ir.expressions import evaluate, holds
from torch_bridge.ir.graph import SYMBOLIC
from torch_bridge.ir.sizes import bucket

Size = Any  # A number, or a term of sympy's over the symbols.
_MOST_POINTS = 256  # At which a size that does not simply grow is tried.
_RISING = ("Add", "Mul", "Max", "Min", "ToFloat", "TruncToInt", "FloorToInt", "CeilToInt")


class Unmaskable(Exception):
    """An operator needs the exact values of the symbols in these sizes, or of all that it has."""


def is_symbolic(size: Any) -> bool:
    """Whether a size or a number can differ between calls."""
    return isinstance(size, sympy.Basic)


def plain(term: Any) -> Size:
    """A term in one form for equal sizes, or the number that it is."""
    if not is_symbolic(term):
        return term
    if term.free_symbols:
        return sympy.expand(term) if term.is_integer else term
    if term in (sympy.true, sympy.false) and not term.is_Number:
        return bool(term)
    return int(term) if term.is_Integer else float(term)


class Bounds:
    """`tops` has the buckets of the call's axes. `pinned` symbols keep the values that they have.

    Any other symbol gets room for twice its present value, and twice that for each of `misses`
    after the first. For None, a count gets all the room that it could ever need.
    """

    def __init__(
        self, symbols: Symbols, tops: Mapping[str, int], pinned: Collection[str], misses: int | None
    ) -> None:
        self.symbols, self._misses = symbols, misses
        self._declared, self._point = dict(tops), symbols.point
        self._fixed = {
            symbol: sympy.sympify(self._point[name])
            for symbol, name in symbols.names.items()
            if name in pinned
        }
        self.most: dict[str, Size] = {}  # What a count cannot exceed.
        self.guards: dict[Any, None] = {}
        for fact in symbols.facts():
            self.require(fact.xreplace(self._fixed))
        self._tops: dict[Any, int] = {}
        self._rooms: dict[Any, int] = {}
        self._terms: dict[Any, Size] = {}

    def size(self, value: Any) -> Size:
        """An argument of the symbolic graph, with a term for a symbolic number."""
        if not isinstance(value, SYMBOLIC):
            return value
        term = self.symbols.term(value)
        if term not in self._terms:
            self._terms[term] = self._simplest(plain(term.xreplace(self._fixed)))
        return self._terms[term]

    def _simplest(self, size: Size) -> Size:
        """Counts that are known to add up to a size, say, are that size."""
        for guard in self.guards if is_symbolic(size) and size.is_integer else ():
            if isinstance(guard, sympy.Eq) and guard.free_symbols <= size.free_symbols:
                zero = sympy.expand(guard.lhs - guard.rhs)
                parts, own = zero.as_coefficients_dict(), size.as_coefficients_dict()
                forms = (size - own[x] / factor * zero for x, factor in parts.items() if x != 1)
                best = min((size, *map(sympy.expand, forms)), key=sympy.count_ops)
                if best != size and best.is_integer:
                    return self._simplest(plain(best))
        return size

    def names(self, sizes: Iterable[Size]) -> set[str]:
        """Those of the symbols in some sizes."""
        found = (s for size in sizes if is_symbolic(size) for s in size.free_symbols)
        return {self.symbols.names[symbol] for symbol in found}

    def hint(self, size: Size) -> Any:
        """Its value in the call that was captured."""
        return evaluate(self.symbols.convert(size), self._point) if is_symbolic(size) else size

    def decide(self, condition: Any) -> bool:
        """Whether a condition holds in that call. It has to be the same in every other."""
        if not is_symbolic(condition):
            return bool(condition)
        answer = bool(self.hint(condition))
        self.require(condition if answer else ~condition)
        return answer

    def require(self, condition: Any) -> None:
        """Add a guard, unless it always holds."""
        if is_symbolic(condition) and condition.free_symbols and not self._is_given(condition):
            self.guards[condition] = None

    def _is_given(self, condition: Any) -> bool:
        """A count is not negative."""
        is_sign = isinstance(condition, sympy.GreaterThan) and condition.rhs == 0
        return is_sign and self.symbols.names.get(condition.lhs) in self.symbols.counts

    def may_be_equal(self, one: Size, other: Size) -> bool:
        """Whether a guard could be what makes two sizes equal."""
        symbols = sympy.sympify(one - other).free_symbols
        return any(guard.has(sympy.Eq) and guard.free_symbols & symbols for guard in self.guards)

    def room(self, size: Size) -> int:
        """The length of an axis that has this size and its padding."""
        if not is_symbolic(size):
            return size
        if size not in self._rooms:
            symbols = sorted(size.free_symbols, key=str)
            tops = {self.symbols.names[symbol]: self._top(symbol) for symbol in symbols}
            expression = self.symbols.convert(size)
            if self._rises(size):
                self._rooms[size] = max(round(evaluate(expression, tops)), 1)
            else:
                self._rooms[size] = max(self._largest(expression, tops), 1)
                self.require(size <= self._rooms[size])
        return self._rooms[size]

    def _rises(self, size: Any, may_be_negative: bool = True) -> bool:
        """Whether a size is largest where its symbols are."""
        kind = type(size).__name__
        if size.is_Number:
            return may_be_negative or bool(size >= 0)
        if size.is_Symbol:
            is_size = self.symbols.names[size] in (*self._declared, *self.symbols.counts)
            return may_be_negative or is_size
        if kind in ("FloorDiv", "CleanDiv"):
            is_fixed = size.args[1].is_Number and bool(size.args[1] > 0)
            return is_fixed and self._rises(size.args[0], may_be_negative)
        inner = may_be_negative and kind != "Mul"
        return kind in _RISING and all(self._rises(part, inner) for part in size.args)

    def _largest(self, expression: Any, tops: dict[str, int]) -> int:
        each = int(_MOST_POINTS ** (1 / len(tops)))
        lowest = {name: self._lowest(name) for name in tops}
        points = [tops, lowest, self._point]
        if each > 2:
            near = ([lowest[n], *range(top, lowest[n], -1)[:each]] for n, top in tops.items())
            points += [dict(zip(tops, values)) for values in itertools.product(*near)]
        found = []
        for point in points:
            with contextlib.suppress(ArithmeticError, ValueError, TypeError):
                found.append(round(evaluate(expression, point)))
        return max(found)

    def _range(self, name: str) -> Any:
        symbol = next(symbol for symbol, own in self.symbols.names.items() if own == name)
        return self.symbols.shape_env.var_to_range[symbol]

    def _lowest(self, name: str) -> int:
        lower = self._range(name).lower
        return int(lower) if lower.is_Integer else min(self._point[name], 0)

    def _top(self, symbol: Any) -> int:
        """The largest value of a symbol that its bucket and its own guards allow."""
        if symbol not in self._tops:
            name = self.symbols.names[symbol]
            value = self._point[name]
            if not isinstance(value, int):
                raise Unmaskable(symbol)
            top = self._declared.get(name) or bucket(max(value, 8) << max(self._misses or 0, 1))
            sure = self.room(self.most[name]) if name in self.most else None
            top = (sure or top) if self._misses is None else top
            is_sure = name in self._declared or (sure is not None and sure <= top)
            top = min(top, sure or top)
            if not is_sure:
                self.require(symbol <= top)
            if (upper := self._range(name).upper).is_Integer:
                top = min(top, int(upper))
            own = [
                self.symbols.convert(guard)
                for guard in self.guards
                if guard.free_symbols == {symbol} and not isinstance(guard, sympy.Ne)
            ]
            allowed = (n for n in range(top, value, -1) if all(holds(g, {name: n}) for g in own))
            self._tops[symbol] = next(allowed, value)
        return self._tops[symbol]
