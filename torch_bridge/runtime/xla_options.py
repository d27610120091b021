"""The options that XLA compiles with. A loaded export uses them too, so this needs no torch."""

from typing import Any


def default_options(platform: str) -> dict[str, Any]:
    """The options for any program on a platform."""
    return {}
