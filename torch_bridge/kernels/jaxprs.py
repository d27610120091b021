"""Looks inside traced JAX functions."""

from collections.abc import Container, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr


def inner_jaxprs(equation: Any) -> list[Any]:
    """The jaxprs among an equation's parameters, closed or not."""
    leaves = jax.tree.leaves(list(equation.params.values()))
    return [leaf for leaf in leaves if isinstance(leaf, (Jaxpr, ClosedJaxpr))]


def equations(jaxpr: Any, but_not_inside: Container[str] = ()) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in but_not_inside:
            for inner in inner_jaxprs(equation):
                yield from equations(inner, but_not_inside)
