"""Devices that are not there. Only a process that started with the safeguards gets them."""

import os
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc

from torch_bridge.errors import BridgeError
from torch_bridge.planning.chips import Machine
from torch_bridge.planning.compilers import COMPILERS, SAFEGUARDS


def absent_devices(machine: Machine) -> list[Any]:
    """JAX devices that can be compiled for."""
    if not SAFEGUARDS.items() <= os.environ.items():
        raise BridgeError("a compiler is loaded only by plan, or under scripts/with_compilers")
    COMPILERS[machine.chip.platform].require()
    jax.devices()  # Registers the plugins.
    description = machine.chip.topologies[machine.chips]
    return get_topology_desc(platform=machine.chip.platform, **description).devices[: machine.chips]
