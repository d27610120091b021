"""A `torch.optim` loop on a device that shares no memory with torch."""

import copy
import functools
import io
import pickle

import jax
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import Lambda, same, same_state
from hypothesis import given, settings
from hypothesis import strategies as st
from other_targets import crossings, with_its_own_memory
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, AdamW

import torch_bridge as tb

slow = pytest.mark.slow
BATCH = 2 * 4 * (2 * 8 + 2 * 16)  # The bytes of an input and a result, once for each pass.


@pytest.fixture(autouse=True)
def _apart():
    with with_its_own_memory():
        yield


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 16))


class Run:
    """A model with its optimizer, which `prepare` compiles or leaves eager."""

    def __init__(self, prepare=lambda m: m, optimizer=None, build=network):
        self.original = build()
        self.model = prepare(self.original)
        weights = list(self.model.parameters())
        groups = [{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.02}]
        self.optimizer = (optimizer or functools.partial(AdamW, fused=True))(groups, lr=0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.data = torch.Generator().manual_seed(1)
        self.weight = weights[0]

    def loss(self):
        x = torch.randn(2, 8, generator=self.data).to(self.weight.dtype)
        return self.model(x).float().square().sum()

    def step(self, parts=1):
        self.optimizer.zero_grad()
        for _ in range(parts):
            (loss := self.loss()).backward()
        self.norm = clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()

    def steps(self, count, **options):
        return [self.step(**options) for _ in range(count)]


def runs(steps=2, prepare=tb.jit, **options):
    got, want = Run(prepare, **options), Run(**options)
    same(got.steps(steps), want.steps(steps))
    return got, want


def agree(got, want, **tolerances):
    same(got.steps(2), want.steps(2), **tolerances)
    same(dict(got.original.state_dict()), dict(want.original.state_dict()), **tolerances)
    states = (copy.deepcopy(run.optimizer.state_dict()["state"]) for run in (got, want))
    same(*states, **tolerances)


def stays(run, parts=1):
    stats = tb.wrapper_of(run.model).stats
    compiles = stats.compiles
    with crossings() as sizes:
        run.steps(3, parts=parts)
    assert sum(sizes) == 3 * parts * BATCH and stats.compiles == compiles, sizes


OPTIMIZERS = {
    "AdamW fused": (AdamW, {"fused": True}),
    "AdamW": (AdamW, {}),
    "AdamW foreach": (AdamW, {"foreach": True, "amsgrad": True}),
    "Adam": (Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    "Adam fused": (Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "fused": True}),
    "SGD": (SGD, {}),
    "SGD momentum": (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "SGD foreach": (SGD, {"momentum": 0.9, "dampening": 0.5, "foreach": True}),
    "SGD fused": (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "fused": True}),
    "SGD fused, damped": (
        SGD,
        {"momentum": 0.9, "dampening": 0.5, "maximize": True, "fused": True},
    ),
    "RMSprop": (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "Adamax": (torch.optim.Adamax, {}),
}


@pytest.mark.parametrize(
    "name", [n if n == "AdamW fused" else pytest.param(n, marks=slow) for n in OPTIMIZERS]
)
def test_an_optimizer_gives_eagers_steps_and_only_the_batch_crosses(name):
    kind, options = OPTIMIZERS[name]
    got, want = runs(3, optimizer=functools.partial(kind, **options))
    stays(got)
    want.steps(3)
    assert got.norm.item() == pytest.approx(want.norm.item(), rel=1e-4)
    agree(got, want)


@slow
@pytest.mark.parametrize("name", ["Adafactor", "Adagrad", "NAdam", "RAdam", "Rprop", "ASGD"])
def test_any_other_optimizer_gives_eagers_steps(name):
    agree(*runs(4, optimizer=getattr(torch.optim, name)))


@slow
def test_a_wrapper_keeps_plain_gradients_until_it_sees_a_loop():
    got, want = Run(tb.JittableModule), Run()
    for run in (got, want):
        run.loss().backward()
        run.loss().backward()
    same(got.weight.grad, want.weight.grad)
    same(got.steps(4), want.steps(4))
    stays(got)
    want.steps(3)
    agree(got, want)
    got.model.write_back()
    assert type(got.weight) is nn.Parameter and type(got.weight.grad) is torch.Tensor
    agree(got, want)


@slow
def test_accumulation_stays_on_the_device():
    got, want = Run(tb.jit), Run()
    same(got.steps(3, parts=3), want.steps(3, parts=3))
    stays(got, parts=3)
    want.steps(3, parts=3)
    agree(got, want)


@slow
def test_the_old_state_is_donated():
    got, _ = runs(3)
    before = tb.wrapper_of(got.model).params["0.weight"]
    got.steps(2)
    assert before.is_deleted()


@slow
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_a_scaler(fused):
    def train(run):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, backoff_factor=2.0**-5)
        for count in range(6):
            with crossings() as sizes:
                run.optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = run.loss()
                scaler.scale(loss).backward()
                scaler.step(run.optimizer)
                scaler.update()
            assert count < 4 or sum(sizes) < BATCH + 64
        return scaler.get_scale(), dict(run.model.state_dict())

    optimizer = functools.partial(SGD, fused=fused)
    got, want = train(Run(tb.jit, optimizer)), train(Run(optimizer=optimizer))
    assert want[0] < 2.0**18  # A step has been left out.
    same(got, want, rtol=4e-3, atol=1e-3)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("fused", [False, True])
def test_other_dtypes(dtype, fused):
    options = {
        "build": lambda: network().to(dtype),
        "optimizer": functools.partial(AdamW, fused=fused),
    }
    got, want = Run(tb.jit, **options), Run(**options)
    got.steps(3), want.steps(3)
    stats = tb.wrapper_of(got.model).stats
    compiles = stats.compiles
    got.steps(2), want.steps(2)
    assert stats.compiles == compiles
    same_state(got.model, want.model)


def _saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def _through_data(tensor):
    other = torch.empty(0)
    other.data = tensor.cpu().detach().data[:]
    return other


READERS = [
    lambda x: x.detach().numpy().tolist(), lambda x: x.tolist(), lambda x: x.data[:], _saved,
    copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x[0], lambda x: x.T @ x,
    lambda x: torch.asarray(x, copy=True, requires_grad=False)[:], lambda x: x.sum().item(),
    lambda x: torch.as_tensor(x, dtype=torch.float64)[:].float(),
    lambda x: np.array(x.detach()).tolist(),
    lambda x: torch.from_dlpack(x.detach()), lambda x: torch.zeros(x.shape).copy_(x), _through_data,
    lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    lambda x: float(f"{x.detach().norm():.6f}"), lambda x: repr(x)[:8],
    lambda x: tb.JittableModule(nn.Tanh())(x),
]  # fmt: skip


def _as_tensor(value):
    return value if isinstance(value, (torch.Tensor, str)) else torch.tensor(value)


@slow
@pytest.mark.parametrize("kind", ["weight", "gradient", "state"])
def test_every_way_to_read_gives_current_values(kind):
    got, want = runs()
    pick = {
        "weight": lambda run: run.weight,
        "gradient": lambda run: run.weight.grad,
        "state": lambda run: run.optimizer.state[run.weight]["exp_avg"],
    }[kind]
    for read in READERS:
        same(got.step(), want.step())
        same(*(_as_tensor(read(pick(run))) for run in (got, want)))


def _assign_data(run):
    run.weight.data = run.weight.data * 0.5 - run.weight.grad


def _assign_gradient(run):
    run.weight.grad = run.weight.grad * 2
    run.optimizer.step()


def _resume(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def _regularised(run):
    (run.weight.square().sum() + run.loss() + run.loss()).backward()
    run.optimizer.step()


ACTS = {
    "step": Run.step,
    "accumulate": lambda run: run.step(parts=2),
    "read": lambda run: run.model.state_dict(),
    "write": lambda run: run.weight.detach().mul_(0.9),
    "clamp": torch.no_grad()(lambda run: run.weight.clamp_(-0.3, 0.3)),
    "assign data": _assign_data,
    "assign gradient": _assign_gradient,
    "load": lambda run: run.model.load_state_dict(network().state_dict()),
    "resume": _resume,
    "zero": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "backward": lambda run: run.loss().backward(),
    "clip": lambda run: clip_grad_value_(run.model.parameters(), 0.1),
    "regularise": _regularised,
    "convert": lambda run: run.model.double().float(),
    "evaluate": torch.inference_mode()(lambda run: run.loss()),
    "gradient alone": lambda run: torch.autograd.grad(run.loss(), run.weight),
}


@slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(ACTS)), min_size=4, max_size=8))
def test_any_order_of_steps_reads_and_writes(names):
    got, want = runs(1, optimizer=functools.partial(SGD, momentum=0.9))
    for name in names:
        ACTS[name](got), ACTS[name](want)
    same(got.weight.grad[:], want.weight.grad)
    agree(got, want)


@slow
@pytest.mark.parametrize("name", ["read", "resume", "load", "convert"])
def test_the_loop_returns_to_the_device(name):
    got, want = runs(optimizer=AdamW)
    ACTS[name](got), ACTS[name](want)
    same(got.steps(3), want.steps(3))
    stays(got)


@slow
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_view_that_is_kept_stays_current_with_a_warning(steps_before):
    got, want = runs(steps_before)
    views = got.weight.detach()[0], want.weight.detach()[0]
    with pytest.warns(tb.BridgeWarning, match="0.weight and its gradient cross"):
        for _ in range(3):
            same(got.step(), want.step())
            same(*views)
    del views
    got.steps(4)
    stays(got)


@slow
def test_hooks_on_weights_go_on():
    def hooked(run):
        seen = []
        run.weight.register_hook(lambda gradient: gradient * 2)
        run.weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.sum().item()))
        run.steps(3)
        return torch.tensor(seen), dict(run.model.state_dict())

    same(hooked(Run(tb.jit)), hooked(Run()))


@slow
def test_a_graph_from_before_the_first_pass_still_reaches_the_weight():
    got, want = Run(tb.jit), Run()
    for run in (got, want):
        early = run.weight.sum()
        run.loss().backward()
        early.backward()
    same(got.weight.grad[:], want.weight.grad)


@slow
def test_a_step_between_forward_and_backward_is_refused_as_in_eager():
    got, _ = runs(optimizer=SGD)
    loss = got.loss()
    got.optimizer.step()
    with pytest.raises(tb.BridgeError, match="modified by an inplace operation"):
        loss.backward()


@slow
def test_two_models_share_an_optimizer():
    def prepare(model):
        tb.jit(model[0]), tb.jit(model[2])
        return model

    agree(*runs(4, prepare))


@slow
def test_an_average_of_the_weights_and_a_copy_follow():
    def averaged(run):
        average = torch.optim.swa_utils.AveragedModel(run.model)
        for _ in range(3):
            run.step()
            average.update_parameters(run.model)
        return average(torch.ones(2, 8)), dict(average.state_dict())

    same(*map(averaged, runs()))


@slow
def test_buffers_and_channels_last():
    def build():
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 16, 2, bias=False), nn.BatchNorm2d(16)
        return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)

    got, want = runs(3, build=build, optimizer=functools.partial(SGD, momentum=0.9))
    stays(got)
    want.steps(3)
    assert got.weight.grad.stride() == got.weight.stride() == want.weight.stride()
    agree(got, want, rtol=1e-3, atol=1e-4)


@slow
def test_results_beside_a_loss_cross_only_when_read():
    def body(self, x):
        logits = self.network(x)
        return logits.square().sum(), logits

    model, reference = (Lambda(body, network=network()) for _ in range(2))
    tb.jit(model, buckets={"argument 0": {0: [8]}})
    x = torch.randn(5, 8)
    with crossings() as sizes:
        model(x)[0].backward()
        del sizes[:]
        loss, logits = model(x)
    assert sum(sizes) == 8 * 8 * 4 + 4
    model.zero_grad()
    expected = reference(x)
    same(logits[:], expected[1])
    (loss + F.log_softmax(logits, 1)[:, 0].sum()).backward()
    (expected[0] + F.log_softmax(expected[1], 1)[:, 0].sum()).backward()
    same(model.network[0].weight.grad[:], reference.network[0].weight.grad)


@slow
def test_a_mesh_splits_the_optimizers_state_as_the_weights():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    got, want = runs(3, functools.partial(tb.jit, mesh=mesh, sharding="fsdp"))
    stays(got)
    want.steps(3)
    state = vars(got.optimizer.state[got.weight]["exp_avg"])["_torch_bridge_tie"].away.array
    assert state.addressable_shards[0].data.shape == (16, 8)
    agree(got, want)


@slow
def test_a_deleted_array_is_an_error_and_loading_mends_it():
    got, _ = runs()
    tb.wrapper_of(got.model).params["0.weight"].delete()
    with pytest.raises(tb.BridgeError, match=r"0\.weight was deleted.*Load"):
        got.loss()
    got.model.load_state_dict(network().state_dict())
    same(got.model(torch.ones(2, 8)), network()(torch.ones(2, 8)))


@slow
def test_unjit_leaves_plain_tensors_and_a_working_optimizer():
    got, want = runs()
    tb.unjit(got.model)
    assert {type(x) for x in got.model.parameters()} == {nn.Parameter}
    agree(got, want)


@slow
def test_a_train_step_leaves_no_weight_behind():
    model, reference, x = tb.jit(network()), network(), torch.ones(2, 8)
    step = tb.wrapper_of(model).train_step(lambda m, x: m(x).sum(), optax.sgd(0.1))
    view, optimizer = model[2].bias.detach(), SGD(reference.parameters(), 0.1)
    for _ in range(3):
        step(x)
        optimizer.zero_grad()
        reference(x).sum().backward()
        optimizer.step()
        same(view, reference[2].bias)
    same_state(model, reference)
