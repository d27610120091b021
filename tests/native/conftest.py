import math

import pytest

from torch_bridge import native

if not native.is_available():
    collect_ignore_glob = ["test_*.py"]  # They are for x86-64 with AVX2, and need llvmlite.


@pytest.fixture(
    params=[8, pytest.param(16, marks=pytest.mark.slow)], ids=["avx2", "avx512"], autouse=True
)
def _each_width(request, monkeypatch):
    """LLVM splits vectors that are too long, so any processor checks both. No call is too small."""
    from torch_bridge.native import machine
    from torch_bridge.native.graph import contractions, fusion, heads, tails

    monkeypatch.setattr(machine, "lanes", lambda: request.param)
    monkeypatch.setattr(machine, "cores", lambda: 3)
    monkeypatch.setattr(contractions, "SMALLEST", 1)
    monkeypatch.setattr(contractions, "_CALL", math.inf)
    monkeypatch.setattr(tails, "SMALLEST", 1)
    monkeypatch.setattr(fusion, "SMALLEST", 1)
    monkeypatch.setattr(heads, "_LEAST_SHARED", 500)
    monkeypatch.setattr(heads, "_LEAST_TASK", 200)
