"""State that is not in an attribute: in code, on tensors, in C objects, outside the process."""

import array
import functools
import io
import os
import queue
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, agree, mlp, needs_torchscript, pair, same
from torch import nn

from torch_bridge import BridgeWarning, JittableModule


class Settings:
    gain = 2


def follows(module, change):
    """Assert that the change alters eager's result, and the compiled one in the same way."""
    fast, x = JittableModule(module, strict=True), torch.randn(2, 4)
    with torch.no_grad():
        fast(x)
        before = fast(x)
        change()
        assert not torch.equal(before, module(x))
        same(fast(x), module(x))


def test_a_swapped_class():
    module = mlp()
    follows(module, lambda: setattr(module[1], "__class__", nn.Sigmoid))


def test_reloaded_code_and_defaults():
    def body(self, x, gain=2):
        return x * gain

    follows(Lambda(body), lambda: setattr(body, "__defaults__", (3,)))
    other = (lambda self, x, gain: x + gain).__code__
    follows(Lambda(body), lambda: setattr(body, "__code__", other))


def test_a_patched_function_of_torch(monkeypatch):
    follows(mlp(), lambda: monkeypatch.setattr(F, "linear", lambda x, weight, _: x @ weight.T))


def test_a_module_that_forward_imports(monkeypatch):
    def body(self, x):
        from late_settings import GAIN

        return x * GAIN

    settings = types.ModuleType("late_settings")
    settings.GAIN = 2
    monkeypatch.setitem(sys.modules, "late_settings", settings)
    follows(Lambda(body), lambda: setattr(settings, "GAIN", 3))


def test_an_environment_variable(monkeypatch):
    module = Lambda(lambda self, x: x * int(os.environ.get("TEST_GAIN", "2")))
    follows(module, lambda: monkeypatch.setenv("TEST_GAIN", "3"))


def test_objects_that_hide_their_contents():
    local, event, numbers = threading.local(), threading.Event(), array.array("i", [2])
    table, settings, local.gain = {"gain": 2}, Settings(), 2
    view, reference = table.values(), weakref.ref(settings)
    uncached = functools.lru_cache(maxsize=0)(lambda: table["gain"])
    for read, change in [
        (lambda: local.gain, lambda: setattr(local, "gain", 3)),
        (lambda: 2 + event.is_set(), event.set),
        (lambda: numbers[-1], lambda: numbers.append(3)),
        (lambda: sum(view), lambda: table.update(gain=3)),
        (uncached, lambda: table.update(gain=4)),
        (lambda: reference().gain, lambda: setattr(settings, "gain", 3)),
    ]:
        follows(Lambda(lambda self, x: x * self.read(), read=read), change)


def test_attributes_of_a_parameter():
    def body(self, x):
        self.weight.used = True
        return x * self.weight * self.weight.gain

    module = Lambda(body, weight=nn.Parameter(torch.ones(4)))
    module.weight.gain = 2
    follows(module, lambda: setattr(module.weight, "gain", 3))
    del module.weight.used
    JittableModule(module, strict=True)(torch.ones(4))
    assert module.weight.used


def test_attributes_of_an_argument():
    fast, x = JittableModule(Lambda(lambda self, x: x * getattr(x, "gain", 2))), torch.ones(2)
    with torch.no_grad(), pytest.warns(BridgeWarning, match="'gain'"):
        same(fast(x), x * 2)
        x.gain = 3
        same(fast(x), x * 3)


def test_attributes_of_a_result():
    def body(self, x):
        y = x * 2
        y.unit = "m"
        return y

    with pytest.warns(BridgeWarning, match="'unit'"):
        assert JittableModule(Lambda(body))(torch.ones(2)).unit == "m"


def test_views_and_generators_as_arguments_and_results():
    fast = JittableModule(Lambda(lambda self, values: (x + 1 for x in values)))
    with pytest.warns(BridgeWarning, match="out of sight"):
        for x in torch.randn(2, 3):
            same(list(fast({"x": x}.values())), [x + 1])
            same(list(fast([x])), [x + 1])


def test_numpy_arrays_that_the_model_wants_as_they_are():
    fast, reference = pair(Lambda(lambda self, x, values: x * torch.from_numpy(values)))
    with pytest.warns(BridgeWarning):
        agree(fast, reference, torch.ones(2), np.arange(2, dtype=np.float32))


def test_clocks_streams_and_queues_are_used_on_every_call():
    stream, jobs, x = io.StringIO(), queue.Queue(), torch.zeros((), dtype=torch.int64)
    for use, name in [
        (lambda: time.perf_counter_ns(), "perf_counter_ns"),
        (lambda: stream.write("."), "StringIO.write"),
        (lambda: jobs.put(1) or 0, "Queue.put"),
    ]:
        fast = JittableModule(Lambda(lambda self, x: x + self.use(), use=use))
        with pytest.warns(BridgeWarning, match=name):
            fast(x), fast(x)
        assert fast.stats.eager_calls == 2
    assert (stream.getvalue(), jobs.qsize()) == ("..", 2)


def test_a_function_mode_sees_the_operators():
    class NoTanh(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sigmoid if func is torch.tanh else func)(*args, **kwargs or {})

    fast, reference = pair(mlp())
    with NoTanh(), pytest.warns(BridgeWarning, match="mode"):
        agree(fast, reference, torch.ones(4))
    with torch.device("cpu"):
        agree(fast, reference, torch.ones(4))
    assert fast.stats.eager_calls == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda module, x: torch.jit.script(module), marks=needs_torchscript),
        pytest.param(lambda module, x: torch.jit.trace(module, x), marks=needs_torchscript),
        lambda module, x: torch.fx.symbolic_trace(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_modules_that_other_tracers_made(convert):
    module = convert(mlp(), torch.ones(2, 4))
    layer = getattr(module, "0")
    follows(module, lambda: setattr(layer, "bias", nn.Parameter(torch.ones(8))))


def test_hooks_on_other_modules_cause_no_new_trace():
    module = mlp()
    module.handle = module[0].register_forward_hook(lambda *_: None)
    fast = JittableModule(module)
    for _ in range(2):
        fast(torch.ones(4))
        mlp().register_forward_hook(print)
    assert fast.stats.traces == 1
