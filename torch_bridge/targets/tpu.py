"""XLA on a TPU."""

import dataclasses

from torch_bridge.targets.portable import PORTABLE
from torch_bridge.targets.target import ON_A_MESH, Fault, Kernel, Tuning

_DOUBLES = ("float64", "complex128")
_ONLY_32_BITS = """
    _cholesky_solve_helper _fft_c2c _fft_c2r _fft_r2c _linalg_eigh _linalg_solve_ex _linalg_svd
    _trilinear cholesky cholesky_inverse cholesky_solve convolution convolution_backward geqrf
    linalg_cholesky_ex linalg_inv_ex linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_pinv linalg_qr linalg_solve_triangular triangular_solve
"""
_V5E, _V6E = ("TPU v5 lite", "TPU v5e"), ("TPU v6 lite", "TPU v6e")
# The options that MaxText trains Llama with. Those that it adds for offloading are left out: one
# of them removes barriers, which `mends/` and rematerialisation rely on.
_TUNINGS = (
    # More of the fast memory for the running operator, and less for fetching ahead.
    Tuning({"xla_tpu_scoped_vmem_limit_kib": 96 * 1024}, _V6E),
    # Weights are gathered during the product before. A v5p refuses that fusion.
    Tuning(
        {
            "xla_tpu_enable_async_collective_fusion": True,
            "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
            "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        },
        _V5E + _V6E,
    ),
    Tuning({"xla_enable_async_all_gather": True, "xla_tpu_overlap_compute_collective_tc": True}),
    # Gradients are summed in a layout that needs no copy before they are split.
    Tuning(
        {
            "xla_tpu_use_minor_sharding_for_major_trivial_input": True,
            "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": 1,
            "xla_tpu_assign_all_reduce_scatter_layout": True,
        },
        _V6E,
    ),
    # The sums between slices overlap with the next layer's work.
    Tuning(
        {
            "xla_tpu_enable_data_parallel_all_reduce_opt": True,
            "xla_tpu_data_parallel_opt_different_sized_ops": True,
        }
    ),
)

TPU = dataclasses.replace(
    PORTABLE,
    name="tpu",
    index_bits=32,
    float_bits=32,
    rounds_products=True,
    summed_products=("int64", "uint64", "complex128"),
    lacks={
        **dict.fromkeys(_ONLY_32_BITS.split(), ("int64", *_DOUBLES)),
        **dict.fromkeys(["linalg_eig", "_linalg_eigvals"], ("float32", "complex64", *_DOUBLES)),
    },
    kernels=(
        Kernel.SPLASH_ATTENTION,
        Kernel.TILED_ATTENTION,
        Kernel.BLOCKED_ATTENTION,
        Kernel.RAGGED_DOT,
        Kernel.SPLIT_GROUPS,
    ),
    asked_kernels=(Kernel.PALLAS,),
    long_attention=512 * 512,
    pallas_dtypes=("float32", "bfloat16", "bool"),
    faults=(Fault.SVD_ABORTS, Fault.ROUNDS_TWICE, *ON_A_MESH),
    tunings=_TUNINGS,
)
