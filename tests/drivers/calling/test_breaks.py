"""A step that only Python can do costs only that step."""

import copy
import gc
import io
import logging
import random
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import (
    Lambda,
    agree,
    grads,
    needs_torchscript,
    pair,
    products_in_torch,
    same,
    same_state,
)
from quantised import steps_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge import BridgeError, BridgeWarning, JittableModule

pytestmark = pytest.mark.filterwarnings("ignore:.*has a break:torch_bridge.BridgeWarning")
slow = pytest.mark.slow


def peek(x):
    return x.detach().numpy()


def sorted_rows(x):
    return x[torch.from_numpy(peek(x).sum(1).argsort())]


def around(step, **members):
    """A layer, `step(self, x)` and another layer."""
    first, second = nn.Linear(4, 4), nn.Linear(4, 3)
    body = lambda self, x: self.second(step(self, self.first(x)).tanh())  # noqa: E731
    return Lambda(body, first=first, second=second, **members)


def trains_alike(fast, reference, calls=2):
    for _ in range(calls):
        x, found = torch.randn(8, 4), []
        for model in (fast, reference):
            model.zero_grad()
            result = model(given := x.clone().requires_grad_())
            result.square().sum().backward()
            found.append((result, given.grad, grads(model)))
        same(*found)
        same_state(fast, reference)
    assert fast.stats.breaks >= calls and not fast.stats.eager_calls


def test_numpy_between_layers():
    fast, reference = pair(around(lambda _, x: sorted_rows(x)))
    with pytest.warns(BridgeWarning, match=r"has a break.*test_breaks.py:\d+ converts"):
        trains_alike(fast, reference)
    compiles = fast.stats.compiles
    assert not products_in_torch(lambda: fast(torch.randn(8, 4).requires_grad_()).sum().backward())
    assert (fast.stats.breaks, fast.stats.compiles) == (3, compiles)


def test_a_call_keeps_no_tensor_alive(no_grad):
    fast = JittableModule(around(lambda _, x: sorted_rows(x)))
    fast(torch.randn(8, 4))
    gc.disable()
    try:
        given = weakref.ref(x := torch.randn(8, 4))
        made = weakref.ref(fast(x))
        del x
        assert given() is made() is None
    finally:
        gc.enable()


def test_strict_refuses():
    with pytest.raises(BridgeError, match="NumPy"):
        JittableModule(around(lambda _, x: sorted_rows(x)), strict=True)(torch.ones(2, 4))


def test_a_train_step_refuses_and_names_the_way_out():
    fast = JittableModule(around(lambda _, x: sorted_rows(x)))
    with pytest.raises(BridgeError, match=r"(?s)NumPy.*backward\(\)"):
        fast.train_step(lambda model, x: model(x).sum(), optax.sgd(0.1))(torch.ones(2, 4))


def _in_a_loop(self, x):
    for _ in range(3):
        x = sorted_rows(x @ self.first.weight.T)
    return x


def _writes_through_a_view(_, x):
    left = x[:, :2]
    peek(x)
    left.mul_(2)
    peek(x)
    x += 1
    return x + left.sum()


def _writes_by_numpy(_, x):
    y = x.detach() * 2
    z = x + y
    y.numpy()[0] = 7
    return z * y


def _reuses_an_array(_, x):
    array = peek(x).copy()
    shared = torch.from_numpy(array)
    y = x.sin() + shared
    array[:] = 1
    return y * 2 + shared


def _keeps_strides(_, x):
    y = x.T * 2
    peek(y)
    y.T.view(-1)[3] = 0
    return y.T.view(-1).view(x.shape).contiguous()


def _changes_grad_mode(self, x):
    with torch.no_grad():
        scale = self.first(x).abs()
    y = x * scale
    with torch.no_grad():
        peek(y)
    return y + x


def _autocasts(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        low = self.first(x)
        assert low.dtype == torch.bfloat16
    high = self.first(x)
    with torch.autocast("cpu", torch.bfloat16):
        peek(high)
    return high + 0 * low.detach()


def _casts_without_and_with_grad(self, x):
    x = sorted_rows(x)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        self.first(x)
    with torch.autocast("cpu", torch.float16):
        low = self.first(torch.eye(8, 4))
    with torch.autocast("cpu"):
        peek(low)
        assert torch.get_autocast_dtype("cpu") == torch.bfloat16
    return x + (low - low.detach()) / 1024


def _reshapes_a_base(_, x):
    y = x * 2
    row = y[0]
    y.unsqueeze_(0)
    return sorted_rows(y[0] + row)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(peek(x)))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(np.cos(peek(*ctx.saved_tensors)))


def _hooks(self, x):
    y = self.first(x)
    z = y.sin() + x
    peek(x)
    y.register_hook(lambda gradient: gradient * 3)
    return z + y


def _inner_gradient(self, x):
    energy = self.first(x).tanh().sum()
    peek(energy)
    return torch.autograd.grad(energy, x, create_graph=True)[0] + x


def _in_a_thread(self, x):
    peek(x)
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda y: float(peek(y).max()), self.first(x)).result()


def _seeds(_, x):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return F.dropout(x @ torch.randn(4, 4), 0.5)


def _sparse(self, x):
    return torch.sparse.mm(torch.eye(8).flip(0).to_sparse(), x)


def _legacy(self, x):
    return x + torch.autograd.Variable(self.first(sorted_rows(x)))


def _counts(self, x):
    self.count = self.count + x.detach().mean()
    return sorted_rows(self.norm(x)) + self.count


STEPS = [
    _in_a_loop, _writes_through_a_view, _writes_by_numpy, _reuses_an_array, _keeps_strides,
    _changes_grad_mode, _autocasts, _hooks, _inner_gradient, _in_a_thread, _seeds, _sparse, _legacy,
    _counts, _casts_without_and_with_grad, _reshapes_a_base,
]  # fmt: skip
STEPS = {step.__name__[1:]: step for step in STEPS} | {
    "function": lambda _, x: InNumpy.apply(x),
    "own_generator": lambda self, x: x + torch.randn(8, 4, generator=self.generator),
    "vmap": lambda self, x: torch.vmap(torch.outer)(self.first(sorted_rows(x)), x).sum(1),
    "checkpoint": lambda self, x: checkpoint(self.first, sorted_rows(x) * 2, use_reentrant=False),
    "list": lambda _, x: x[peek(x)[:, 0].argsort().tolist()],
    "parts": lambda _, x: torch.stack([row * float(peek(row)[0]) for row in x.unbind()]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("function", "counts") else slow) for n in STEPS]
)
def test_values_gradients_and_state(name):
    model = around(STEPS[name], norm=nn.BatchNorm1d(4), generator=torch.Generator())
    model.register_buffer("count", torch.zeros(()))
    trains_alike(*pair(model))


@pytest.mark.filterwarnings("ignore:.*out of sight:torch_bridge.BridgeWarning")
def test_a_function_that_c_code_applies_has_its_gradient():
    fast, reference = pair(around(lambda _, x: next(map(InNumpy.apply, [x]))))
    for model in (fast, reference):
        model(torch.ones(8, 4)).sum().backward()
    same(grads(fast), grads(reference))


@slow
@pytest.mark.parametrize("kind", ["numpy", "legacy numpy", "python"])
def test_a_generator_of_the_models_own(kind):
    own = {"numpy": np.random.default_rng, "legacy numpy": np.random.RandomState}
    generator = own.get(kind, random.Random)(0)
    fast, reference = pair(around(lambda self, x: x * self.own.random(), own=generator))
    trains_alike(fast, reference, calls=6)
    assert fast.stats.compiles <= 6


@slow
def test_prints_logs_files_and_clocks_happen_on_each_call(capsys, caplog):
    stream = io.StringIO()

    def report(_, x):
        print(x[0])
        logging.getLogger("model").warning(f"{x.mean():.4f}")
        stream.write(f"{time.time()}\n")
        return x

    fast, reference = pair(around(report))
    for x in torch.randn(3, 2, 4):
        with torch.no_grad():
            agree(fast, reference, x)
        ours, theirs = capsys.readouterr().out.splitlines()
        assert ours == theirs and caplog.messages[-1] == caplog.messages[-2]
    assert stream.getvalue().count("\n") == 6 and fast.stats.eager_calls == 0


def _may_fail(self, x, index):
    self.calls += 1
    x.mul_(2)
    self.last = y = sorted_rows(self.norm(x))
    return (y @ y.T)[index]


def test_a_failure_after_a_break_changes_nothing():
    model = Lambda(_may_fail, norm=nn.BatchNorm1d(4), calls=0, last=None)
    (fast, reference), x = pair(model), torch.ones(8, 4)
    line = _may_fail.__code__.co_firstlineno + 4
    with torch.no_grad(), pytest.raises(IndexError, match=f"test_breaks.py:{line}"):
        fast(x, torch.tensor([8]))
    assert (model.calls, model.last) == (0, None)
    same(x, torch.ones(8, 4)), same_state(fast, reference)
    with torch.no_grad():
        agree(fast, reference, torch.randn(8, 4), torch.tensor([7]))
    same(model.last, reference.last), same_state(fast, reference)
    assert sys.gettrace() is None or sys.getprofile() is None


@slow
@pytest.mark.parametrize("sharding", [None, "fsdp", "auto"])
def test_on_a_mesh(sharding):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    fast, reference = pair(around(_in_a_loop), mesh=mesh, sharding=sharding)
    trains_alike(fast, reference)
    assert not products_in_torch(lambda: fast(torch.randn(8, 4).requires_grad_()))


@slow
def test_weights_that_are_only_on_the_devices(no_grad):
    def step(self, x):
        return sorted_rows(x).to(self.first.weight.device) * float(peek(self.first.bias)[0])

    reference = around(step)
    fast = JittableModule(model := copy.deepcopy(reference).to("meta"))
    fast.params = {name: peek(weight) for name, weight in reference.named_parameters()}
    agree(fast, reference, torch.randn(8, 4))
    assert model.first.weight.is_meta


@slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sizes_and_numbers_that_vary_need_few_programs(mode):
    def step(_, x):
        return (x * float(peek(x).std())).reshape(len(x), 2, 2).flatten(1)

    fast, reference = pair(around(step))
    with mode():
        for size in range(17, 33):
            agree(fast, reference, torch.randn(size, 4))
    assert fast.stats.compiles <= 8 and not fast.stats.eager_calls


@slow
def test_quantised_weights_stay_in_the_programs(no_grad):
    def step(self, x):
        y = self.first(sorted_rows(x))
        self.first.weight.scale.mul_(1.5)
        return self.first(y)

    model = around(step)
    for layer in (model.first, model.second):
        layer.weight = nn.Parameter(steps_of(layer.weight), requires_grad=False)
    (fast, reference), x = pair(model), torch.randn(8, 4)
    agree(fast, reference, x), agree(fast, reference, x)
    assert not products_in_torch(lambda: fast(x)) and not fast.stats.eager_calls


@slow
def test_arrays_of_jax(no_grad):
    (fast, reference), x = pair(around(lambda _, x: sorted_rows(x))), torch.randn(8, 4)
    same(torch.from_dlpack(fast(jax.numpy.asarray(x.numpy()))), reference(x))


def _hooks_a_view_that_was_read(self, x):
    view = self.norm(x).view(-1)
    y = view.sin()
    peek(y)
    view.register_hook(lambda gradient: gradient * 2)
    return y.view(x.shape)


def _calls_torchscript(self, x):
    return self.scripted[0](self.norm(sorted_rows(x)))


def _exports_in_cpp(self, x):
    capsule = torch.utils.dlpack.to_dlpack(self.norm(sorted_rows(x)).detach())
    return x * torch.from_dlpack(capsule)


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "step",
    [
        _hooks_a_view_that_was_read,
        pytest.param(_calls_torchscript, marks=needs_torchscript),
        _exports_in_cpp,
    ],
)
def test_what_waiting_tensors_cannot_serve_runs_eagerly(step):
    scripted = torch.jit.trace(torch.sin, torch.ones(8, 4)) if step is _calls_torchscript else None
    build = lambda: around(step, norm=nn.BatchNorm1d(4), scripted=[scripted])  # noqa: E731
    model, reference = build(), build()
    reference.load_state_dict(model.state_dict())
    fast = JittableModule(model)
    with pytest.warns(BridgeWarning, match="runs in eager PyTorch"):
        for x in torch.randn(2, 8, 4):
            agree(fast, reference, x).sum().backward()
    same_state(fast, reference)
    assert fast.stats.eager_calls == 2


_MOVES = [
    lambda a, b, w: a @ w, lambda a, b, w: a + b, lambda a, b, w: a.T, lambda a, b, w: a.detach(),
    lambda a, b, w: a.view_as(b), lambda a, b, w: a.contiguous(), lambda a, b, w: a.add_(1),
    lambda a, b, w: (a[1].mul_(2), a)[1], lambda a, b, w: a.reshape(-1).view(4, 4),
    lambda a, b, w: a.copy_(b * 2), lambda a, b, w: (peek(b), a)[1],
    lambda a, b, w: (peek(a).__imul__(-1), b)[1], lambda a, b, w: a * float(peek(b).sum() > 0),
    lambda a, b, w: torch.from_numpy(peek(a)),
]  # fmt: skip


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in range(1, 20))])
def test_random_programs_of_views_writes_and_numpy(seed, no_grad):
    def body(self, x):
        choose, values = random.Random(seed), [x, x @ self.weight]
        peek(values[1])
        for _ in range(16):
            values.append(choose.choice(_MOVES)(*choose.choices(values, k=2), self.weight))
        return [value + 0 for value in values]

    fast, reference = pair(Lambda(body, weight=nn.Parameter(torch.randn(4, 4) / 2)))
    x = torch.randn(4, 4)
    same(fast(ours := x.clone()), reference(x))
    same(ours, x)


@slow
def test_a_detector_whose_loss_calls_scipys_matcher():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1, num_queries=5,
        encoder_ffn_dim=16, decoder_ffn_dim=16, encoder_attention_heads=2, init_std=0.3,
        decoder_attention_heads=2, dropout=0, num_labels=3,
    )  # fmt: skip
    fast, reference = pair(hf.DetrForObjectDetection(config).train())

    def step(model, images, labels):
        model.zero_grad()
        loss = model(images, labels=labels).loss
        loss.backward()
        return loss, grads(model)

    for counts in ((2, 3), (1, 4), (3, 1)):
        labels = [
            {"class_labels": torch.randint(3, (n,)), "boxes": torch.rand(n, 4) / 4 + 0.25}
            for n in counts
        ]
        images = torch.randn(2, 3, 16, 16)
        same(step(fast, images, labels), step(reference, images, labels), rtol=1e-3, atol=1e-4)
    assert not products_in_torch(lambda: step(fast, images, labels))
    assert fast.stats.breaks and not fast.stats.eager_calls
