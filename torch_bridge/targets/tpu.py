"""XLA on a TPU."""

import dataclasses

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Kernel

TPU = dataclasses.replace(
    PORTABLE,
    name="tpu",
    index_bits=32,
    kernels=(Kernel.RAGGED_DOT,),
    asked_kernels=(Kernel.PALLAS, Kernel.BLOCKED_ATTENTION),
    pallas_dtypes=("float32", "bfloat16", "bool"),
    faults=(),
)
