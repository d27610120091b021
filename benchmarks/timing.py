"""Measurements that all the benchmarks share."""

import json
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

_SETTLE = 0.2  # Seconds for the last engine's worker threads to stop spinning.


def _synchronize() -> None:
    """This waits for every stream of the device, JAX's too."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(call: Callable[[], Any]) -> float:
    """The time that one call takes, with what it leaves running on the GPU."""
    _synchronize()
    start = time.perf_counter()
    call()
    _synchronize()
    return time.perf_counter() - start


def interleaved(
    engines: Mapping[str, Callable[[], Any]], rounds: int = 5, calls: int = 5
) -> dict[str, float]:
    """Each engine's median seconds for a call. They take turns, so noise hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, call in engines.items():
            time.sleep(_SETTLE)
            call()
            times[name] += [seconds(call) for _ in range(calls)]
    return {name: statistics.median(record) for name, record in times.items()}


def matmul_rate() -> float:
    """The best float32 rate of a large product, in FLOP/s, over PyTorch, NumPy and XLA."""
    import jax
    import torch

    size = 1536
    tensor = torch.randn(size, size)
    values, array = tensor.numpy(), jax.numpy.array(tensor.numpy())
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    calls = (
        lambda: tensor @ tensor,
        lambda: values @ values,
        lambda: product(array).block_until_ready(),
    )
    return 2 * size**3 / _best(calls)


def memory_bandwidth() -> float:
    """The best rate of reading 512 MB, in bytes/s, over PyTorch, NumPy and XLA."""
    import jax
    import torch

    tensor = torch.ones(2**16, 2**11)
    values, array = tensor.numpy(), jax.numpy.array(tensor.numpy())
    product = jax.jit(lambda x: x @ x[0])
    calls = (
        tensor.sum,
        lambda: values @ values[0],
        lambda: product(array).block_until_ready(),
    )
    return tensor.nbytes / _best(calls)


def gpu_limits() -> tuple[float, float]:
    """Those two rates for the GPU, by PyTorch."""
    import torch

    square, long = torch.randn(8192, 8192, device="cuda"), torch.ones(2**28, device="cuda")
    return 2 * len(square) ** 3 / _best([lambda: square @ square]), long.nbytes / _best([long.sum])


def _best(calls: Any) -> float:
    times = []
    for call in calls:
        time.sleep(_SETTLE)
        times += [seconds(call) for _ in range(6)]
    return min(times)


def resident_megabytes() -> float:
    """The memory that this process has now."""
    statm = Path("/proc/self/statm")
    pages = int(statm.read_text().split()[1]) if statm.exists() else 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():  # The figure of getrusage starts at the parent process's.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def machine() -> dict[str, Any]:
    """The hardware and the versions that figures were measured on."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = [line.partition(": ")[2] for line in text.splitlines() if "model name" in line]
    vectors = [flag for flag in ("amx_bf16", "avx512f", "avx2") if flag in text]
    versions = {name: metadata.version(name) for name in ("torch", "jax")}
    processor = names[0] if names else platform.processor()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        processor += f" with {torch.cuda.get_device_name()}"
    return {"processor": processor, "vectors": vectors, "cores": os.cpu_count(), **versions}


def write_json(path: str | os.PathLike[str] | None, data: Any) -> None:
    """Save results, with a description of the machine, if a path is given."""
    if path is not None:
        Path(path).write_text(json.dumps({"machine": machine(), "results": data}, indent=2) + "\n")
