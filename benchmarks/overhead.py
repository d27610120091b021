"""What a call costs besides its arithmetic, and how the first call grows with depth."""

import argparse
import functools

import torch
from torch import nn

from benchmarks import timing, workloads
from torch_bridge import JittableModule

_REPEATS = 200


def _repeated(model: nn.Module, x: torch.Tensor) -> None:
    for _ in range(_REPEATS):
        model(x)


def _whole_calls() -> dict[str, dict[str, float]]:
    """The models are so narrow that the whole call, guards and all, is overhead."""
    models = {
        "two-layer MLP": nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)),
        "300 tensors": nn.Sequential(*(nn.Linear(8, 8) for _ in range(150))),
    }
    x, results = torch.randn(1, 8), {}
    for name, model in models.items():
        fast = JittableModule(model.eval())
        for mode, context in (("no_grad", torch.no_grad), ("grad mode", torch.enable_grad)):
            with context():
                torch.testing.assert_close(fast(x), model(x))
                engines = {"eager": model, "bridge": fast}
                calls = {key: functools.partial(_repeated, m, x) for key, m in engines.items()}
                times = timing.interleaved(calls, rounds=3, calls=3)
            results[f"{name}, {mode}"] = {key: t / _REPEATS * 1e6 for key, t in times.items()}
    return results


@torch.no_grad()
def _first_calls() -> dict[int, float]:
    ids, results = torch.randint(1000, (1, 16)), {}
    for layers in (1, 6, 60):  # The first only warms the libraries up.
        fast = JittableModule(workloads.minilm(layers).eval())
        results[layers] = timing.seconds(functools.partial(fast, ids))
    del results[1]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    calls, first = _whole_calls(), _first_calls()
    for name, times in calls.items():
        print(f"{name:28} bridge {times['bridge']:6.0f} µs   eager {times['eager']:6.0f} µs")
    for layers, seconds in first.items():
        print(f"first call with {layers} layers: {seconds:.1f} s")
    timing.write_json(options.json, {"call_microseconds": calls, "first_call_seconds": first})


if __name__ == "__main__":
    main()
