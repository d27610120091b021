"""XLA on a TPU."""

import dataclasses

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Kernel

TPU = dataclasses.replace(
    PORTABLE,
    name="tpu",
    index_bits=32,
    float_bits=32,
    kernels=(
        Kernel.SPLASH_ATTENTION,
        Kernel.TILED_ATTENTION,
        Kernel.BLOCKED_ATTENTION,
        Kernel.RAGGED_DOT,
    ),
    asked_kernels=(Kernel.PALLAS,),
    long_attention=512 * 512,
    pallas_dtypes=("float32", "bfloat16", "bool"),
    faults=(),
)
