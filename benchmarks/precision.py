"""The gain and the error of each lower precision, on a pretrained language model."""

import argparse
import functools
import inspect
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import timing
from torch_bridge import JittableModule

_NEW_TOKENS = 33


@torch.no_grad()
def measure(name: str) -> dict[str, dict[str, float]]:
    """Errors are over 256 tokens of English and code: the documentation of Python's json module."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    text = inspect.getdoc(json)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :256]
    want = model(ids, use_cache=False).logits[0].log_softmax(-1)
    results, calls = {}, {}
    for precision in (None, "bfloat16", "int8"):
        fast, key = JittableModule(model, precision=precision), precision or "float32"
        got = fast(ids, use_cache=False).logits[0].log_softmax(-1)
        results[key] = {
            "same_top_token": float((got.argmax(-1) == want.argmax(-1)).float().mean()),
            "kl_divergence": float((want.exp() * (want - got)).sum(-1).mean()),
            "perplexity": float(torch.nn.functional.nll_loss(got[:-1], ids[0, 1:]).exp()),
        }
        calls[key, "forward"] = functools.partial(fast, ids, use_cache=False)
        for count in (1, _NEW_TOKENS):
            lengths = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            calls[key, count] = functools.partial(fast.generate, ids[:, :12], **lengths)
    times = timing.interleaved(calls, rounds=3, calls=1)
    for key, result in results.items():
        result["forward_ms"] = times[key, "forward"] * 1e3
        result["tokens_per_second"] = (_NEW_TOKENS - 1) / (times[key, _NEW_TOKENS] - times[key, 1])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    results = measure(options.model)
    for precision, result in results.items():
        print(f"{precision:10}" + "  ".join(f"{key} {value:.4g}" for key, value in result.items()))
    timing.write_json(options.json, results)


if __name__ == "__main__":
    main()
