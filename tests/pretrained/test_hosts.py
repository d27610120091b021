"""Memory and several processes, which need processes of their own. This is also their script."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from checkpoints import Causal, is_hollow, mixtral, same_folder, saved, sharded, tiny

import torch_bridge as tb


def start(devices, *args):
    tests = Path(__file__).parents[1]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]),
    }
    return subprocess.Popen([sys.executable, __file__, *args], env=environment)


def finish(*workers):
    try:
        assert not any(worker.wait(timeout=300) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def peak_of(work):
    """The result, and by how many bytes the resident memory rose at most."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return work(), status("VmHWM") - before


def measure(folder):
    folder = Path(folder)
    saved(tb.from_pretrained(Causal, saved(mixtral(), folder / "a"), **sharded()), folder / "a")
    size = (folder / "large/model.safetensors").stat().st_size
    fast, loading = peak_of(lambda: tb.from_pretrained(Causal, folder / "large", **sharded()))
    _, saving = peak_of(lambda: fast.save_pretrained(folder / "b"))
    print(f"MB: file {size >> 20}, load above it {loading - size >> 20}, save {saving >> 20}")
    assert loading - size < size / 3 and saving < size / 3


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_host_never_has_the_whole_model(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 12}
    saved(tiny("mixtral", **sizes, num_local_experts=4, num_key_value_heads=2), tmp_path / "large")
    finish(start(4, "measure", tmp_path))


def cooperate(folder, address, rank):
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )  # fmt: skip
    mesh = jax.make_mesh((4,), ("data",))
    fast = tb.from_pretrained(Causal, f"{folder}/source", mesh=mesh, sharding="fsdp")
    with pytest.raises(tb.BridgeError, match="Not a directory"):  # Only the first one meets it.
        fast.save_pretrained(f"{__file__}/below")
    fast.save_pretrained(f"{folder}/own{rank}")
    fast.save_pretrained(f"{folder}/shared", is_main_process=rank == "1")
    assert is_hollow(fast) and os.path.exists(f"{folder}/shared/model.safetensors")


@pytest.mark.slow
def test_all_processes_call_and_one_writes(tmp_path):
    source = saved(mixtral(), tmp_path / "source")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(start(2, "cooperate", tmp_path, address, rank) for rank in "01"))
    want = saved(Causal.from_pretrained(source), tmp_path / "want")
    same_folder(tmp_path / "own0", want)
    same_folder(tmp_path / "shared", want)
    assert not (tmp_path / "own1").exists()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
