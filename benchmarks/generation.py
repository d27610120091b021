"""One stream and many requests, against transformers: python -m benchmarks.generation"""

import argparse
import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_bridge as tb
from benchmarks import batching
from benchmarks.timing import interleaved, memory_bandwidth, seconds, write_json

PROMPT = "The history of the steam engine begins long before James Watt, because"
PARTS = ("one", "many", "endurance")


def bytes_per_token(model: Any) -> int:
    """The weights that one step has to read: all but the tables that it only looks rows up in."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    return sum(weight.nbytes for weight in model.parameters() if id(weight) not in tables)


def measure(model: Any, inputs: Any, tokens: int, rounds: int) -> dict[str, Any]:
    """Both engines' figures. The rate of decoding leaves out the time to the first token."""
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


def _report_one(results: dict[str, Any]) -> None:
    print(f"{'One stream':24}{'tokens/s':>10}{'first token':>14}{'of the limit':>14}")
    for engine in ("eager", "torch_bridge"):
        rate, first, share = results[engine].values()
        print(f"{engine:24}{rate:10.1f}{first * 1e3:11.0f} ms{share:14.0%}")
    print(
        f"{results['speedup']:.2f}x eager. Memory bandwidth allows "
        f"{results['limit_tokens_per_second']:.1f} tokens/s. The first call took "
        f"{results['first_call_seconds']:.1f} s, with {results['compiles']} compiles."
    )


def _report_many(results: dict[str, Any]) -> None:
    title, ours = f"{batching.CONCURRENT} requests", results["engines"]["torch_bridge"]
    print(f"{title:24}{'tokens/s':>10}{'ours, times':>14}  first token: median, worst")
    for engine, figures in results["engines"].items():
        rate, median, worst = figures.values()
        firsts = f"{median:20.2f} s,{worst:5.2f} s" if median else ""
        print(f"{engine:24}{rate:10.1f}{ours['tokens_per_second'] / rate:14.2f}{firsts}")
    print(f"The warm-up took {results['warm_up_seconds']:.0f} s.")


def main() -> None:
    """Measure and report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument("--requests", type=int, default=1000, help="for the part `endurance`")
    parser.add_argument("--json")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens has to be at least 2")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt")
    results, text = {"model": options.model}, inputs.input_ids[0].tolist()
    if "one" in options.parts:
        results |= measure(model, inputs, options.tokens, options.rounds)
        _report_one(results)
    if "many" in options.parts:
        results["many"] = batching.measure(model, text, options.rounds)
        _report_many(results["many"])
    if "endurance" in options.parts:
        results["endurance"] = batching.endure(model, text, options.requests)
        line = "{programs} programs, and then {compiles} more. Memory, in MB: {megabytes}"
        print(line.format(**results["endurance"]))
    write_json(options.json, results)


if __name__ == "__main__":
    main()
