"""Our own kernels for x86-64 CPUs, which XLA calls. They need llvmlite, from the `cpu` extra."""

import functools
import importlib.util
import os
from typing import Any


@functools.cache
def is_available() -> bool:
    """Whether they can run here."""
    if os.name != "posix" or importlib.util.find_spec("llvmlite") is None:
        return False
    from torch_bridge.native import machine

    return machine.lanes() > 0


def panel_width() -> int:
    """The outputs that a kernel wants side by side in weights that are laid out for it."""
    from torch_bridge.native import machine
    from torch_bridge.native.code import blocks

    return blocks.panel_width(machine.lanes())


def with_kernels(closed: Any, replaced: int = 0) -> Any:
    """A closed jaxpr in which they compute the float32 products, convolutions and reductions.

    So many of its first results take the buffers of its first inputs.
    """
    from torch_bridge.native.graph import rewrite

    return rewrite.with_kernels(closed, replaced)
