import os

# Before JAX starts: eight virtual devices for the tests of meshes.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
os.environ.pop("TORCH_BRIDGE_CACHE_DIR", None)

import graph_checker
import pytest
import torch

from torch_bridge.passes import pipeline

pipeline.observers.append(graph_checker.check)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
