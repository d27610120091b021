"""A call that traces or compiles lets the warm calls of other threads pass."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import same
from torch import nn

import torch_bridge as tb
from torch_bridge.capture import dispatcher
from torch_bridge.stages import compiler
from torch_bridge.xla import passing
from torch_bridge.xla.executable import Lowered

PATIENCE = 60  # Seconds, which only a failure takes.


def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)).requires_grad_(False)


@pytest.mark.parametrize("wrap", [tb.JittableModule, tb.jit])
@pytest.mark.parametrize("stage", ["capture", "passes", "compile"])
def test_a_warm_call_ends_while_a_cold_one_is_in(stage, wrap, monkeypatch):
    eager, warm, cold = model(), torch.randn(3), torch.randn(2, 4, 3)
    want = eager(warm), eager(cold)
    fast, reached, passed = wrap(eager), threading.Event(), threading.Event()
    fast(warm)
    owner, name = {
        "capture": (dispatcher.passing, "pause"),
        "passes": (compiler, "optimize"),
        "compile": (Lowered, "compile"),
    }[stage]
    original, end = getattr(owner, name), time.monotonic() + PATIENCE

    def slowly(*args):
        reached.set()
        while not passed.wait(0.001) and time.monotonic() < end:
            if stage == "capture":
                original()
        return original(*args)

    monkeypatch.setattr(owner, name, slowly)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fast, cold)
        assert reached.wait(PATIENCE)
        second = pool.submit(fast, cold)
        same(fast(warm), want[0])
        assert not first.done() and time.monotonic() < end
        passed.set()
        same([first.result(), second.result()], [want[1]] * 2)
    stats = tb.wrapper_of(fast).stats
    assert (stats.traces, stats.compiles) == (2, 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = model(), 1.0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.scale = 2.0  # Nobody else may see this.
        result = self.inner(x) * self.scale
        self.scale = 1.0
        return result * self.scale


def test_threads_with_many_shapes_lose_nothing(monkeypatch):
    monkeypatch.setattr(passing, "_SHORTEST_TURN", 0)
    eager = Counting()
    inputs = [torch.randn(*[2] * (number % 4), 3) for number in range(40)]
    want, fast = [eager.inner(x) * 2 for x in inputs], tb.JittableModule(eager)
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(fast, inputs)), want)
    assert eager.calls == len(inputs) and fast.stats.compiles == 4
