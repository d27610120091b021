"""What the edits of a flat list of equations share."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from torch_bridge.mends.flow import variables
from torch_bridge.native.graph.views import Views


def live(equations: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The equations that the results need, or that have effects."""
    needed, kept = set(variables(results)), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def with_calls(equations: Sequence[Any], members: Sequence[Any], calls: Sequence[Any]) -> list[Any]:
    """The calls in the place of `members`: after what those need, and before what needs them."""
    gone, made = set(map(id, members)), {var for member in members for var in member.outvars}
    before, after = [], []
    for equation in (x for x in equations if id(x) not in gone):
        if made.isdisjoint(variables(equation.invars)):
            before.append(equation)
        else:
            made.update(equation.outvars)
            after.append(equation)
    return [*before, *calls, *after]


def traced(
    function: Callable[..., Any], operands: Sequence[Any], result: Any, near: Any
) -> list[Any]:
    """Equations that compute a variable from some atoms, with the source of another equation."""
    structs = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in operands]
    jaxpr = jax.make_jaxpr(lambda *arrays: jax.lax.stop_gradient(function(*arrays)))(*structs).jaxpr
    names = dict(zip([*jaxpr.invars, *jaxpr.outvars], [*operands, result]))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [
            x if isinstance(x, core.Literal) else names.setdefault(x, core.Var(x.aval))
            for x in atoms
        ]

    return [
        x.replace(
            invars=renamed(x.invars), outvars=renamed(x.outvars), source_info=near.source_info
        )
        for x in jaxpr.eqns
    ]


def users(equations: Sequence[Any], results: Sequence[Any], views: Views) -> dict[Any, set[int]]:
    """For each array that is no view, the ids of the equations that read it, and 0 for a result."""
    found = collections.defaultdict(set)
    reads = [(id(x), x.invars) for x in equations if not any(map(views.is_moved, x.outvars))]
    for reader, atoms in [*reads, (0, results)]:
        for base in variables([views.base(atom) for atom in atoms]):
            found[base].add(reader)
    return found
