"""What differs between platforms, as data. Nothing else asks for a platform's name. No torch."""

import dataclasses
from typing import Any

from torch_bridge.targets.cpu import CPU
from torch_bridge.targets.cuda import CUDA, ROCM
from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Fault, Kernel, Target
from torch_bridge.targets.tpu import TPU

__all__ = ["PORTABLE", "TARGETS", "TPU", "Fault", "Kernel", "Target", "target_of"]

TARGETS = {target.name: target for target in (CPU, CUDA, ROCM, TPU)}


def target_of(device: Any) -> Target:
    """The target of a JAX device. A platform that has none gets what is right everywhere."""
    name = device.platform
    if name == "gpu":
        name = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if name == "cuda" and float(getattr(device, "compute_capability", 8)) < 8:
        return TARGETS[name].within_xla()  # Neither Pallas nor cuDNN's attention runs there.
    return TARGETS.get(name) or dataclasses.replace(PORTABLE, name=name)
