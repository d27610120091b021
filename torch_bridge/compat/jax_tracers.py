"""The private kinds of JAX's tracers."""

from typing import Any

import jax

from torch_bridge.compat import private

_LinearizeTracer = private("jax._src.interpreters.ad:LinearizeTracer")


def is_in_plain_gradient(array: Any) -> bool:
    """Whether one reverse-mode derivative is all that traces an array."""
    return isinstance(array, _LinearizeTracer) and not isinstance(array.primal, jax.core.Tracer)
