"""XLA on a CPU."""

import dataclasses

from jax.lax import Precision

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import Fault, Kernel

CPU = dataclasses.replace(
    PORTABLE,
    name="cpu",
    torch_device="cpu",
    # XLA computes in full here, whatever it is asked for.
    precisions={**PORTABLE.precisions, "high": Precision.DEFAULT},
    exact_precisions={},
    narrow_products=("bfloat16",),
    narrow_convolutions=(),
    passes=(*PORTABLE.passes, "batch_norm", "channels_last", "products", "hoist"),
    kernels=(
        Kernel.BLOCKED_ATTENTION,
        Kernel.NATIVE,
        Kernel.SINGLE_KEY,
        Kernel.FEW_ROWS,
        Kernel.SCATTERED_SLICE,
        Kernel.LIVE_ROWS,
        Kernel.FOLDED_SUMS,
        Kernel.CONVOLUTION_BY_SLICES,
        Kernel.POOLING_BY_SLICES,
        Kernel.PACKED_SORT,
    ),
    asked_kernels=(Kernel.PALLAS, Kernel.TILED_ATTENTION),
    interprets_pallas=True,
    # Not xla_cpu_prefer_vector_width=512: it gains 2%, and JAX 0.10 then computes atan wrongly.
    xla_options={
        # Without convolutions, for which Eigen is faster than YNNPACK, and without reductions.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    },
    # Without this, XLA copies a donated input if a read of it is not an ancestor of the write.
    in_place_options={"xla_cpu_copy_insertion_use_region_analysis": True},
    faults=tuple(fault for fault in PORTABLE.faults if fault is not Fault.LIBRARY_SUMS),
    averted=(Fault.LIBRARY_SUMS,),
    rows_to_scan=512,
    keeps_barriers=False,
)
