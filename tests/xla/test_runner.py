"""When a call waits for the device, and what is left after one that does not fit."""

import contextlib
import copy
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import Lambda, as_torch, mlp, same, same_state
from torch import nn

import torch_bridge as tb
from torch_bridge import BridgeError, JittableModule
from torch_bridge.stages import binding
from torch_bridge.xla import executable, memory, runner
from torch_bridge.xla.executable import Executable

X = torch.arange(32.0).reshape(8, 4).sin()


def squares(model, x):
    return model(x).square().mean()


@jax.jit
def _after(gate, ballast, values):
    """Without the product, XLA would take it for cheap, and run it on the caller's thread."""
    place = jax.lax.while_loop(lambda at: gate[at] == 0, lambda at: 1 - at, 0)
    return jnp.where((ballast @ ballast)[place, 0] > 0, values, 0)


@contextlib.contextmanager
def held_back(values):
    """An array that is not ready until the block ends or `release()`, nor is any made from it."""
    gate = torch.zeros(2, dtype=torch.int32)  # The program reads this memory until it changes.
    watchdog = threading.Timer(30, gate.fill_, [2])
    ones = jax.device_put(jnp.ones((256, 256)), jax.devices()[0])
    watchdog.start()
    try:
        yield _after(jnp.from_dlpack(gate), ones, values.numpy()), lambda: gate.clamp_(min=1)
        assert gate[0] != 2, "the caller has waited"
    finally:
        watchdog.cancel()
        gate.clamp_(min=1)


@pytest.fixture
def waits(monkeypatch):
    """For each run, whether it was waited for."""
    seen, finish = [], Executable._finish

    def noted(self, arrays, waits):
        seen.append(waits or bool(self.conditions))
        return finish(self, arrays, waits)

    monkeypatch.setattr(Executable, "_finish", noted)
    return seen


def on_a_device(model, **options):
    """A wrapper that takes the CPU's memory to be apart from torch's, as an accelerator's is."""
    fast = JittableModule(model, mesh=jax.make_mesh((2,), ("data",)), **options)
    fast._core.runner.memory.on_host = False
    return fast


def test_a_call_returns_early_and_does_not_see_a_later_write_to_a_weight():
    model = mlp()
    fast, want = JittableModule(model), model(X).detach()
    fast(jnp.asarray(X))
    with held_back(X) as (x, _), torch.no_grad():
        y = fast(x)
        assert not y.is_ready()
        model[0].weight.zero_()
    same(as_torch(y), want)
    same(as_torch(fast(x)), model(X))


def test_a_step_returns_early_though_some_weights_are_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    step, twin = (
        JittableModule(m).train_step(squares, optax.sgd(0.1)) for m in (model, copy.deepcopy(model))
    )
    step(jnp.asarray(X)), twin(X)
    with held_back(X) as (x, _):
        losses = [step(x), step(x)]
        assert not losses[0].is_ready()
        model[0].weight.zero_()
    same(list(map(as_torch, losses)), [twin(X), twin(X)])


def test_an_export_returns_early_and_keeps_its_state(tmp_path):
    model = nn.BatchNorm1d(4)
    JittableModule(model).export(tmp_path / "norm", (X,), platforms=["cpu"])
    loaded = tb.load(tmp_path / "norm")
    loaded(jnp.asarray(X)), model(X)
    with held_back(X) as (x, _):
        y = loaded(x)
        assert not y.is_ready()
    same(as_torch(y), model(X))
    same(as_torch(loaded.buffers["running_mean"]), model.running_mean)


def test_an_argument_that_is_written_to_is_copied_without_waiting():
    fast, cache = JittableModule(Lambda(lambda _, cache: cache[0].add_(1).sum())), [jnp.asarray(X)]
    fast(cache)
    with held_back(X) as (x, _):
        cache = [x]
        assert not fast(cache).is_ready()
    same([as_torch(cache[0]), as_torch(x)], [X + 1, X])


@pytest.mark.parametrize("width", [3, 2**14], ids=["small result", "large result"])
def test_at_most_two_runs_are_in_flight(width, monkeypatch):
    fast, has_value = JittableModule(nn.Linear(4, width)), runner._has_value
    fast(jnp.asarray(X))
    with held_back(X) as (x, release):
        results = [weakref.ref(fast(x)) for _ in range(runner.MOST_IN_FLIGHT)]
        assert width == 3 or not any(result() is not None for result in results)
        pending = []

        def released(marker):
            pending.append(not marker.is_ready())
            release()
            return has_value(marker)

        monkeypatch.setattr(runner, "_has_value", released)
        fast(x)
    assert pending == [True]


@pytest.mark.parametrize("case", ["tensor", "numpy", "check", "large", "view"])
def test_a_call_waits_for_a_check_and_for_borrowed_memory(case, waits, monkeypatch):
    model = Lambda(lambda m, x: m.w[x.long()] if case == "check" else m.w * x, w=torch.ones(4))
    x = {"tensor": X, "numpy": X.numpy().copy()}.get(case, jnp.asarray(X))
    if case == "large":
        monkeypatch.setattr(binding, "MOST_COPIED", 15)
    fast, _view = JittableModule(model), np.from_dlpack(model.w) if case == "view" else None
    fast(x), fast(x)
    assert waits == [True, True]


def test_a_weight_is_read_in_place_again_once_another_library_has_written_to_it(waits):
    model = Lambda(lambda m, x: m.w * x, w=torch.ones(4))
    fast, x = JittableModule(model), jnp.asarray(X)
    fast(x), fast(x)
    alias = torch.from_dlpack(model.w)
    fast(x)
    alias.fill_(3)
    same(as_torch(fast(x)), 3 * X)
    assert waits == [True, False, False, True]


def test_on_a_device_a_numpy_batch_is_copied_and_not_waited_for(waits, monkeypatch):
    fast, lent = on_a_device(mlp()), []
    lend, batch = fast._core.placement.lend, X.numpy().copy()
    monkeypatch.setattr(fast._core.placement, "lend", lambda x, to: lent.append(x) or lend(x, to))
    fast(batch)
    same(as_torch(fast(batch)), fast._model(X))
    assert waits == [True, False] and not np.shares_memory(lent[-1], batch)


def test_weights_go_up_once_and_come_back_only_when_asked_for(monkeypatch):
    fast = on_a_device(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
    step, moves = fast.train_step(squares, optax.adam(0.1)), []
    x = jax.device_put(X.numpy(), fast._core.placement.argument_sharding(X.shape))
    for name in ("mesh.host_copy", "mesh.host_view", "slot.to_torch"):
        function = getattr(getattr(tb.state, name.split(".")[0]), name.split(".")[1])
        counted = lambda *args, f=function, n=name: moves.append(n) or f(*args)  # noqa: E731
        monkeypatch.setattr(f"torch_bridge.state.{name}", counted)
    step(x), fast(x)
    entries = len(fast._model.state_dict())
    assert moves == ["mesh.host_copy"] * 2 * entries
    moves.clear()
    with jax.transfer_guard("disallow"):
        step(x), fast(x), step(x), fast.params, step.opt_state, fast.train(), step(x)
    assert not moves
    fast.write_back()
    assert moves == ["slot.to_torch"] * entries


# Memory

HUGE = 2**23  # Rows whose products with each other take 256 TiB.


def pairs(model, x):
    y = model(x)
    return (y * (y @ y.T).detach().sort(-1).values).mean()


def trainings(count, wrap=JittableModule):
    """A wrapper and its step after some steps, and the same again."""
    model = nn.Linear(1, 1)
    wrappers = wrap(copy.deepcopy(model)), JittableModule(model)
    steps = [fast.train_step(pairs, optax.adam(0.1)) for fast in wrappers]
    for step in steps * count:
        step(X[:, :1])
    return *wrappers, *steps


@pytest.mark.parametrize(
    ("count", "foreseen", "wrap"),
    [
        pytest.param(2, True, JittableModule, marks=pytest.mark.sweep),
        (2, False, JittableModule),
        pytest.param(0, False, JittableModule, marks=pytest.mark.sweep),
        pytest.param(2, False, on_a_device, marks=pytest.mark.sweep),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(count, foreseen, wrap, monkeypatch):
    fast, other, step, twin = trainings(count, wrap)
    if not foreseen:  # The program is then donated the state, and fails.
        monkeypatch.setattr(memory, "planned_bytes", lambda compiled: 0)
    why = "GiB more, and the host has" if foreseen else "RESOURCE_EXHAUSTED"
    with pytest.raises(BridgeError, match=f"out of memory.*{why}.*Nothing has changed.*remat="):
        step(jnp.ones((HUGE, 1)))
    same([step(X[:, :1]) for _ in range(2)], [twin(X[:, :1]) for _ in range(2)])
    same_state(fast, other)
    assert step.count == count + 2


class Card:
    """A device's memory as an accelerator reports it."""

    used = 0

    def memory_stats(self):
        return {"bytes_limit": 2**30, "bytes_in_use": self.used}


@pytest.mark.slow
def test_each_step_asks_every_device_what_it_has_left():
    fast, card = JittableModule(mlp()), Card()
    fast._core.runner.memory = memory.Memory([Card(), card], on_host=False)
    step = fast.train_step(squares, optax.sgd(0.1))
    step(X)
    card.used, before = 2**30, fast.params["0.weight"]
    with pytest.raises(BridgeError, match=r"Card.* has 0\.00 GiB free"):
        step(X)
    card.used = 0
    assert not before.is_deleted() and step(X).isfinite() and step.count == 2


def test_a_full_device_keeps_the_spare_state_on_the_host():
    card, state = Card(), [jnp.arange(4.0), {"key": jax.random.key(1)}]
    card.used = 2**30 - 1
    with pytest.MonkeyPatch.context() as patch:
        places, put = [], jax.device_put
        patch.setattr(jax, "device_put", lambda x, to, **k: places.append(to) or put(x, to, **k))
        spare = runner.Runner(memory.Memory([card], on_host=False))._spare(state, 0)
    sharding = state[0].sharding
    state[0].delete()
    assert places[0][0].memory_kind == "pinned_host"
    assert spare()[0].tolist() == [0, 1, 2, 3] and spare()[0].sharding == sharding


@pytest.mark.sweep
def test_a_call_and_an_export_that_do_not_fit_keep_their_buffers(tmp_path, monkeypatch):
    model = Lambda(lambda m, x: pairs(m.norm, x), norm=nn.BatchNorm1d(1))
    fast, x = JittableModule(copy.deepcopy(model)), X[:, :1]
    shapes = ({0: torch.export.Dim("rows", min=2)},)
    fast.export(tmp_path / "pairs", (x,), platforms=["cpu"], dynamic_shapes=shapes)
    monkeypatch.setattr(memory, "planned_bytes", lambda compiled: 0)
    model(x), model(x)
    for function in (fast, tb.load(tmp_path / "pairs")):
        function(jnp.asarray(x))
        with pytest.raises(BridgeError, match=r"out of memory.*Nothing has changed"):
            function(jnp.ones((HUGE, 1)))
        function(jnp.asarray(x))
        same(as_torch(function.buffers["norm.running_var"]), model.norm.running_var)


@pytest.mark.sweep
def test_a_failure_that_nothing_foretold_is_reported_and_a_checkpoint_mends_it(tmp_path):
    _, _, step, twin = trainings(1)
    step.save(tmp_path)
    huge = jnp.ones((HUGE, 1))
    step.compile(huge)
    executable = step._variants._latest.variants[0].program().executable
    executable.has_run, executable.planned_bytes = True, 0
    with pytest.raises(BridgeError, match=r"out of memory.*is gone: restore a checkpoint"):
        for _ in range(runner.MOST_IN_FLIGHT + 1):
            step(huge)
    with pytest.raises(BridgeError, match="optimizer's state was deleted"):
        step(X[:, :1])
    step.restore(tmp_path)
    same(step(X[:, :1]), twin(X[:, :1]))


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": f"{2**30}\n", "memory.stat": f"anon {2**29}\nfile {2**29}\n"},
        {"memory/memory.limit_in_bytes": f"{2**30}\n", "memory/memory.stat": f"total_rss {2**29}"},
        {"memory.max": "max\n", "meminfo": f"MemAvailable: {2**18} kB\nSwapFree: {2**18} kB"},
    ],
)
def test_the_host_has_what_the_system_and_the_container_leave(files, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    two = memory.Memory(jax.devices()[:2], on_host=True)
    assert two.shortage(2**28) is None and "has 0.50 GiB free" in two.shortage(2**28 + 1)


def test_a_limit_on_the_address_space_counts_too(monkeypatch):
    monkeypatch.setattr(memory, "_free_on_host", lambda: float("inf"))
    assert "does not grant" in memory.Memory(jax.devices()[:1], on_host=True).shortage(2**60)


def test_a_kernel_that_the_compiler_refuses_names_the_way_out(monkeypatch):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in space vmem")

    fast = JittableModule(mlp())
    with monkeypatch.context() as patch, pytest.raises(BridgeError, match='kernels="xla"'):
        patch.setattr(executable, "compile_or_load", refuse)
        fast(X)
    assert fast(X).shape == (8, 3)
