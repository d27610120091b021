"""What the scanned layers and the chunked loss cost and save in a train step.

    python -m benchmarks.lean [WORKLOAD ...] [--rounds N] [--json FILE]

Each workload runs as it is, and with one of the two passes skipped. Scratch is XLA's plan.
"""

import copy
import functools
from typing import Any

import optax
import torch
import transformers as hf

import torch_bridge as tb
from benchmarks.timing import interleaved, seconds, write_json
from benchmarks.training import RATE, Problem, loss_fn, parse

SKIPPED = {"default": (), "unrolled": "scan", "all logits": "chunked_loss"}


def _smollm(batch: int, length: int, checkpoints: bool) -> Problem:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=49152, **sizes, **heads, use_cache=False))
    if checkpoints:
        model.activation_checkpointing_enable()
    ids = torch.randint(49152, (batch, length))
    return model.train(), {"input_ids": ids, "labels": ids}


WORKLOADS = {
    "smollm_4x256": functools.partial(_smollm, 4, 256, False),
    "smollm_4x256_remat": functools.partial(_smollm, 4, 256, True),
}


def measure(name: str, rounds: int) -> dict[str, Any]:
    """The figures of each form, once their second losses have been found equal."""
    torch.manual_seed(0)
    model, batch = WORKLOADS[name]()
    steps, found = {}, {}
    for form, skipped in SKIPPED.items():
        fast = tb.JittableModule(copy.deepcopy(model), skip_passes=skipped)
        step = fast.train_step(loss_fn, optax.adamw(RATE))
        compiling = seconds(functools.partial(step.compile, **batch))
        scratch = step.compile(**batch).memory_analysis().temp_size_in_bytes / 2**20
        steps[form] = functools.partial(step, **batch)
        found[form] = {"compile_seconds": compiling, "scratch_megabytes": scratch}
    first, *others = ([step(), step()][1] for step in steps.values())
    torch.testing.assert_close(others, [first] * len(others), rtol=1e-3, atol=0)
    times = interleaved(steps, rounds, calls=1)
    return {form: found[form] | {"time": times[form] / times["default"]} for form in steps}


def main() -> None:
    """Measure and report."""
    options = parse(__doc__, WORKLOADS)
    print(f"{'':32}{'compile s':>12}{'scratch MB':>12}{'x time':>12}")
    results = {}
    for name in options.workloads or WORKLOADS:
        results[name] = measure(name, options.rounds)
        for form, row in results[name].items():
            print(f"{name:20}{form:12}" + "".join(f"{x:12.2f}" for x in row.values()), flush=True)
    write_json(options.json, results)


if __name__ == "__main__":
    main()
