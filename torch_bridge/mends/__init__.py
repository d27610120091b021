"""Changes a traced program so that it avoids the faults of its target's compiler.

These see JAX's primitives, so they hold for every rule, a user's included.
"""

from collections.abc import Collection
from typing import Any

from jax.extend import core

from torch_bridge.mends import (
    aliasing,
    bits,
    chains,
    libraries,
    padding,
    rounding,
    slices,
    transposes,
    windows,
)
from torch_bridge.mends.flow import Flow, Mend
from torch_bridge.targets import Fault
from torch_bridge.xla.jaxprs import with_inner

_MENDS: dict[Fault, Mend] = {
    Fault.ROUNDS_TWICE: rounding.mend,
    Fault.WRITE_READS_ITSELF: aliasing.mend,
    Fault.SHARES_PADDING: padding.mend,
    Fault.LIBRARY_SUMS: libraries.mend,
    Fault.BITS_CRASH: bits.mend,
    Fault.LATE_TRANSPOSE: transposes.mend,
    Fault.SPLIT_WINDOWS: windows.mend,
    Fault.LONE_STRIDE: slices.mend_strides,
    Fault.SLICED_PADDING: slices.mend_padding,
    Fault.REPEATS_CHAINS: chains.mend,
}


def mended(closed: Any, faults: Collection[Fault]) -> Any:
    """A closed jaxpr with the same values, in a form that these faults do not touch."""
    done: dict[Any, Any] = {}

    def run(given: Any) -> Any:
        if not isinstance(given, core.Jaxpr):  # A closed one. In JAX 0.12 the two are one class.
            return given.replace(jaxpr=run(given.jaxpr))
        flow = Flow(given)
        for fault, mend in _MENDS.items():
            if fault in faults:
                mend(flow)
        equations = [with_inner(equation, run, done) for equation in flow.marked()]
        return given.replace(eqns=equations, outvars=flow.results)

    return run(closed)
