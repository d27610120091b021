import os

# Before JAX starts: eight virtual devices for the tests of meshes.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
os.environ.pop("TORCH_BRIDGE_CACHE_DIR", None)
# The tests assume the CPU. With a GPU, `./run test` has a second round, for those that do not.
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if os.environ.get("TORCH_BRIDGE_TEST_GPU") else "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import graph_checker
import pytest
import torch
from poison import poisoned

from torch_bridge.passes import pipeline
from torch_bridge.stages import trimming

ON_GPU = os.environ["JAX_PLATFORMS"] != "cpu"
FOR_ANY_DEVICE = {
    "test_architectures.py",
    "test_default_device.py",
    "test_models_on_a_gpu.py",
    "test_on_a_gpu.py",
    "test_opinfo.py",
}

pipeline.observers.append(graph_checker.check)
trimming.padded = poisoned
if ON_GPU:
    torch.backends.cudnn.allow_tf32 = False  # The tolerances are those of float32.


def pytest_collection_modifyitems(config, items):
    if ON_GPU:
        others = [item for item in items if item.path.name not in FOR_ANY_DEVICE]
        items[:] = [item for item in items if item.path.name in FOR_ANY_DEVICE]
        config.hook.pytest_deselected(items=others)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
