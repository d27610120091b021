"""JAX's devices: finding one by its name, and sharing them. This needs no torch."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from torch_bridge.errors import BridgeError

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (
    _PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)  # fmt: skip


@contextlib.contextmanager
def memory_on_demand() -> Iterator[None]:
    """If JAX starts inside, it takes a card's memory as it needs it, unless the user has chosen."""
    if any(name in os.environ for name in _MEMORY_SETTINGS):
        yield
        return
    os.environ[_PREALLOCATE] = "false"
    try:
        yield
    finally:
        os.environ.pop(_PREALLOCATE, None)


def find_device(wanted: Any) -> Any:
    """The JAX device for None, a device of JAX or torch, or a name such as "cpu" or "cuda:1"."""
    if wanted is None:
        wanted = jax.default_device.value or jax.local_devices()[0]
    if isinstance(wanted, jax.Device):
        return wanted
    platform, _, index = str(wanted).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise BridgeError(
            f"JAX has no device {str(wanted)!r}. Its default devices are {jax.local_devices()}; "
            "a GPU or a TPU needs the extra torch-bridge[cuda] or torch-bridge[tpu]"
        ) from None


def first_process_value(array: Any) -> Any:
    """A small NumPy array as the first process has it. Every process has to ask."""
    from jax.experimental import multihost_utils

    return multihost_utils.broadcast_one_to_all(array)
