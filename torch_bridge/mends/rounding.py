"""For `Fault.ROUNDS_TWICE`: a value that is compared with itself is computed once.

XLA copies cheap arithmetic into each loop that uses it, and `a * b + c` may be one rounding in one
copy and two in another. That is harmless until the copies meet: in `x == x.amax()`, which is also
the gradient of `amax`, and in `x - x.amax()`. So each value is traced back, through whatever only
moves or picks elements, to the sources that XLA may round in more than one way.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from torch_bridge.mends.flow import KERNEL, MOVES, Flow, is_float, is_fusible, variables
from torch_bridge.mends.marks import Mark

_PICKING = """
    cummax cummin reduce_max reduce_min reduce_window reduce_window_max reduce_window_min
    scatter-max scatter-min sort top_k
"""
_PICKS = frozenset(_PICKING.split())
_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_PRODUCTS = frozenset(["mul", "div", "square"])  # XLA makes a product of a division by a constant.
_MOST_SOURCES = 64  # Past this many, a value counts as a source itself.


class _Sources(NamedTuple):
    """The values of which an array's elements may be copies."""

    products: frozenset[Any] = frozenset()  # Rounded once, unless a sum takes them unrounded.
    loose: frozenset[Any] = frozenset()  # Rounded in more than one way.
    picked: bool = False  # Whether they went through a maximum or the like.


_SETTLED = _Sources()


def mend(flow: Flow) -> None:
    """Store what is compared with itself, and round what its own maximum is taken from."""
    known: dict[Any, _Sources] = {}
    stored: set[Any] = set()
    rounded: set[Any] = set()
    exponents = {id(e.invars[0]) for e in flow.equations if e.primitive.name == "exp"}

    def sources(atoms: Sequence[Any]) -> list[_Sources]:
        return [known[var] for var in dict.fromkeys(variables(atoms)) if var in known]

    for equation in flow.equations:
        name, given = equation.primitive.name, sources(equation.invars)
        if name in _COMPARISONS and len(given) == 2:
            stored |= given[0].loose & given[1].loose
        elif name == "sub" and len(given) == 2 and (given[0].picked or given[1].picked):
            rounded |= given[0].products & given[1].products
            if id(equation.outvars[0]) not in exponents:  # A softmax need only stay near zero.
                stored |= given[0].loose & given[1].loose
        elif any(core.jaxprs_in_params(equation.params)):
            stored |= _leaving(given)
        for var in filter(is_float, equation.outvars):
            if (found := _of_result(equation, var, given)) is not _SETTLED:
                known[var] = found
    stored |= _leaving(sources(flow.results))
    for var in stored | rounded:
        flow.mark(var, Mark.STORED if var in stored else Mark.ROUNDED)


def _leaving(given: Sequence[_Sources]) -> set[Any]:
    """The sources that a loop or a backward program gets both as they are and picked from."""
    picked, plain = (
        set(itertools.chain.from_iterable(one.loose for one in given if one.picked is wanted))
        for wanted in (True, False)
    )
    return picked & plain


def _of_result(equation: Any, var: Any, given: Sequence[_Sources]) -> _Sources:
    name, itself = equation.primitive.name, frozenset([var])
    narrow = var.aval.dtype.itemsize < 4  # XLA keeps more bits of these, until it stores them.
    picks = name in _PICKS or (name == KERNEL and equation.params["kernel"].picks)
    if name in MOVES or picks:
        products = frozenset().union(*(one.products for one in given))
        loose = frozenset().union(*(one.loose for one in given))
        if narrow and name == "convert_element_type":
            loose |= itself
        if len(products) + len(loose) > _MOST_SOURCES:
            return _Sources(itself, itself)
        picked = picks or any(one.picked for one in given)
        return _Sources(products, loose, picked) if products or loose else _SETTLED
    if not is_fusible(equation):
        return _SETTLED
    if name in _PRODUCTS or name == "integer_pow":
        is_loose = narrow or name == "integer_pow" or any(one.loose for one in given)
        return _Sources(itself, itself if is_loose else frozenset())
    if name in ("add", "add_any", "sub") and not (given or narrow):
        return _SETTLED
    return _Sources(loose=itself)
