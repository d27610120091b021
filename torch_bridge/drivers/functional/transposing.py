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
    is_inexact,
    transpose_by_gradient,
)
from torch_bridge.errors import BridgeError
from torch_bridge.xla.jaxprs import rewritten, with_inner

_LINEAR = ("custom_vjp_call", "scatter")  # The first is a grouped product, or a user's kernel.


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
    """One equation that has a gradient, but no rule for its transpose."""

    jaxpr: Any

    @property
    def types(self) -> list[Any]:
        return self.jaxpr.out_avals

    def compute(self, inputs: Values) -> Values:
        return core.jaxpr_as_fun(self.jaxpr)(*inputs)

    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        raise AssertionError("JAX differentiates the operation that holds a transpose")

    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        if not all(is_inexact(kind) for x, kind in zip(inputs, types) if x is None):
            raise ValueError("an index depends on the gradient")
        return transpose_by_gradient(self.compute, inputs, types, cotangents)


def _transposable(given: Any) -> Any:
    """A jaxpr with the same values, in which JAX can see that our rules are linear."""
    if not isinstance(given, core.Jaxpr):
        return given.replace(jaxpr=_transposable(given.jaxpr))
    makers = {id(result): equation for equation in given.eqns for result in equation.outvars}
    divisors = {id(each.invars[1]) for each in given.eqns if _hides_divisor(each, makers)}

    def replaced(equation: Any) -> Any:
        if equation.primitive.name in _LINEAR:
            ins, outs = (
                [core.Var(x.aval) for x in xs] for xs in (equation.invars, equation.outvars)
            )
            own = [equation.replace(invars=ins, outvars=outs)]
            names = given.debug_info.with_unknown_names()
            alone = core.Jaxpr([], ins, outs, own, equation.effects, names)
            return as_equation(_Linear(core.ClosedJaxpr(alone, ())), equation)
        if any(id(result) in divisors for result in equation.outvars):
            barrier = jax.lax.optimization_barrier_p
            return equation.replace(primitive=barrier, invars=equation.invars[2:], params={})
        return with_inner(equation, _transposable, {})

    return given.replace(eqns=list(map(replaced, given.eqns)))


def _hides_divisor(equation: Any, makers: dict[int, Any]) -> bool:
    """Whether it is `x / where(x == x, y, x)`, as `divide` writes it. A barrier does as well."""

    def operands(value: Any, name: str) -> list[Any]:
        maker = makers.get(id(value))
        if maker is not None and maker.primitive.name == "broadcast_in_dim":
            return operands(maker.invars[0], name)
        return maker.invars if maker is not None and maker.primitive.name == name else []

    choice = makers.get(id(equation.invars[1])) if equation.primitive.name == "div" else None
    if choice is None or choice.primitive.name != "select_n":
        return False
    return [*map(id, operands(choice.invars[0], "eq"))] == [id(equation.invars[0])] * 2
