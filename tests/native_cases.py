"""Runs a JAX function with the CPU's kernels in it, and compares that with XLA's own result."""

import re

import jax
import numpy as np
import pytest

from torch_bridge import native
from torch_bridge.targets.cpu import CPU
from torch_bridge.xla.jaxprs import rewritten


def heads_in(lowered):
    return re.findall(r"custom_call @torch_bridge_([a-z]+)_", lowered.as_text())


def seeds(quick, many):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(quick, many))]


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def check(function, *arrays, tolerance=2e-5):
    """The heads of the kernels that ran. The tolerance is a share of each result's scale."""
    lowered = jax.jit(rewritten(function, native.with_kernels)).lower(*arrays)
    programs = lowered, jax.jit(function).lower(*arrays)
    found, wanted = (program.compile(dict(CPU.xla_options))(*arrays) for program in programs)
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, strict=True)
    return heads_in(lowered)
