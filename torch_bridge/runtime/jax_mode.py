"""The settings of JAX under which a wrapper makes its arrays and runs its programs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


def program_mode() -> Any:
    """A context with 64-bit types, and without the caller's `jax.set_mesh`.

    A wrapper has its own placement, and JAX refuses arrays on any mesh but the one that is set.
    """
    return jax.enable_x64() if jax.sharding.get_abstract_mesh().empty else _without_mesh()


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    with jax.enable_x64(), jax.core.eval_context(), jax.set_mesh(None):
        yield
