"""Operations that change no value, but what XLA may do with it."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch_bridge.targets import PORTABLE, TARGETS, Fault, Target


class Mark(enum.Enum):
    """What XLA is kept from."""

    DISTINCT = "taking the value for another that is equal"
    STORED = "computing the value anywhere but once, into memory"
    ROUNDED = "using a product before it is rounded"
    UNFUSED = "handing the value's computation to a library along with what uses it"


def _apply(x: Any, *, how: Mark, target: Target) -> Any:
    if how is Mark.ROUNDED:
        return lax.select(lax.eq(x, x), x, jnp.full_like(x, jnp.nan))
    if how is Mark.UNFUSED:
        bits = jnp.finfo(x.dtype)
        fuses = Fault.LIBRARY_SUMS in (*target.faults, *target.averted)
        return lax.reduce_precision(x, bits.nexp, bits.nmant) if fuses else x
    return (
        _lasting_barrier(x, target=target)[0] if how is Mark.STORED else lax.optimization_barrier(x)
    )


def _lasting_barrier(*values: Any, target: Target) -> Any:
    if target.keeps_barriers:
        return lax.optimization_barrier(values)
    with set_xla_metadata(inlineable="false"):  # A call stays, and copies nothing.
        return _stored(values)


@jax.jit
def _stored(x: Any) -> Any:
    return lax.optimization_barrier(x)


mark_p = Primitive("torch_bridge_mark")
mark_p.def_impl(lambda x, how: x)  # Outside a program, every value is in memory.
mark_p.def_abstract_eval(lambda x, how: x)
batching.defvectorized(mark_p)
# A barrier over several values that is still there when XLA merges, fuses and orders the work.
gate_p = Primitive("torch_bridge_gate")
gate_p.multiple_results = True
gate_p.def_abstract_eval(lambda *values: values)
gate_p.def_impl(lambda *values: values)
batching.primitive_batchers[gate_p] = lambda values, axes: (gate_p.bind(*values), axes)
ad.primitive_jvps[gate_p] = lambda values, tangents: (gate_p.bind(*values), tangents)
# An export has one program for several platforms, so the choice is made only in lowering.
for _platform, _target in [*TARGETS.items(), (None, PORTABLE)]:
    _rule = functools.partial(_apply, target=_target)
    mlir.register_lowering(mark_p, mlir.lower_fun(_rule, multiple_results=False), _platform)
    _rule = functools.partial(_lasting_barrier, target=_target)
    mlir.register_lowering(gate_p, mlir.lower_fun(_rule, multiple_results=True), _platform)
