"""Runs a sweep on its backend."""

from jax import Array

from torch_bridge.kernels.in_xla import run_in_xla
from torch_bridge.kernels.sweep import Backend, Sweep


def run(sweep: Sweep, backend: Backend) -> list[Array]:
    """The outputs of a sweep."""
    if backend.form == "xla":
        return sweep.trimmed(run_in_xla(sweep))
    # Pallas is slow to import, and most programs never use it.
    from torch_bridge.kernels.in_pallas import run_in_pallas

    return sweep.trimmed(run_in_pallas(sweep, backend))
