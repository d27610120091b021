"""Many requests at once, for `benchmarks.generation`."""

import contextlib
import copy
import random
import statistics
import time
from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import torch_bridge as tb
from benchmarks.timing import resident_megabytes

CONCURRENT = 16
_LONGEST_PROMPT, _LONGEST_ANSWER = 256, 128
_GREEDY = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=_LONGEST_ANSWER)
_SAMPLING = ({}, {"temperature": 0.7}, {"top_p": 0.9}, {"top_k": 20, "min_p": 0.05})


class Request(NamedTuple):
    """A prompt, the length of its answer, and its options."""

    prompt: list[int]
    count: int
    options: dict[str, float]


def mixed(draw: random.Random, text: list[int], longest_answer: int = _LONGEST_ANSWER) -> Request:
    """A prompt of 8 to 256 tokens, more often short. Its random start shares no page."""
    length = round(8 * (_LONGEST_PROMPT / 8) ** draw.random())
    prompt = [*draw.choices(text, k=4), *text * _LONGEST_PROMPT][:length]
    return Request(prompt, draw.randint(longest_answer // 4, longest_answer), {})


def manager_of(model: Any) -> Any:
    """Both engines get these settings."""
    settings = ContinuousBatchingConfig(max_requests_per_batch=CONCURRENT, num_blocks=64)
    settings.max_batch_tokens = 512
    return model.continuous_batching_context_manager(_GREEDY, continuous_batching_config=settings)


def serve(manager: Any, requests: list[Request]) -> tuple[list[list[int]], float, list[float]]:
    """The answers to requests that arrive together, the seconds, and those to each first token."""
    start, firsts, answers = time.perf_counter(), {}, {}
    names = [
        manager.add_request(prompt, max_new_tokens=count, streaming=True, **options)
        for prompt, count, options in requests
    ]
    while len(answers) < len(names):
        result = manager.get_result(timeout=600)
        if result.error:
            raise SystemExit(result.error)
        firsts.setdefault(result.request_id, time.perf_counter() - start)
        if result.is_finished():
            answers[result.request_id] = result.generated_tokens
    return [answers[name] for name in names], time.perf_counter() - start, list(firsts.values())


def _in_turn(fast: Any, requests: list[Request]) -> tuple[list[list[int]], float, list[float]]:
    start, options = time.perf_counter(), {"do_sample": False, "eos_token_id": None}
    answers = [
        fast.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, len(prompt) :]
        for prompt, count, _ in requests
    ]
    return [answer.tolist() for answer in answers], time.perf_counter() - start, []


def measure(model: Any, text: list[int], rounds: int) -> dict[str, Any]:
    """Tokens a second, with the prompts' time. Each round has new requests, for all engines."""
    fast, draw, runs = tb.JittableModule(model), random.Random(0), {}
    fast.precompile_generate(max_length=_LONGEST_PROMPT + _LONGEST_ANSWER)
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        ours = stack.enter_context(manager_of(fast))
        warm_up = time.perf_counter() - start
        theirs = stack.enter_context(manager_of(copy.deepcopy(model)))
        engines = {
            "transformers": lambda requests: serve(theirs, requests),
            "torch_bridge, in turn": lambda requests: _in_turn(fast, requests),
            "torch_bridge": lambda requests: serve(ours, requests),
        }
        for _ in range(rounds):
            requests = [mixed(draw, text) for _ in range(CONCURRENT)]
            results = {name: engine(requests) for name, engine in engines.items()}
            for name, (answers, took, firsts) in results.items():
                if answers != results["transformers"][0]:
                    raise SystemExit(f"the tokens of {name} differ from transformers'")
                runs.setdefault(name, []).append((sum(map(len, answers)) / took, firsts))
    figures: dict[str, Any] = {}
    for name, record in runs.items():
        firsts = [first for _, some in record for first in some]
        figures[name] = {
            "tokens_per_second": statistics.median(rate for rate, _ in record),
            "median_first_token_seconds": statistics.median(firsts) if firsts else None,
            "worst_first_token_seconds": max(firsts, default=None),
        }
    return {"engines": figures, "warm_up_seconds": warm_up}


def endure(model: Any, text: list[int], total: int) -> dict[str, Any]:
    """What compiles, and the process's memory after each tenth, over requests with any options."""
    fast, draw, megabytes = tb.JittableModule(model), random.Random(1), []
    with manager_of(fast) as manager:
        before = fast.stats.compiles
        for _ in range(10):
            requests = [mixed(draw, text, 32) for _ in range(-(-total // 10))]
            serve(manager, [one._replace(options=draw.choice(_SAMPLING)) for one in requests])
            megabytes.append(round(resident_megabytes()))
    return {"programs": before, "compiles": fast.stats.compiles - before, "megabytes": megabytes}
