"""Has a large program's temporary arrays put on huge pages.

XLA allocates one block for them on every run. From 32 MiB, glibc maps that anew each time, and its
small pages fault for up to a fifth of a train step. A kernel asks for huge pages for its results,
but cannot see the block. So the program starts with a kernel whose result is about as large as the
block, and is never written or read. XLA lays the later arrays over it.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from torch_bridge.mends.flow import is_fusible, variables
from torch_bridge.native.code import rows
from torch_bridge.native.code.tail import Expression, Leaf, Step
from torch_bridge.native.graph.heads import Head, Kernel, kernel_p
from torch_bridge.native.graph.views import Views
from torch_bridge.xla.jaxprs import CALLS

SMALLEST = 24 * 2**18  # Floats. An estimate of 24 MiB mostly stands for more than 32.
_LARGEST = 2**28  # So that a wrong estimate cannot make the block too large to allocate.
_COPIED = 16  # XLA copies what the idle kernel hands on, so that is at most this part of the block.
_MOST_FILLS = 8
_NO_TASKS = Head("rows", rows.Rows(1, 0, 1, 1, 1), (), 1)
_NO_STEPS = Expression(0, (Step(Leaf.BLOCK),), ())


def _stores(equation: Any) -> bool:
    """Whether its operands and results are in memory."""
    return equation.primitive.name in CALLS or not is_fusible(equation)


def _is_floats(atom: Any) -> bool:
    """Whether it is an array of float32, and not a token or a reference."""
    return isinstance(atom.aval, jax.core.ShapedArray) and atom.aval.dtype == np.float32


def _bases(atoms: Sequence[Any], views: Views) -> list[Any]:
    return variables([views.base(atom) for atom in atoms])


def _fills(equations: Sequence[Any]) -> list[Any]:
    """Those that make the zeros into which a scatter adds, as for an embedding's gradient.

    XLA writes them before all else, unless it can scatter into another term of a sum instead.
    """
    sums = (x for x in equations if x.primitive.name in ("add", "add_any"))
    terms = {var for equation in sums for var in variables(equation.invars)}
    scatters = (x for x in equations if x.primitive.name == "scatter-add")
    zeros = set(variables([x.invars[0] for x in scatters if x.outvars[0] not in terms]))
    fills = (x for x in equations if x.primitive.name == "broadcast_in_dim")
    return [
        x
        for x in fills
        if x.outvars[0] in zeros and not variables(x.invars) and _is_floats(x.invars[0])
    ]


def _temporaries(jaxpr: Any, views: Views) -> set[Any]:
    """The float32 arrays that XLA can lay over the idle kernel's result."""
    atoms = [atom for x in filter(_stores, jaxpr.eqns) for atom in (*x.invars, *x.outvars)]
    found = {*_bases(atoms, views), *(x.outvars[0] for x in _fills(jaxpr.eqns))}
    found -= {*jaxpr.invars, *jaxpr.constvars, *_bases(jaxpr.outvars, views)}
    # It fills a scan's stacks before all else.
    found -= {var for x in jaxpr.eqns if x.primitive.name == "scan" for var in x.outvars}
    return set(filter(_is_floats, found))


def _floats_at_peak(jaxpr: Any) -> int:
    """The most that those hold at once. The estimate errs low, or it would enlarge the block.

    XLA runs each equation as soon as it can. What it fuses, it reads again in each of the users.
    """
    views, turns = Views(), collections.Counter[Any]()
    for equation in jaxpr.eqns:
        if variables(equation.invars):  # A fill is no view of its number.
            views.add(equation)
        before = max((turns[var] for var in variables(equation.invars)), default=0)
        turns.update(dict.fromkeys(equation.outvars, before + _stores(equation)))
    temporaries, last_read = _temporaries(jaxpr, views), turns.copy()
    for equation in reversed(jaxpr.eqns):
        is_fused = not _stores(equation) and temporaries.isdisjoint(equation.outvars)
        turn = max(((last_read if is_fused else turns)[var] for var in equation.outvars), default=0)
        for var in _bases(equation.invars, views):
            last_read[var] = max(last_read[var], turn)
    changes = np.zeros(len(jaxpr.eqns) + 1, np.int64)
    for var in temporaries:
        changes[turns[var]] += var.aval.size
        changes[last_read[var]] -= var.aval.size
    return int(changes.cumsum().max())


def with_workspace(jaxpr: Any, replaced: int) -> Any:
    """The idle kernel hands on a small operand of each equation that has to come after it."""
    # XLA also keeps temporary arrays in the results that take no input's buffer.
    size = _floats_at_peak(jaxpr) - sum(atom.aval.size for atom in jaxpr.outvars[replaced:])
    size = min(size, _LARGEST)
    if size < SMALLEST or (first := next(filter(_stores, jaxpr.eqns), None)) is None:
        return jaxpr
    floats = filter(_is_floats, variables(first.invars))
    small = [var for var in floats if 0 < var.aval.size <= size // _COPIED]
    if not small:
        return jaxpr
    start = [*map(id, jaxpr.eqns)].index(id(first))
    fills = sorted(_fills(jaxpr.eqns[start:]), key=lambda x: -x.outvars[0].aval.size)
    old = {id(first): min(small, key=lambda var: var.aval.size)}
    old |= {id(fill): fill.invars[0] for fill in fills[:_MOST_FILLS]}
    new = {number: core.Var(atom.aval) for number, atom in old.items()}
    results: Any = [*new.values(), core.Var(jax.core.ShapedArray((size,), np.float32))]
    shapes, in_place = [var.aval.shape for var in results], {at: at for at in range(len(old))}
    idle = first.replace(
        primitive=kernel_p, invars=list(old.values()), outvars=results, effects=core.no_effects,
        params={"kernel": Kernel(_NO_TASKS, _NO_STEPS, _NO_STEPS.plan(1, []), shapes, in_place)},
    )  # fmt: skip
    later = [
        x.replace(invars=[new[id(x)] if atom is old.get(id(x)) else atom for atom in x.invars])
        for x in jaxpr.eqns[start:]
    ]
    return jaxpr.replace(eqns=[*jaxpr.eqns[:start], idle, *later])
