"""XLA on a GPU."""

import dataclasses

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Kernel

CUDA = dataclasses.replace(
    PORTABLE,
    name="cuda",
    torch_device="cuda",
    asked_kernels=(Kernel.PALLAS, Kernel.BLOCKED_ATTENTION),
    pallas="triton",
    faults=(),
)
ROCM = dataclasses.replace(CUDA, name="rocm")  # torch calls these devices "cuda" too.
