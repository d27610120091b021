"""A signal's handler sees the state of a whole step, and leaves it whole if it raises.

Signals are raised between two lines of the library, at places spread over a whole call.
"""

import contextlib
import copy
import faulthandler
import functools
import itertools
import signal
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from every_driver import DRIVERS, Functional, Tiny
from helpers import Lambda, agree, as_torch, mlp, pair, same, same_state
from torch import nn

import torch_bridge as tb
from torch_bridge import JittableModule
from torch_bridge.signature.code import OWN
from torch_bridge.xla import signals

X = torch.arange(32.0).reshape(8, 4).sin()
NUMBERS = [signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGUSR1]


class Preempted(Exception):
    """An Exception, which code that recovers from failures could swallow."""


def leave(*_):
    raise Preempted


@pytest.fixture(autouse=True)
def _handlers_raise():
    before = {number: signal.signal(number, leave) for number in NUMBERS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def signalled(call, at, number=signal.SIGTERM, within=OWN):
    """Make the call with a signal as function number `at` starts. Gives the number of functions."""
    count = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(within) and next(count) == at:
            sys.settrace(None)
            signal.getsignal(number)(number, frame)  # raise_signal would pass this test's frame.

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(count)


def interrupted_everywhere(call, places, within=OWN):
    """Yields after each interrupted call. The first is a whole one, which counts the places."""
    total = signalled(call, None, within=within)
    assert total
    yield
    spread = range(0, total * 9 // 10, max(total // places, 1))
    for at, number in zip(spread, itertools.cycle(NUMBERS)):
        with pytest.raises(Preempted):
            signalled(call, at, number, within)
        assert [signal.getsignal(number) for number in NUMBERS] == [leave] * len(NUMBERS)
        assert not jax.enable_x64.value
        yield


def squares(model, x):
    return model(x).square().mean()


def counter():
    """It counts its calls in two buffers, in an attribute's tensor, and in its argument."""

    def forward(self, x):
        self.last = self.two.add_(2) / 2
        return x.add_(1) * self.one.add_(1)

    model = Lambda(forward, one=nn.Buffer(torch.zeros(())), two=nn.Buffer(torch.zeros(())))
    model.last = torch.zeros(())
    return model


class Training:
    """A compiled step, and an eager one that catches up with it."""

    def __init__(self):
        model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2))
        self.fast, self.reference = pair(model)
        self.step = self.fast.train_step(squares, optax.sgd(0.01, momentum=0.9))
        self.optimizer, self.count = torch.optim.SGD(self.reference.parameters(), 0.01, 0.9), 0

    def require_whole(self):
        while self.count < self.step.count:
            self.optimizer.zero_grad()
            squares(self.reference, X).backward()
            self.optimizer.step()
            self.count += 1
        same(dict(self.fast.state_dict()), dict(self.reference.state_dict()))
        for name, parameter in self.reference.named_parameters() if self.count else ():
            momentum = self.optimizer.state[parameter]["momentum_buffer"]
            same(as_torch(self.step.opt_state[0].trace[name]), momentum)


@pytest.mark.slow
def test_a_train_step_is_taken_whole_or_not_at_all():
    training = Training()
    for _ in range(2):
        training.step(X)
    for _ in interrupted_everywhere(lambda: training.step(X), 60):
        training.require_whole()


@pytest.mark.parametrize("write_back", [True, False])
def test_a_call_makes_all_of_its_changes_or_none(write_back, no_grad):
    model, x = counter(), torch.zeros(())
    fast = JittableModule(model, write_back=write_back)
    for _ in range(3):
        fast(x)
    for _ in interrupted_everywhere(lambda: fast(x), 60):
        state = fast.state_dict()
        assert state["one"] == state["two"] / 2 == model.last == x


def test_writing_back_is_whole(no_grad):
    model, x = counter(), torch.zeros(())
    fast = JittableModule(model, write_back=False)
    fast(x)
    for _ in interrupted_everywhere(fast.write_back, 30):
        assert model.one == model.two / 2
        fast(x)


def test_a_loaded_export_keeps_its_state(tmp_path):
    def forward(self, x):
        return x + self.one.add_(1) + self.two.add_(2)

    model = Lambda(forward, one=nn.Buffer(torch.zeros(())), two=nn.Buffer(torch.zeros(())))
    JittableModule(model).export(tmp_path, (X,), platforms="cpu")
    loaded, x = tb.load(tmp_path), jnp.asarray(X.numpy())
    loaded(x)
    for _ in interrupted_everywhere(lambda: loaded(x), 40):
        assert float(loaded.buffers["one"]) == float(loaded.buffers["two"]) / 2 > 0


def test_an_export_without_state_leaves_jax_in_its_mode(tmp_path):
    JittableModule(nn.ReLU()).export(tmp_path, (X,), platforms="cpu")
    loaded, x = tb.load(tmp_path), jnp.asarray(X.numpy())
    for _ in range(3):
        loaded(x)
    for _ in interrupted_everywhere(lambda: loaded(x), 100, (OWN, jax.__path__[0])):
        same(as_torch(loaded(x)), X.relu())
    assert loaded.stats.compiles == 1


def test_a_repeated_call_leaves_jax_in_its_mode(no_grad):
    (fast, reference), ids = pair(nn.Embedding(4, 2)), torch.arange(4)
    fast(ids)
    for _ in interrupted_everywhere(lambda: fast(ids), 100, (OWN, jax.__path__[0])):
        agree(fast, reference, ids)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in DRIVERS if kind is not Functional])
def test_every_driver_goes_on_after_a_signal_in_its_first_call(kind, tmp_path):
    model, ids = Tiny(), torch.tensor([[1, 2, 3]])
    kind(copy.deepcopy(model), tmp_path / "warm")(ids)
    total = signalled(lambda: kind(copy.deepcopy(model), tmp_path / "whole")(ids), None)
    for at in (total // 20, total // 5, total // 2):
        driver, reference = kind(copy.deepcopy(model), tmp_path / str(at)), copy.deepcopy(model)
        with pytest.raises(Preempted):
            signalled(functools.partial(driver, ids), at)
        for _ in range(driver.step.count if hasattr(driver, "step") else 0):
            driver.eager(reference, ids)
        same(driver(ids), driver.eager(reference, ids))
        assert not driver.stats.eager_calls


@pytest.mark.slow
def test_a_capture_ends_early_and_leaves_torch_as_it_was():
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(3)))
    (fast, reference), random = pair(model), torch.get_rng_state()
    JittableModule(copy.deepcopy(model)).lower(X)
    total = signalled(lambda: JittableModule(copy.deepcopy(model)).lower(X), None, within="")
    for at in range(total // 40, total // 4, total // 80):
        with pytest.raises(Preempted):
            signalled(lambda: fast(X), at, within="")
        assert torch.equal(torch.get_rng_state(), random) and torch.is_grad_enabled()
    assert fast.stats.compiles == 0
    agree(fast, reference, X)
    same_state(fast, reference)


def test_a_signal_in_the_users_code_inside_an_operator_waits_for_its_end():
    @torch.library.custom_op("signals::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @double.register_fake
    def _(x):
        signal.raise_signal(signal.SIGTERM)
        warnings.warn("finished", stacklevel=1)
        return torch.empty_like(x)

    with pytest.warns(UserWarning, match="finished"), pytest.raises(Preempted):
        JittableModule(Lambda(lambda self, x: double(x) + 1))(X)


def test_a_forward_that_waits_is_interrupted():
    def forward(self, x):
        while self.waits:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            assert threading.Event().wait(30), "the signal was held"
        return x + 1

    fast = JittableModule(Lambda(forward, waits=True), strict=True)
    with pytest.raises(Preempted):
        fast(X)
    fast.waits = False
    same(fast(X), X + 1)


@functools.cache
def table(size):
    return torch.arange(size).float()


def test_a_handler_that_returns_leaves_no_mark_on_a_capture():
    def forward(self, x):
        x = x + table(4)
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGUSR1)
            x = x * 2
        return x

    table.cache_clear()
    model = Lambda(forward, stops=False)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(model, "stops", True))
    fast = JittableModule(model, strict=True)
    result = fast(X)
    assert model.stops
    same(result, model(X))


def test_a_program_does_not_keep_what_a_handler_has_changed(no_grad):
    fast, reference = pair(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)))
    signal.signal(
        signal.SIGTERM, lambda *_: setattr(fast.get_submodule("1"), "negative_slope", 2.0)
    )
    signalled(lambda: fast(X), 0, within=OWN + "capture/dispatcher.py")
    assert fast.get_submodule("1").negative_slope == 2
    fast.get_submodule("1").negative_slope = 0.1
    agree(fast, reference, X)


def test_an_eager_call_is_interrupted_as_without_the_wrapper():
    def forward(self, x):
        x.numpy()
        signal.raise_signal(signal.SIGTERM)
        self.went_on = True

    model = Lambda(forward, went_on=False)
    with pytest.raises(Preempted):
        JittableModule(model)(X)
    assert not model.went_on


@pytest.mark.slow
def test_a_handler_may_save_and_return(tmp_path):
    training, saved = Training(), []

    def save(*_):
        training.require_whole()
        training.step.save(tmp_path / str(len(saved)))
        saved.append((training.step.count, copy.deepcopy(training.reference)))

    signal.signal(signal.SIGTERM, save)
    signalled(lambda: training.step(X), 20, within=OWN + "capture/dispatcher.py")
    total = signalled(lambda: training.step(X), None)
    for at in (0, total // 3, total * 2 // 3):
        signalled(lambda: training.step(X), at)
    assert [count for count, _ in saved] == [0, 2, 4, 5]
    for number, (count, reference) in enumerate(saved):
        training.step.restore(tmp_path / str(number))
        assert training.step.count == count
        same_state(training.fast, reference)


def test_each_handler_runs_although_the_first_raises():
    seen = []
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    with pytest.raises(Preempted), signals.held:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
        seen.append("whole")
    assert seen == ["whole", signal.SIGUSR1]


def test_a_handler_that_is_set_meanwhile_stays_and_can_call_the_one_before():
    with signals.held:
        before = signal.signal(signal.SIGUSR1, handler := lambda *details: before(*details))
    assert signal.getsignal(signal.SIGUSR1) is handler
    with pytest.raises(Preempted):
        signal.raise_signal(signal.SIGUSR1)


def test_a_handler_that_another_has_set_is_held_too():
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, leave))
    seen = []
    with pytest.raises(Preempted), signals.held:
        signal.raise_signal(signal.SIGINT)
        signals.give_way()
        signal.raise_signal(signal.SIGINT)
        seen.append("whole")
    assert seen and signal.getsignal(signal.SIGINT) is leave


def test_a_handler_in_c_stays(tmp_path):
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            JittableModule(mlp()).write_back()
            with pytest.raises(Preempted):
                signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "test_a_handler_in_c_stays" in (tmp_path / "stacks").read_text()


def test_waiting_for_another_threads_call_is_interrupted():
    fast, inside, done = JittableModule(mlp()), threading.Event(), threading.Event()

    def occupy():
        with fast._core.locked():
            inside.set()
            done.wait(30)

    (thread := threading.Thread(target=occupy)).start()
    inside.wait()
    with pytest.raises(Preempted):
        main = threading.main_thread().ident
        threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGTERM)).start()
        fast.write_back()
    assert thread.is_alive()
    done.set()
    thread.join()
    fast.write_back()
