"""XLA on a GPU."""

import dataclasses

import jax
from jax.lax import Precision

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import ON_A_MESH, Fault, Kernel, Tuning

HAS_TRITON = jax.__version_info__ < (0, 12, 2)  # Later releases have no such form of Pallas.

CUDA = dataclasses.replace(
    PORTABLE,
    name="cuda",
    torch_device="cuda",
    index_bits=32,
    switches="cuda",
    precisions={**PORTABLE.precisions, "high": Precision.DEFAULT},  # Both mean TF32.
    exact_precisions={**PORTABLE.exact_precisions, "float16": Precision.DEFAULT},
    rounds_products=True,
    lacks={"convolution": ("uint8", "int8", "int16", "int32", "int64")},
    kernels=(
        Kernel.CUDNN_ATTENTION,
        Kernel.TILED_ATTENTION,
        Kernel.BLOCKED_ATTENTION,
        Kernel.TILED_GROUPS,
        Kernel.SPLIT_GROUPS,
    ),
    asked_kernels=(Kernel.PALLAS,),
    long_attention=256 * 256,
    pallas="triton",
    faults=(Fault.ROUNDS_TWICE, *ON_A_MESH),
    # Exchanges between cards, and copies to the host, run beside the products.
    tunings=(Tuning({"xla_gpu_enable_latency_hiding_scheduler": True}),),
)
if not HAS_TRITON:
    CUDA = dataclasses.replace(
        CUDA.without(Kernel.TILED_ATTENTION, Kernel.TILED_GROUPS), asked_kernels=()
    )
# torch calls these devices "cuda" too.
ROCM = dataclasses.replace(
    CUDA, name="rocm", kernels=(Kernel.BLOCKED_ATTENTION, Kernel.SPLIT_GROUPS)
)
