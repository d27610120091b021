"""Compiled programs on disk."""

import os
from typing import Any

import jax

from torch_bridge.runtime.stats import Stats


def compile_or_load(
    lowered: jax.stages.Lowered,
    compiler_options: dict[str, Any],
    cache_dir: str | os.PathLike[str] | None,
    stats: Stats,
) -> Any:
    """The executable of a lowered program."""
    executable = lowered.compile(compiler_options or None)
    stats.compiles += 1
    return executable
