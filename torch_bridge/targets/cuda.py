"""XLA on a GPU."""

import dataclasses

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Kernel

CUDA = dataclasses.replace(
    PORTABLE,
    name="cuda",
    torch_device="cuda",
    index_bits=32,
    kernels=(Kernel.CUDNN_ATTENTION, Kernel.TILED_ATTENTION, Kernel.BLOCKED_ATTENTION),
    asked_kernels=(Kernel.PALLAS,),
    long_attention=256 * 256,
    pallas="triton",
    faults=(),
)
# torch calls these devices "cuda" too.
ROCM = dataclasses.replace(CUDA, name="rocm", kernels=(Kernel.BLOCKED_ATTENTION,))
