"""Peak memory and time of causal attention as the sequence doubles.

    python -m benchmarks.attention_memory [--lengths 8192 16384] [--json FILE]

"program" is what XLA allocates for one call: arguments, results and temporaries. "process" is the
peak of a fresh process, the libraries included. "all scores" is the generic rule, which is
compiled here and not run.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.timing import interleaved, peak_megabytes, write_json
from torch_bridge import JittableModule

HEADS, WIDTH = 4, 64
MOST_GROWTH = 1.25  # Of memory, over that of the length: 2.5 times for twice the tokens.


class Attention(torch.nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def program_megabytes(fast: JittableModule, inputs: list[torch.Tensor]) -> float:
    memory = fast.lower(*inputs).compile().memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    return sum(sizes) / 2**20


@torch.no_grad()
def measure(length: int) -> dict[str, Any]:
    torch.manual_seed(0)
    eager, inputs = Attention(), [torch.randn(1, HEADS, length, WIDTH) for _ in "qkv"]
    fast = JittableModule(eager, strict=True)
    result = fast(*inputs)
    process = peak_megabytes()
    torch.testing.assert_close(result, eager(*inputs), rtol=1e-4, atol=1e-5)
    times = interleaved({"eager": lambda: eager(*inputs), "fast": lambda: fast(*inputs)}, 2, 1)
    generic = program_megabytes(JittableModule(eager, skip_passes="attention"), inputs)
    return {
        "tokens": length,
        "program MB": program_megabytes(fast, inputs),
        "process MB": process,
        "all scores MB": generic,
        "seconds": times["fast"],
        "speed over eager": times["eager"] / times["fast"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lengths", type=int, nargs=2, default=[8192, 16384])
    parser.add_argument("--json")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        short, long = pool.map(measure, options.lengths)
    growth = {name: long[name] / short[name] for name in short if name != "speed over eager"}
    for name in short:
        ratio = f"{growth[name]:8.2f}x" if name in growth else ""
        print(f"{name:18}{short[name]:10.2f}{long[name]:10.2f}{ratio}")
    write_json(options.json, {"lengths": [short, long], "growth": growth})
    if max(growth["program MB"], growth["process MB"]) > MOST_GROWTH * growth["tokens"]:
        raise SystemExit("memory grows faster than the sequence")


if __name__ == "__main__":
    main()
