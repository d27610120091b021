"""Runs an elementwise function inside a kernel, whose compiler knows fewer operations than XLA."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from torch_bridge.ir.dtypes import accumulator
from torch_bridge.kernels.jaxprs import equations, inner_jaxprs

_CALLS = ("jit", "custom_jvp_call")
_NAMES = """
    abs add and broadcast_in_dim convert_element_type cos div eq erf exp ge gt integer_pow le log
    log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh
"""
_KNOWN = {"mosaic": {*_NAMES.split(), *_CALLS}, "triton": {*_NAMES.split(), *_CALLS, "expm1"}}
# Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TAIL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERF_SERIES = tuple((-1) ** n / math.factorial(n) / (2 * n + 1) for n in reversed(range(7)))


def fits_in_kernel(jaxpr: Any, form: str) -> bool:
    """Whether `evaluate` can run a closed jaxpr in this form of kernel."""
    known = all(equation.primitive.name in _KNOWN[form] for equation in equations(jaxpr))
    return known and not jaxpr.consts


def evaluate(jaxpr: Any, form: str, tiles: Sequence[Array]) -> list[Array]:
    """The jaxpr's results. An operation on narrow floats is done in float32, and then rounded."""
    values = dict(zip(jaxpr.jaxpr.invars, tiles))

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name in _CALLS:
            results = evaluate(inner_jaxprs(equation)[0], form, given)
        else:
            given = [x.astype(accumulator(x.dtype)) for x in given]
            if (name, form) == ("erf", "triton"):
                result = _erf(*given)
            else:
                result = equation.primitive.bind(*given, **equation.params)
            results = [result.astype(equation.outvars[0].aval.dtype)]
        values.update(zip(equation.outvars, results))
    return [read(atom) for atom in jaxpr.jaxpr.outvars]


def _polynomial(coefficients: Sequence[float], x: Array) -> Any:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _erf(x: Array) -> Array:
    """The series keeps the relative error small near zero."""
    near = 2 / math.sqrt(math.pi) * x * _polynomial(_ERF_SERIES, x * x)
    far = 1 - _polynomial(_ERF_TAIL, 1 / (1 + _ERF_SCALE * abs(x))) * lax.exp(-x * x)
    return jnp.where(abs(x) < 0.5, near, jnp.where(x < 0, -far, far))
