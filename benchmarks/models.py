"""Compares the bridge with eager PyTorch and its peers: first call, steady time and memory."""

import argparse
import os
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from benchmarks import timing, workloads
from benchmarks.engines import ENGINES, Worker

_TOLERANCE = 1e-4  # Of the output's scale, for engines that claim float32.
_DEFAULT_ENGINES = {
    "cpu": ["eager", "bridge", "torchax", "torch.compile", "onnxruntime"],
    "cuda": ["eager", "bridge", "torch.compile"],
}


def _work(name: str) -> dict[str, float]:
    """The operations in a call's products, and the bytes of weights that it has to read."""
    model, x = workloads.build(name)
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False) as counter,
    ):
        model.requires_grad_(False)(x)
    read = {
        weight: weight.nbytes
        for layer in model.modules()
        if not isinstance(layer, torch.nn.Embedding)
        for weight in layer.parameters(recurse=False)
    }
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20
    return {"flops": counter.get_total_flops(), "bytes": sum(read.values()), "weights_mb": weights}


def compare(
    name: str, engines: list[str], device: str, rounds: int, progress: Any
) -> dict[str, Any]:
    """Each engine's report on one workload. Results are checked before anything is timed."""
    workers = {}
    for engine in engines:
        progress.set_description(f"{name}: {engine}")
        workers[engine] = Worker(engine, name, device)
        progress.update()
    if "error" in workers["eager"].report:
        sys.exit(f"cannot run {name}: {workers['eager'].report['error']}")
    want, times = workers["eager"].report["output"], {}
    for engine, worker in workers.items():
        if (got := worker.report.pop("output", None)) is not None:
            error = worker.report["relative_error"] = float(
                np.abs(got - want).max() / np.abs(want).max()
            )
            if error <= _TOLERANCE or engine.startswith("bridge-"):
                times[engine] = []
    progress.set_description(f"{name}: timing")
    for _ in range(rounds):
        for engine, record in times.items():
            time.sleep(0.2)
            record += workers[engine].time(4)
    for engine, worker in workers.items():
        worker.close()
        if engine in times:
            worker.report["steady_ms"] = statistics.median(times[engine]) * 1e3
    return {engine: worker.report for engine, worker in workers.items()}


def _print(name: str, result: dict[str, Any]) -> None:
    eager = result["engines"]["eager"]["steady_ms"]
    tqdm.write(
        f"\n{name}: weights {result['weights_mb']:.0f} MB, limit {result['limit_ms']:.1f} ms"
    )
    for engine, report in result["engines"].items():
        if "steady_ms" not in report:
            why = report.get("error") or f"wrong result, off by {report['relative_error']:.1e}"
            tqdm.write(f"  {engine:16}{why}")
            continue
        steady = report["steady_ms"]
        tqdm.write(
            f"  {engine:16}{steady:8.1f} ms {eager / steady:5.2f}x eager "
            f"{result['limit_ms'] / steady:4.0%} of limit"
            f"  first call {report['first_call_s']:5.1f} s"
            f"  peak {report['peak_mb']:5.0f} MB  added {report['added_mb']:4.0f} MB"
            f"  error {report['relative_error']:.0e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=list(workloads.WORKLOADS), metavar="MODEL",
        help=f"a Hugging Face name or folder, or one of {', '.join(workloads.WORKLOADS)}",
    )  # fmt: skip
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--device", choices=_DEFAULT_ENGINES, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", metavar="FILE")
    parser.add_argument("--chart", metavar="FILE", help="draw the speed-ups; needs matplotlib")
    options = parser.parse_args()
    chosen = options.engines or _DEFAULT_ENGINES[options.device]
    engines = list(dict.fromkeys(["eager", "bridge", *chosen]))
    if options.device == "cpu":
        rate, bandwidth = timing.matmul_rate(), timing.memory_bandwidth()
    elif torch.cuda.is_available():
        # For the engines' processes, which share the card.
        os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        rate, bandwidth = timing.gpu_limits()
    else:
        parser.error(f"torch {torch.__version__} cannot use a GPU here; pass --device cpu")
    print(f"{timing.machine()}\n{rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    results = {}
    with tqdm(total=len(options.workloads) * len(engines), disable=None) as progress:
        for name in options.workloads:
            reports = compare(name, engines, options.device, options.rounds, progress)
            work = _work(name)
            limit = max(work["flops"] / rate, work["bytes"] / bandwidth)
            results[name] = {**work, "limit_ms": limit * 1e3, "engines": reports}
            _print(name, results[name])
    timing.write_json(options.json, {"flop_rate": rate, "bandwidth": bandwidth, **results})
    if options.chart:
        from benchmarks.chart import draw

        draw(results, options.chart)
    reports = [result["engines"] for result in results.values()]
    if not all("steady_ms" in report["bridge"] for report in reports):
        sys.exit("the bridge failed on a workload")
    for engine in engines:
        ratios = [
            r[engine]["steady_ms"] / r["bridge"]["steady_ms"]
            for r in reports
            if "steady_ms" in r[engine]
        ]
        if ratios and engine != "bridge":
            mean = statistics.geometric_mean(ratios)
            print(f"bridge: {mean:.2f}x {engine} on {len(ratios)} models, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
