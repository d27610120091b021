"""For `Fault.LATE_TRANSPOSE`: a transposition is not moved past arithmetic into a product."""

from typing import Any

import jax.numpy as jnp

from torch_bridge.mends.flow import Flow, is_fusible, variables
from torch_bridge.mends.marks import Mark


def mend(flow: Flow) -> None:
    """Store such a left factor, which a product reads from memory anyway."""
    turned: set[Any] = set()
    for equation in flow.equations:
        name, operands = equation.primitive.name, variables(equation.invars)
        if name == "dot_general" and operands and (left := operands[0]) in turned:
            is_mixed = left.aval.dtype == jnp.bfloat16 != equation.outvars[0].aval.dtype
            if is_mixed and flow.makers[left].primitive.name != "transpose":
                flow.mark_operand(equation, equation.invars.index(left), Mark.STORED)
        elif name == "transpose" and _moves_last_axis(equation.params["permutation"]):
            turned.update(equation.outvars)
        elif is_fusible(equation) and not turned.isdisjoint(operands):
            matrices = {var.aval.shape[-2:] for var in operands if var in turned}
            results = (var for var in equation.outvars if hasattr(var.aval, "shape"))
            turned.update(var for var in results if var.aval.shape[-2:] in matrices)


def _moves_last_axis(order: tuple[int, ...]) -> bool:
    return bool(order) and order[-1] != len(order) - 1
