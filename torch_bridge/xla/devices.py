"""Finds a JAX device by its name. A loaded export does so too, so this needs no torch."""

from typing import Any

import jax

from torch_bridge.errors import BridgeError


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
