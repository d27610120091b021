"""What is right on every platform: for exports, and the ground that the other targets build on.

It has no kernel and no platform's own form. Those suit one release of XLA, and exports outlive it.
"""

from jax.lax import Precision

from torch_bridge.targets.target import ON_A_MESH, Fault, Target

PORTABLE = Target(
    name="portable",
    torch_device=None,
    index_bits=64,
    float_bits=64,
    switches="mkldnn",
    # On a TPU these are six, three and one passes in bfloat16. On a GPU the last two are TF32.
    precisions={"highest": Precision.HIGHEST, "high": Precision.HIGH, "medium": Precision.DEFAULT},
    exact_precisions={
        "bfloat16": Precision.DEFAULT,
        "float16": Precision.HIGH,
        "float64": Precision.HIGHEST,
        "complex128": Precision.HIGHEST,
    },
    narrow_products=("bfloat16", "float16"),
    narrow_convolutions=("bfloat16", "float16"),
    rounds_products=False,
    summed_products=(),
    lacks={},
    passes=(
        *("simplify", "shared_heads", "used_rows", "attention", "rounding", "widening"),
        *(
            "rejoin",
            "routing",
            "constraints",
            "chunked_loss",
            "remat",
            "split_inputs",
            "scan",
            "block_order",
        ),
    ),
    kernels=(),
    asked_kernels=(),
    long_attention=2048 * 2048,
    pallas="mosaic",
    pallas_dtypes=("float32", "bfloat16", "float16", "bool"),
    interprets_pallas=False,
    xla_options={},
    in_place_options={},
    faults=(
        Fault.MAX_DROPS_NAN,
        Fault.ROUNDS_TWICE,
        Fault.WRITE_READS_ITSELF,
        *ON_A_MESH,
        Fault.BITS_CRASH,
        Fault.LATE_TRANSPOSE,
        Fault.LIBRARY_SUMS,
        Fault.REPEATS_CHAINS,
    ),
    averted=(),
)
