"""The settings of JAX under which a wrapper makes its arrays and runs its programs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from torch_bridge.compat import jax_private


def program_mode() -> Any:
    """A context with 64-bit types, outside the caller's `jax.jit` and `jax.set_mesh`.

    A wrapper has its own placement, and JAX refuses arrays on any mesh but the one that is set.
    """
    plain = jax_private.is_at_top_level() and jax.sharding.get_abstract_mesh().empty
    return jax.enable_x64() if plain else _at_top_level()


@contextlib.contextmanager
def _at_top_level() -> Iterator[None]:
    with jax.enable_x64(), jax.core.eval_context(), jax.set_mesh(None):
        yield


def is_outside_jax() -> bool:
    """Under `jax.jit`, even work on concrete arrays is traced, so no program of ours can run."""
    with jax.core.eval_context():
        outside = jax.extend.core.get_opaque_trace_state()
    return bool(outside == jax.extend.core.get_opaque_trace_state())
