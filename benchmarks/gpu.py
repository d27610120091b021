"""Real-size work in bfloat16 on a GPU, against eager PyTorch, `torch.compile` and JAX by hand.

    python -m benchmarks.gpu [WORKLOAD ...] [--rounds N] [--json FILE]

Weights are random. Every engine's result is compared with eager's before it is timed. The largest
workloads need a card of 80 GB.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import optax
import torch
import transformers as hf

from benchmarks import by_hand, timing, training
from benchmarks.layers import LAYERS, LLAMA_3_8B, Layers
from torch_bridge import JittableModule

DEVICE = "cuda"
TOLERANCE = 5e-2  # Of the result's norm. Rounding to bfloat16 sends some tokens to other experts.
NEW_TOKENS = 128
LLAMA_3_1B = LLAMA_3_8B | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}  # fmt: skip


def _distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


class Workload(NamedTuple):
    """The same work by each engine, and how far one's result is from that of the first, eager."""

    engines: dict[str, Callable[[], Any]]
    error: Callable[[torch.Tensor, torch.Tensor], float] = _distance


def _built(layers: Layers) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    model, inputs = layers.build(DEVICE)
    inputs["input_ids"].random_(model.config.vocab_size)
    return model, {name: x.to(DEVICE) for name, x in inputs.items()}


def forward(layers: Layers) -> Workload:
    """A call without gradients. It gives the second half of the tokens, which is no padding."""
    model, inputs = _built(layers)
    models = {
        "eager": model,
        "torch_bridge": JittableModule(model, strict=True),
        "torch.compile": torch.compile(model),
    }

    @torch.no_grad()
    def call(model: Any) -> torch.Tensor:
        return model(**inputs)[0][:, layers.tokens // 2 :]

    engines: dict[str, Any] = {
        name: functools.partial(call, model) for name, model in models.items()
    }
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = {name: jax.dlpack.from_dlpack(x.detach().bfloat16()) for name, x in state.items()}
    ids, mask = (
        jax.dlpack.from_dlpack(inputs[name].int()) if name in inputs else None
        for name in ("input_ids", "attention_mask")
    )
    for name, attend in ("Pallas", by_hand.ATTENTION["cuda"]), ("cuDNN", by_hand.cudnn):
        function = by_hand.function_of(layers, attend)
        half = jax.jit(lambda *x, function=function: function(*x)[:, layers.tokens // 2 :])
        engines[f"JAX, {name}"] = lambda half=half: half(weights, ids, mask).block_until_ready()
    return Workload(engines)


def train(layers: Layers) -> Workload:
    """A step of AdamW on one batch. PyTorch has its fused optimizer."""
    model, batch = _built(layers)
    batch["labels"] = batch["input_ids"]
    optimizer = optax.adamw(training.RATE, weight_decay=training.DECAY)
    step = JittableModule(model, strict=True).train_step(training.loss_fn, optimizer)
    engines = {
        "eager": training.torch_step(model, batch, fused=True),
        "torch_bridge": lambda: step(**batch),
        "torch.compile": training.torch_step(model, batch, torch.compile, fused=True),
    }
    return Workload(engines)


def generate(layers: Layers) -> Workload:
    """Greedy decoding, with the prompt's time."""
    model, prompt = _built(layers)
    options = {"max_new_tokens": NEW_TOKENS, "use_cache": True, "eos_token_id": None}

    @torch.no_grad()
    def error(tokens: torch.Tensor, _: torch.Tensor) -> float:
        """Random weights give near ties, so a token only has to be about the best for eager."""
        logits = model(tokens).logits[:, layers.tokens - 1 : -1]
        return _distance(logits.gather(2, tokens[:, layers.tokens :, None]), logits.amax(2, True))

    models = {"eager": model, "torch_bridge": JittableModule(model, strict=True)}
    engines = {n: functools.partial(m.generate, **prompt, **options) for n, m in models.items()}
    return Workload(engines, error)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{name: functools.partial(forward, layers) for name, layers in LAYERS.items()},
    "train_llama_1b": lambda: train(Layers(hf.LlamaForCausalLM, LLAMA_3_1B, 2, 2048)),
    "generate_llama_1b": lambda: generate(Layers(hf.LlamaForCausalLM, LLAMA_3_1B, 1, 128)),
}


def first_calls(workload: Workload) -> dict[str, dict[str, Any]]:
    """For each engine, the time of its first call and its error, or else why it is not timed."""
    reports: dict[str, dict[str, Any]] = {}
    results: list[Any] = []
    for name, call in workload.engines.items():
        try:
            first = timing.seconds(lambda call=call: results.append(call()))
        except Exception as error:  # A peer that cannot run a model is a result too.
            reports[name] = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
            continue
        error = workload.error(torch.from_dlpack(results[-1]), results[0])
        reports[name] = {"first_call_s": first, "error": error}
        if not error <= TOLERANCE:
            reports[name]["failure"] = f"wrong result, off by {error:.1e}"
    return reports


def timed(workload: Workload, reports: dict[str, Any], rounds: int) -> dict[str, Any]:
    """The reports, with the steady time of each engine that is right."""
    right = {n: call for n, call in workload.engines.items() if "failure" not in reports[n]}
    for name, seconds in timing.interleaved(right, rounds, calls=3).items():
        reports[name]["steady_ms"] = seconds * 1e3
    return reports


def show(name: str, reports: dict[str, Any]) -> None:
    print(name)
    for engine, report in reports.items():
        steady = report.get("steady_ms")
        figures = report.get("failure") or (
            f"{steady:8.2f} ms {reports['eager']['steady_ms'] / steady:5.2f}x eager"
            f"  first call {report['first_call_s']:5.1f} s  error {report['error']:.0e}"
        )
        print(f"  {engine:16}{figures}", flush=True)


def _measure(name: str, rounds: int) -> dict[str, Any]:
    workload = WORKLOADS[name]()
    return timed(workload, first_calls(workload), rounds)


def main() -> None:
    options = training.parse(__doc__, WORKLOADS)
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} cannot use a GPU here")
    os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    results = {}
    # A process for each workload, since JAX never gives a card's memory back.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in options.workloads or WORKLOADS:
            results[name] = pool.submit(_measure, name, options.rounds).result()
            show(name, results[name])
    torch.cuda.init()  # For the card's name.
    timing.write_json(options.json, results)
    if any("failure" in reports["torch_bridge"] for reports in results.values()):
        raise SystemExit("the bridge failed on a workload")


if __name__ == "__main__":
    main()
