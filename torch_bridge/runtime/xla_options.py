"""The options that XLA compiles with. A loaded export uses them too, so this needs no torch."""

from typing import Any

_CPU = {
    "xla_cpu_prefer_vector_width": 512,
    # Without convolutions, for which Eigen is faster than YNNPACK.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
}


def default_options(platform: str) -> dict[str, Any]:
    """The options for any program on a platform."""
    return dict(_CPU) if platform == "cpu" else {}
