"""The options that XLA compiles with. A loaded export uses them too, so this needs no torch."""

from typing import Any

# Not xla_cpu_prefer_vector_width=512: it gains 2%, and JAX 0.10 then computes atan wrongly.
_CPU = {
    # Without convolutions, for which Eigen is faster than YNNPACK.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
}


def default_options(platform: str) -> dict[str, Any]:
    """The options for any program on a platform."""
    return dict(_CPU) if platform == "cpu" else {}
