"""Marks the loops that a model has written, so that a program with one is compiled with care.

On a CPU, XLA's region analysis drops a copy that nested loops need, if the inner one is small and
reads the state of the outer one. Such a program goes without its target's `in_place_options`.
"""

from typing import Any

import jax
from jax.extend import core

_SCOPE = "torch_loop"


def models_loop() -> Any:
    """A context in which to trace such a loop."""
    return jax.named_scope(_SCOPE)


def has_models_loop(jaxpr: Any) -> bool:
    """Whether a jaxpr, closed or not, has one at any depth."""
    pending = [jaxpr]
    seen: set[Any] = set()
    while pending:
        for equation in pending.pop().eqns:
            is_loop = equation.primitive.name in ("scan", "while")
            if is_loop and _SCOPE in str(equation.source_info.name_stack):
                return True
            inner = set(core.jaxprs_in_params(equation.params)) - seen
            seen |= inner
            pending += inner
    return False
