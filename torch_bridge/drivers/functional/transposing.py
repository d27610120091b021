"""The transpose of a backward pass, which is how a model gets its forward mode."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from torch_bridge.drivers.functional.primitive import (
    Operation,
    Values,
    as_equation,
    transpose_by_gradient,
)
from torch_bridge.errors import BridgeError
from torch_bridge.xla.jaxprs import rewritten, with_inner


def transpose(linear: Callable[..., Values], like: Values, vectors: Values) -> Values:
    """JAX transposes only what is linear, where a gradient would pass over one that is not."""
    try:
        return jax.linear_transpose(rewritten(linear, _transposable), *like)(vectors)
    except BridgeError:
        raise
    except Exception as error:
        raise BridgeError(
            "forward mode transposes the model's backward pass, and JAX cannot transpose this "
            "one. It is not linear in the gradient, as when it clips, or it has a kernel or a "
            f"host operator. Use jax.jacrev or jax.vjp. JAX says: {error!r}"
        ) from error


@dataclasses.dataclass(eq=False, repr=False)
class _Linear(Operation):
    """A `custom_vjp` function that a gradient goes through, such as a grouped product."""

    jaxpr: Any

    @property
    def types(self) -> list[Any]:
        return self.jaxpr.out_avals

    def compute(self, inputs: Values) -> Values:
        return core.jaxpr_as_fun(self.jaxpr)(*inputs)

    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        raise AssertionError("JAX differentiates the operation that holds a transpose")

    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        return transpose_by_gradient(self.compute, inputs, types, cotangents)


def _transposable(given: Any) -> Any:
    if not isinstance(given, core.Jaxpr):
        return given.replace(jaxpr=_transposable(given.jaxpr))

    def replaced(equation: Any) -> Any:
        if equation.primitive.name != "custom_vjp_call":
            return with_inner(equation, _transposable, {})
        ins, outs = ([core.Var(x.aval) for x in xs] for xs in (equation.invars, equation.outvars))
        inner = equation.params["call_jaxpr"].jaxpr
        alone = inner.replace(
            invars=ins, outvars=outs, eqns=[equation.replace(invars=ins, outvars=outs)]
        )
        return as_equation(_Linear(core.ClosedJaxpr(alone, ())), equation)

    return given.replace(eqns=list(map(replaced, given.eqns)))
