"""Benchmarks, each run as `python -m benchmarks.<name>`."""

import os

# Eager PyTorch is on the CPU, so JAX stays there too unless a benchmark says otherwise.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
