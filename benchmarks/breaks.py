"""What a break costs: models whose middle layer has a hook that reads its result with NumPy."""

import copy
import functools
import warnings
from typing import Any

import torch

from benchmarks import timing, training, workloads
from torch_bridge import BridgeWarning, JittableModule

WORKLOADS = dict.fromkeys(["minilm_1x16", "minilm_16x64", "gpt2_1x128", "resnet50_1"])


def _look(layer: torch.nn.Module, inputs: Any, result: torch.Tensor) -> None:
    result.numpy().max()


@torch.no_grad()
def measure(name: str, rounds: int) -> dict[str, float]:
    """Each engine's seconds for a call."""
    whole, x = workloads.build(name)
    model = copy.deepcopy(whole)
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    layers[len(layers) // 2].register_forward_hook(_look)
    engines = {"eager": model, "break": JittableModule(model), "whole": JittableModule(whole)}
    want = model(x)
    with warnings.catch_warnings(action="ignore", category=BridgeWarning):
        got = engines["break"](x)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * float(want.abs().max()))
    return timing.interleaved({n: functools.partial(m, x) for n, m in engines.items()}, rounds)


def main() -> None:
    options, results = training.parse(__doc__, WORKLOADS), {}
    for name in options.workloads or WORKLOADS:
        times = results[name] = measure(name, options.rounds)
        eager = times["eager"]
        print(
            f"{name:14} eager {eager * 1e3:6.1f} ms, with a break {eager / times['break']:.2f}x, "
            f"without {eager / times['whole']:.2f}x"
        )
    timing.write_json(options.json, results)


if __name__ == "__main__":
    main()
