"""Time to the first result in a new process: cold, from the disk cache, and from an export.

The clock covers wrapping or loading, and the first call. Imports are timed apart, and building the
model, which an export does not need, is not timed.
"""

import argparse
import concurrent.futures
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing

_TOLERANCE = 1e-4  # Of the output's scale.
_DEFAULT_WORKLOADS = ["minilm_1x16", "gpt2_1x128", "resnet50_1"]
# Each way to start, in an order in which a cold start fills the cache for the next, and whether it
# has to compile.
_WAYS = {"cold": True, "cache": False, "export": True, "export+cache": False}


def _write_export(name: str, place: Path) -> np.ndarray:
    """Save the workload's export and its input, and return eager's result."""
    import torch

    from benchmarks import workloads
    from torch_bridge import JittableModule

    model, x = workloads.build(name)
    JittableModule(model).export(place / "export", (x,))
    np.save(place / "input.npy", x.numpy())
    with torch.no_grad():
        return model(x).numpy()


def _start(way: str, name: str, place: Path, cache: str) -> dict[str, Any]:
    """One start, which has to be the first thing that its process does."""
    exported = way.startswith("export")
    home = "torch_bridge.drivers.export.loader" if exported else "torch_bridge.module"
    imports = timing.seconds(lambda: importlib.import_module(home))
    import torch_bridge

    if exported:
        x = np.load(place / "input.npy")
        start = time.perf_counter()
        fast = torch_bridge.load(place / "export", cache_dir=cache)
    else:
        import torch

        from benchmarks import workloads

        torch.set_grad_enabled(False)
        model, x = workloads.build(name)
        start = time.perf_counter()
        fast = torch_bridge.JittableModule(model, strict=True, cache_dir=cache)
    output = np.asarray(fast(x))
    first = time.perf_counter() - start
    compiled = fast.stats.compiles > 0
    return {"imports_s": imports, "first_result_s": first, "output": output, "compiled": compiled}


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(name: str, rounds: int) -> dict[str, dict[str, float]]:
    """The median seconds of each way to start. Every result is checked against eager."""
    reports: dict[str, list[dict[str, Any]]] = {way: [] for way in _WAYS}
    with tempfile.TemporaryDirectory() as place:
        want = _in_new_process(_write_export, name, Path(place))
        for _ in range(rounds):
            caches = [tempfile.mkdtemp(dir=place) for _ in range(2)]
            for way, compiles in _WAYS.items():
                cache = caches[way.startswith("export")]
                report = _in_new_process(_start, way, name, Path(place), cache)
                if not np.abs(report["output"] - want).max() <= _TOLERANCE * np.abs(want).max():
                    sys.exit(f"{name}, {way}: the result differs from eager")
                if report["compiled"] != compiles:
                    sys.exit(f"{name}, {way}: the cache {'hit' if compiles else 'missed'}")
                reports[way].append(report)
    return {
        way: {
            figure: statistics.median(report[figure] for report in record)
            for figure in ("first_result_s", "imports_s")
        }
        for way, record in reports.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=_DEFAULT_WORKLOADS, metavar="MODEL",
        help="a Hugging Face name or folder, or a name from benchmarks/workloads.py",
    )  # fmt: skip
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # It would make a cold start a warm one.
    print(timing.machine())
    results = {}
    for name in options.workloads:
        results[name] = measure(name, options.rounds)
        print(f"\n{name}")
        for way, figures in results[name].items():
            print(
                f"  {way:14}first result {figures['first_result_s']:6.2f} s"
                f"  imports {figures['imports_s']:5.2f} s"
            )
    timing.write_json(options.json, results)


if __name__ == "__main__":
    main()
