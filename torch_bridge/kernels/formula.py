"""Formulas over the positions of an attention's scores, so that a mask need never be in memory.

A kernel evaluates one on each tile. Bounds of it, for all tiles at once, show which are empty.
Integers are 32 bits wide, and floats at least that: a narrower one is rounded and widened again.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.ir.dtypes import accumulator


@dataclasses.dataclass(frozen=True)
class Term:
    """An operation on terms of one dtype, or an atom.

    The atoms are `SCORES`, `ROW`, `COLUMN`, a "number", and a "leaf": an array that is broadcast
    to the scores. The last two have their value, or their key, as the only argument.
    """

    op: str
    dtype: str
    args: tuple[Any, ...] = ()

    def __iter__(self) -> Iterator["Term"]:
        """The term and all of its parts."""
        yield self
        for part in self.args if self.op in _OPS else ():
            yield from part

    @property
    def value(self) -> Any:
        """The value of a number, and None for another term."""
        return self.args[0] if self.op == "number" else None


SCORES, ROW, COLUMN = Term("scores", "float32"), Term("row", "int32"), Term("column", "int32")
COMPARISONS = ("lt", "le", "eq")
_OPS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "abs", *COMPARISONS)},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_, "not": operator.inv},
    **dict.fromkeys(["tanh", "maximum", "where"]),  # By these names in NumPy and in JAX.
    "cast": lambda x: x,
}


def carrier(dtype: Any) -> np.dtype:
    """The dtype that a term's values are held in."""
    return jax.dtypes.canonicalize_dtype(accumulator(jnp.dtype(dtype)))


def _apply(term: Term, *args: Any, module: Any = jnp) -> Any:
    result = (_OPS[term.op] or getattr(module, term.op))(*args)
    return result.astype(jax.dtypes.canonicalize_dtype(term.dtype)).astype(carrier(term.dtype))


def _scalar(term: Term) -> Any:
    with np.errstate(over="ignore"):
        return carrier(term.dtype).type(term.value)


def number(value: Any, dtype: str) -> Term:
    """A constant, which is not rounded to a narrow float."""
    return Term("number", dtype, (value,))


def make(op: str, dtype: str, *args: Term) -> Term:
    """An operation, simplified so that equal masks look alike however they were written."""
    term, open_ = Term(op, dtype, args), [x for x in args if x.value is None]
    if not open_:
        with np.errstate(all="ignore"):
            return number(_apply(term, *map(_scalar, args), module=np).item(), dtype)
    first = open_[0]
    if op in ("and", "or") and len(open_) == 1:
        known = args[args[0] is first]
        return first if known.value == (op == "and") else known
    if op == "not" and first.op == "not":
        return first.args[0]
    if op == "not" and first.op in ("lt", "le") and first.args[0].dtype == "int32":
        return Term("le" if first.op == "lt" else "lt", dtype, first.args[::-1])
    if op == "not" and first.op == "or":
        return make("and", dtype, *(make(op, dtype, x) for x in first.args))
    if op == "where" and args[0].value is not None:
        return args[1] if args[0].value else args[2]
    if op == "where" and dtype == "bool":  # A TPU does not select between booleans.
        chosen = make("and", dtype, *args[:2])
        return make("or", dtype, chosen, make("and", dtype, make("not", dtype, args[0]), args[2]))
    if len(open_) == 1 and first.op == "where" and None not in [x.value for x in first.args[1:]]:
        cases = [[case if x is first else x for x in args] for case in first.args[1:]]
        return make("where", dtype, first.args[0], *(make(op, dtype, *case) for case in cases))
    return term


def cast(term: Term, dtype: str) -> Term:
    """A term in another dtype. A float cannot become an integer."""
    if term.dtype == dtype:
        return term
    if dtype == "bool":
        return make("not", dtype, make("eq", dtype, term, number(0, term.dtype)))
    if term.dtype == "bool":
        return make("where", dtype, term, number(1, dtype), number(0, dtype))
    widens = dtype == "float32" and term.dtype in ("bfloat16", "float16")
    return term if widens else make("cast", dtype, term)


def with_leaves(term: Term, key: Callable[[Any], Any]) -> Term:
    """The term with other keys in its leaves."""
    if term.op == "leaf":
        return Term(term.op, term.dtype, (key(term.args[0]),))
    if term.op not in _OPS:
        return term
    return Term(term.op, term.dtype, tuple(with_leaves(x, key) for x in term.args))


def evaluate(term: Term, atom: Callable[[Term], Any]) -> Any:
    """The value of a term, given those of its atoms other than numbers."""
    if term.op in _OPS:
        return _apply(term, *(evaluate(x, atom) for x in term.args))
    return atom(term) if term.value is None else _scalar(term)


def bounds(term: Term, atom: Callable[[Term], tuple[Any, Any]]) -> tuple[Any, Any]:
    """The least and the most that a term can be, given that of its atoms. A NaN says nothing."""
    if term.op not in _OPS:
        return atom(term) if term.value is None else (_scalar(term), _scalar(term))
    ranges = [bounds(x, atom) for x in term.args]
    (low, high), (other_low, other_high) = ranges[0], ranges[-1]
    apply = functools.partial(_apply, term)
    match term.op:
        case "neg" | "not":
            return apply(high), apply(low)
        case "abs":
            return jnp.maximum(jnp.maximum(low, -high), 0), jnp.maximum(-low, high)
        case "lt":
            return high < other_low, ~(low >= other_high)
        case "le":
            return high <= other_low, ~(low > other_high)
        case "eq":
            apart = (low > other_high) | (high < other_low)
            return (high <= other_low) & (low >= other_high), ~apart
        case "div" if term.args[1].value is None:
            return np.float32(np.nan), np.float32(np.nan)
        case "mul" | "div":
            corners = [apply(x, y) for x in ranges[0] for y in ranges[1]]
            return functools.reduce(jnp.minimum, corners), functools.reduce(jnp.maximum, corners)
        case "where":
            least, most = (
                apply(low, chosen, jnp.where(high, hull(chosen, other), other))
                for hull, chosen, other in zip((jnp.minimum, jnp.maximum), *ranges[1:])
            )
            return least, most
    least, most = (apply(*ends) for ends in zip(*ranges))  # The others rise with each argument.
    return least, most
