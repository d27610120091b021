"""What masking costs at a bucket's full size, against the program for exactly that size.

    python -m benchmarks.padding [WORKLOAD ...] [--rounds N] [--json FILE]

The batch and the length are both symbolic, unless they are 1. First calls include compiling.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import optax
import torch

import torch_bridge as tb
from benchmarks import training, workloads
from benchmarks.timing import interleaved, seconds, write_json

CALLS = ("minilm_1x16", "minilm_16x64", "bert_1x128", "gpt2_1x128")
STEPS = {f"{name} step": name for name in training.WORKLOADS if not name.startswith("resnet")}


def _call(name: str, padded: bool, built: Any) -> Callable[[], Any]:
    model, x = built
    sizes = {"batch": [len(x)], "length": [x.shape[1]]}
    buckets = {"x": {0: "batch", 1: "length"}} | sizes
    fast = tb.JittableModule(copy.deepcopy(model), buckets=padded and buckets, strict=True)
    return torch.no_grad()(functools.partial(fast, x))


def _step(name: str, padded: bool, built: Any) -> Callable[[], Any]:
    model, batch = built
    rows, length = batch["input_ids"].shape
    buckets = {"batch": [rows], "sequence": [length]}
    fast = tb.JittableModule(copy.deepcopy(model.eval()), buckets=padded and buckets, strict=True)
    return functools.partial(fast.train_step(training.loss_fn, optax.adamw(training.RATE)), **batch)


def measure(name: str, rounds: int) -> dict[str, float]:
    """The figures of one workload, once the two programs have been found to agree."""
    torch.manual_seed(0)
    built = training.WORKLOADS[STEPS[name]]() if name in STEPS else workloads.build(name)
    make = _step if name in STEPS else _call
    forms = {"exact": make(name, False, built), "padded": make(name, True, built)}
    first = {form: seconds(call) for form, call in forms.items()}
    torch.testing.assert_close(forms["padded"](), forms["exact"](), rtol=1e-3, atol=1e-3)
    times = interleaved(forms, rounds, calls=1 if name in STEPS else 5)
    return {
        "milliseconds": times["exact"] * 1e3,
        "ratio": times["padded"] / times["exact"],
        "first_exact": first["exact"],
        "first_padded": first["padded"],
    }


def main() -> None:
    """Measure and report."""
    options = training.parse(__doc__, dict.fromkeys([*CALLS, *STEPS]))
    print(f"{'':24}{'exact ms':>12}{'x padded':>12}{'first s':>12}{'padded s':>12}")
    results = {}
    for name in options.workloads or [*CALLS, *STEPS]:
        results[name] = measure(name, options.rounds)
        print(f"{name:24}" + "".join(f"{x:12.2f}" for x in results[name].values()), flush=True)
    write_json(options.json, results)


if __name__ == "__main__":
    main()
