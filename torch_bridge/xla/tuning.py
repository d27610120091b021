"""Options that only make a program faster. A compiler that does not know one goes without it."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax

log = logging.getLogger("torch_bridge")


def accepted(groups: Iterable[Mapping[str, Any]], device: Any) -> dict[str, Any]:
    """The options of the groups that a device's compiler takes. A group counts as a whole."""
    return {
        k: v for group in groups if _takes(tuple(group.items()), device) for k, v in group.items()
    }


@functools.cache
def _takes(options: tuple[tuple[str, Any], ...], device: Any) -> bool:
    if refusal := refusal_of(dict(options), device):
        log.info("compiling without %s: %s", ", ".join(dict(options)), refusal)
    return not refusal


def refusal_of(options: dict[str, Any], device: Any) -> str | None:
    """Only XLA knows its options, and it checks them when it compiles."""
    nothing = jax.jit(lambda: 0, out_shardings=jax.sharding.make_single_device_sharding(device))
    try:
        nothing.lower().compile(options)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return None
