"""Python state that a forward reads, and Python state that it changes."""

import contextlib
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from helpers import Lambda, agree, mlp, pair, same
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule

GAIN = 1.0
OFFSET = torch.zeros(3)
CALLS = 0


def gained(x):
    return x * GAIN + OFFSET


def test_globals_of_a_helper_function(monkeypatch):
    module = Lambda(lambda self, x: gained(x))
    fast, x = JittableModule(module), torch.randn(3)
    for name, value in [("GAIN", 2.0), ("OFFSET", torch.ones(3)), ("GAIN", 2)]:
        same(fast(x), module(x))
        monkeypatch.setitem(globals(), name, value)
    OFFSET.add_(1)
    same(fast(x), module(x))


def test_closure_variables():
    gain, offset = 1, torch.zeros(3)
    module = Lambda(lambda self, x: x * gain + offset)
    fast, x = JittableModule(module), torch.randn(3)
    same(fast(x), module(x))
    offset = torch.ones(3)
    same(fast(x), module(x))
    assert fast.stats.traces == 1
    gain = 3
    same(fast(x), module(x))


def test_attributes_at_any_depth_and_of_classes():
    class Deep(nn.Module):
        power = 1

        def forward(self, x):
            return (x * self.config.scales["a"][1] + float(self.table[0])) ** self.power

    module = Deep()
    module.config, module.table = types.SimpleNamespace(scales={"a": [0, 1]}), np.zeros(2)
    fast, x = JittableModule(module), torch.randn(3)
    for edit in (
        lambda: module.config.scales["a"].__setitem__(1, 5),
        lambda: module.table.fill(2),
        lambda: setattr(Deep, "power", 2),
        lambda: setattr(Deep, "forward", lambda self, x: -x),
    ):
        same(fast(x), module(x))
        edit()
    same(fast(x), module(x))


def test_a_function_or_module_as_argument():
    module = Lambda(lambda self, x, after: after(x))
    fast, x, head = JittableModule(module), torch.randn(4), mlp()
    for gain in (1, 2, 2):
        same(fast(x, lambda y, gain=gain: y * gain), x * gain)
    assert fast.stats.traces == 2
    for _ in range(2):
        same(fast(x, head), head(x))
        head[0].bias.data.add_(1)


def test_modes():
    module = Lambda(
        lambda self, x: (self.net(x), torch.ones(1), torch.is_grad_enabled()), net=mlp()
    )
    fast, reference = pair(module)
    for mode in (
        torch.no_grad(),
        torch.autocast("cpu"),
        torch.inference_mode(),
        torch.enable_grad(),
    ):
        with mode:
            agree(fast, reference, torch.randn(2, 4))


def test_hooks_take_effect_and_their_side_effects_repeat():
    module, seen = mlp(), {}
    fast, x = JittableModule(module), torch.randn(2, 4)
    fast(x)
    handle = module[0].register_forward_hook(lambda layer, args, out: seen.update(first=out))
    for _ in range(4):
        x = torch.randn(2, 4)
        fast(x)
        same(seen["first"], nn.functional.linear(x, module[0].weight, module[0].bias))
    assert fast.stats.traces <= 3
    handle.remove()
    with nn.modules.module.register_module_forward_hook(lambda layer, args, out: out + 1):
        same(fast.forward(x), module(x))


def test_a_global_hook_does_not_run_twice_for_the_wrapper():
    module, x = mlp(), torch.randn(2, 4)
    with nn.modules.module.register_module_forward_hook(lambda layer, args, out: out + 1):
        same(JittableModule(module)(x), module(x))


def test_counters_and_lists_advance_once_for_each_call():
    def forward(self, x, log):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.history.append(x * self.calls)
        log["last"] = x + 1
        return sum(self.history)

    module = Lambda(forward, calls=0, history=[])
    fast, reference = pair(module)
    before = CALLS
    for _ in range(3):
        x, log = torch.randn(3), {}
        agree(fast, reference, x, log)
        same(log, {"last": x + 1})
    assert (module.calls, CALLS - before) == (3, 6)
    same(module.history, reference.history)


def test_a_float_that_always_changes_stops_compiling():
    module, x = Lambda(lambda self, x, t: x / t), torch.randn(3)
    fast = JittableModule(module, max_variants=3, buckets=False)
    with pytest.warns(BridgeWarning, match="argument 1 changed from 3.5 to 4.5.*0-d tensor"):
        for step in range(1, 20):
            same(fast(x, step + 0.5), x / (step + 0.5))
    assert (fast.stats.compiles, fast.stats.eager_calls) == (3, 16)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: x * random.random(), "Python's or NumPy's generator"),
        (lambda self, x: x * np.random.rand(), "Python's or NumPy's generator"),
        (lambda self, x: torch.from_numpy(np.sin(x.numpy())), "NumPy"),
        (lambda self, x: (torch.manual_seed(0), torch.rand(3))[1], "seed"),
        (lambda self, x: torch.rand(3, generator=torch.Generator().manual_seed(1)), "Generator"),
        (lambda self, x: x.to_sparse().to_dense(), "sparse"),
    ],
)
def test_what_no_program_can_repeat_runs_eagerly_or_is_refused(body, reason):
    module, x = Lambda(body), torch.randn(3)

    def seeded(model):
        random.seed(1), np.random.seed(1)
        return [model(x), model(x)]

    with pytest.warns(BridgeWarning, match=reason):
        same(seeded(JittableModule(module)), seeded(module))
    with pytest.raises(BridgeError, match=reason):
        JittableModule(module, strict=True)(x)


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: iter([1, 2]), lambda: (n for n in (1, 2))]
)
def test_an_iterator_that_forward_advances_is_refused(make):
    module = Lambda(lambda self, x: x * next(self.steps), steps=make())
    with pytest.raises(BridgeError, match=f"changes a {type(module.steps).__name__}"):
        JittableModule(module)(torch.ones(1))


def test_a_memo_table_is_left_without_traced_tensors():
    table = functools.lru_cache(torch.arange)
    module, x = Lambda(lambda self, x: x + table(3)), torch.randn(3)
    same(JittableModule(module)(x), module(x))


@pytest.mark.slow
def test_a_tensor_stored_out_of_reach_is_refused():
    hidden = contextlib.ExitStack()
    module = Lambda(lambda self, x: setattr(pytest, "_stored_by_test", x + 1))
    with hidden, pytest.raises(BridgeError, match="cannot follow"):
        hidden.callback(delattr, pytest, "_stored_by_test")
        JittableModule(module)(torch.ones(1))


def test_lazy_modules_break_once():
    module, x = nn.LazyLinear(3), torch.randn(2, 4)
    fast = JittableModule(module)
    with pytest.warns(BridgeWarning, match="break"):
        same(fast(x), module(x))
    same(fast(x), module(x))
    assert (fast.stats.breaks, fast.stats.eager_calls) == (1, 0)


def test_a_forward_may_move_a_layer_to_where_it_is():
    module = Lambda(lambda m, x: m.layer.to(x.dtype)(x), layer=nn.Linear(4, 2))
    fast, reference = pair(module, strict=True)
    x = torch.randn(3, 4)
    for _ in range(2):
        agree(fast, reference, x).sum().backward()
        reference(x).sum().backward()
    same(module.layer.weight.grad, reference.layer.weight.grad)
