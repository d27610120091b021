"""The commands of `python -m torch_bridge`. Each prints its findings and says if all agreed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torch_bridge.diagnosis.compare import compare, named_leaves, tolerance_for
from torch_bridge.diagnosis.pretrained import Unavailable
from torch_bridge.diagnosis.subject import Subject, find_subject
from torch_bridge.diagnosis.verify import verify
from torch_bridge.module import JittableModule
from torch_bridge.passes.pipeline import PASSES
from torch_bridge.targets import TARGETS

_ROUNDS, _SECONDS_A_ROUND = 3, 0.25
_SETTLE = 0.1  # Seconds for the other engine's threads to stop spinning.


def check(name: str, inputs: Sequence[str], device: str | None, strict: bool) -> bool:
    """Compare a model with eager PyTorch, and report its slow paths, ties and donation."""
    torch.manual_seed(0)
    subject = find_subject(name, inputs)
    print(subject, flush=True)
    fast = subject.model
    if device is not None:
        fast = JittableModule(fast, device=device)
    with torch.no_grad():
        report = verify(fast, *subject.args, **subject.kwargs)
    print(report)
    return report.ok and not (strict and (report.missing_operators or report.fallbacks))


def demo(name: str, inputs: Sequence[str], device: str | None) -> bool:
    """Run a model in eager PyTorch and in JAX, and print the error and the speed-up."""
    torch.manual_seed(0)
    try:
        subject = find_subject(name, inputs)
    except Unavailable as error:
        print(f"{error}\nRunning a built-in model instead.")
        subject = _built_in()
    print(subject, flush=True)
    _, model, args, kwargs = subject
    fast = JittableModule(model.eval(), device=device)
    with torch.no_grad():
        want = named_leaves(model(*args, **kwargs), "output")
        start = time.perf_counter()
        got = named_leaves(fast(*args, **kwargs), "output")
        platform = fast._core.placement.target.name
        print(f"first call, which compiles for {platform}: {time.perf_counter() - start:.1f} s")
        dtypes = [leaf.dtype for leaf in want.values() if isinstance(leaf, torch.Tensor)]
        comparison = compare(got, want, tolerance_for(dtypes))
        print(f"largest relative error against eager: {comparison.error:.1e}", flush=True)
        if comparison.difference is not None:
            print(f"DIFFERENT: {comparison.difference}\nThe command `check` finds the cause.")
            return False
        eager, ours = _seconds(lambda: model(*args, **kwargs), lambda: fast(*args, **kwargs))
    print(f"eager PyTorch: {eager * 1e3:.2f} ms\ntorch_bridge: {ours * 1e3:.2f} ms")
    print(f"speed-up: {eager / ours:.2f}x")
    return True


def passes() -> bool:
    """List the passes in order, each with the platforms on which it needs no option."""
    for name, one in PASSES.items():
        places = ", ".join(t.name for t in TARGETS.values() if name in t.passes) or "by an option"
        print(f"{name} ({places})\n    {one.run.__doc__}")
    return True


def _built_in() -> Subject:
    layers = [nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(1000, 384), *layers)
    name = "a built-in text encoder with random weights"
    return Subject(name, model, (torch.randint(1000, (1, 32)),), {})


def _seconds(*calls: Callable[[], Any]) -> list[float]:
    """The median time of each call. They take turns, so that noise hits them alike."""
    records: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, record in zip(calls, records):
            time.sleep(_SETTLE)
            call()
            end = time.perf_counter() + _SECONDS_A_ROUND
            while (start := time.perf_counter()) < end:
                call()
                record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in records]
