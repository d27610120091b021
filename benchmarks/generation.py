"""Greedy decoding against transformers' eager `generate`: python -m benchmarks.generation"""

import argparse
import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_bridge as tb
from benchmarks.timing import interleaved, memory_bandwidth, seconds, write_json

PROMPT = "The history of the steam engine begins long before James Watt, because"


def bytes_per_token(model: Any) -> int:
    """The weights that one step has to read: all but the tables that it only looks rows up in."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    return sum(weight.nbytes for weight in model.parameters() if id(weight) not in tables)


def measure(name: str, tokens: int, rounds: int) -> dict[str, Any]:
    """Both engines' figures. The rate of decoding leaves out the time to the first token."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    fast = tb.JittableModule(model)
    engines = {"eager": model, "torch_bridge": fast}

    def generate(engine: str, count: int) -> torch.Tensor:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return engines[engine].generate(**inputs, **lengths, do_sample=False)

    first_call = seconds(lambda: generate("torch_bridge", tokens))
    if not torch.equal(generate("torch_bridge", tokens), generate("eager", tokens)):
        raise SystemExit("the tokens differ from eager's")
    calls = {f"{e} {n}": functools.partial(generate, e, n) for e in engines for n in (1, tokens)}
    times = interleaved(calls, rounds, calls=1)
    limit = memory_bandwidth() / bytes_per_token(model)
    results: dict[str, Any] = {
        "model": name,
        "new_tokens": tokens,
        "first_call_seconds": first_call,
        "compiles": fast.stats.compiles,
        "limit_tokens_per_second": limit,
    }
    for engine in engines:
        rate = (tokens - 1) / (times[f"{engine} {tokens}"] - times[f"{engine} 1"])
        results[engine] = {
            "tokens_per_second": rate,
            "first_token_seconds": times[f"{engine} 1"],
            "share_of_limit": rate / limit,
        }
    results["speedup"] = rate / results["eager"]["tokens_per_second"]
    return results


def main() -> None:
    """Measure and report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--json")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens has to be at least 2")
    results = measure(options.model, options.tokens, options.rounds)
    print(f"{'':14}{'tokens/s':>10}{'first token':>14}{'of the limit':>14}")
    for engine in ("eager", "torch_bridge"):
        rate, first, share = results[engine].values()
        print(f"{engine:14}{rate:10.1f}{first * 1e3:11.0f} ms{share:14.0%}")
    print(
        f"{results['speedup']:.2f}x eager. Memory bandwidth allows "
        f"{results['limit_tokens_per_second']:.1f} tokens/s. The first call took "
        f"{results['first_call_seconds']:.1f} s, with {results['compiles']} compiles."
    )
    write_json(options.json, results)


if __name__ == "__main__":
    main()
