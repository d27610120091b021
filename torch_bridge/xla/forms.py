"""Other ways to lower some of JAX's primitives, for chips that have 32 bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

# JAX traces these only when it lowers them, and then takes each Python number for 64 bits.
_TRACED_LATE = """
    bessel_i0e cumlogsumexp eigh erf_inv igamma igamma_grad_a igammac lu_pivots_to_permutation qr
    random_gamma regularized_incomplete_beta svd
"""
_SCANS = {"cummax": lax.max, "cummin": lax.min, "cumprod": lax.mul, "cumsum": lax.add}

_form = Primitive("torch_bridge_form")
_form.multiple_results = True
_form.def_abstract_eval(lambda *operands, results, **_: results)


def _lower(ctx: Any, *operands: Any, function: Callable[..., Any], x64: bool, results: Any) -> Any:
    with jax.enable_x64(x64):
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))(ctx, *operands)


mlir.register_lowering(_form, _lower)


def reformed(equation: Any, is_wide: bool) -> Any:
    """The equation in a form for such a chip. `is_wide` if it has a type that the chip emulates."""
    name, function = equation.primitive.name, None
    if is_wide and name in _SCANS:  # The emulation leaves out windowed reductions.
        function = functools.partial(lax.associative_scan, _SCANS[name], **equation.params)
    elif not is_wide and name in _TRACED_LATE.split():
        function = functools.partial(equation.primitive.bind, **equation.params)
    if function is None:
        return equation
    params = {"function": function, "x64": is_wide}
    results = tuple(var.aval for var in equation.outvars)
    return equation.replace(primitive=_form, params=params | {"results": results})
