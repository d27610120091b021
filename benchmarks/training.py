"""A train step against eager PyTorch with torch.optim, and the memory that donation saves.

    python -m benchmarks.training [WORKLOAD ...] [--rounds N] [--json FILE]

Both train float32 weights with AdamW. "fused" is torch.optim's `fused=True`. Memory is what XLA
allocates for one step: arguments, results and temporaries, less the results that reuse an argument.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import optax
import torch
import transformers as hf
from torch import nn

import torch_bridge as tb
from benchmarks.timing import interleaved, seconds, write_json

RATE, DECAY, CHECKED_STEPS = 1e-5, 0.01, 3
Problem = tuple[nn.Module, dict[str, Any]]


def _minilm(batch: int, length: int) -> Problem:
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    ids, labels = torch.randint(1000, 20000, (batch, length)), torch.randint(2, (batch,))
    return hf.BertForSequenceClassification(config).eval(), {"input_ids": ids, "labels": labels}


def _gpt2(batch: int, length: int) -> Problem:
    ids = torch.randint(1000, 20000, (batch, length))
    model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)).eval()
    return model, {"input_ids": ids, "labels": ids}


def _resnet18(batch: int, side: int) -> Problem:
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes)).train()
    images, labels = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    return model, {"pixel_values": images, "labels": labels}


# Dropout is off, since losses under different masks cannot be compared.
WORKLOADS: dict[str, Callable[[], Problem]] = {
    "minilm_8x32": lambda: _minilm(8, 32),
    "gpt2_2x64": lambda: _gpt2(2, 64),
    "resnet18_16x64": lambda: _resnet18(16, 64),
}


def loss_fn(model: nn.Module, **batch: Any) -> torch.Tensor:
    return model(**batch).loss


def torch_step(
    model: nn.Module, batch: dict[str, Any], wrap: Callable[[Any], Any] = lambda model: model,
    **options: Any,
) -> Callable[[], Any]:  # fmt: skip
    """A step of torch.optim on its own copy of the model, which is called through `wrap`."""
    model = wrap(copy.deepcopy(model))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, **options)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model, **batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def megabytes(step: Any, batch: dict[str, Any]) -> float:
    memory = step.compile(**batch).memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    return (sum(sizes) - memory.alias_size_in_bytes) / 2**20


def measure(name: str, rounds: int) -> dict[str, Any]:
    """One workload's figures, once the first losses have been found equal to eager's."""
    torch.manual_seed(0)
    model, batch = WORKLOADS[name]()
    engines = {"eager": torch_step(model, batch), "fused": torch_step(model, batch, fused=True)}
    fast, optimizer = tb.JittableModule(model), optax.adamw(RATE, weight_decay=DECAY)
    step, losses = fast.train_step(loss_fn, optimizer), []
    first_step = seconds(lambda: losses.append(step(**batch)))
    losses += [step(**batch) for _ in range(CHECKED_STEPS - 1)]
    wanted = [engines["eager"]() for _ in losses]
    torch.testing.assert_close(losses, wanted, rtol=1e-3, atol=0)
    if torch.allclose(wanted[0], wanted[-1], rtol=2e-3, atol=0):
        raise SystemExit(f"{name}: the loss moved too little to show that the updates are right")
    times = interleaved(engines | {"torch_bridge": lambda: step(**batch)}, rounds, calls=2)
    return {
        "seconds": times,
        "speedup": {engine: times[engine] / times["torch_bridge"] for engine in engines},
        "first_step_seconds": first_step,
        "megabytes": {
            "donated": megabytes(step, batch),
            "not_donated": megabytes(fast.train_step(loss_fn, optimizer, donate=False), batch),
        },
    }


def parse(doc: str, workloads: dict[str, Any]) -> argparse.Namespace:
    """The command line of a benchmark of train steps."""
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(workloads)}; by default all")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--json")
    options = parser.parse_args()
    if unknown := set(options.workloads) - workloads.keys():
        parser.error(f"there is no workload {min(unknown)}")
    return options


def main() -> None:
    """Measure and report."""
    options = parse(__doc__, WORKLOADS)
    columns = "step ms", "x eager", "x fused", "first step s", "MB donated", "MB without"
    print(f"{'':16}" + "".join(f"{column:>14}" for column in columns))
    results = {}
    for name in options.workloads or WORKLOADS:
        row = results[name] = measure(name, options.rounds)
        figures = [row["seconds"]["torch_bridge"] * 1e3, *row["speedup"].values()]
        figures += [row["first_step_seconds"], *row["megabytes"].values()]
        print(f"{name:16}" + "".join(f"{figure:14.2f}" for figure in figures), flush=True)
    write_json(options.json, results)


if __name__ == "__main__":
    main()
