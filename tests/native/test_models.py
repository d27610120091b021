"""The kernels under the wrapper, against eager PyTorch."""

import concurrent.futures
import copy
import subprocess
import sys

import jax
import optax
import pytest
import torch
from native_cases import heads_in
from torch import nn

import torch_bridge as tb
from torch_bridge import native


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.SiLU(),
        nn.Conv2d(64, 64, 3, 2, 1, groups=64), nn.Conv2d(64, 20, 1), nn.GroupNorm(4, 20),
        nn.ConvTranspose2d(20, 12, 3, 2, 1, groups=2), nn.Tanh(), nn.Conv2d(12, 8, 3, dilation=2),
    )  # fmt: skip
    return model, torch.randn(2, 3, 18, 15)


def transformer():
    layer = nn.TransformerEncoderLayer(40, 2, 72, 0.0, "gelu", batch_first=True)
    return layer, torch.randn(2, 19, 40)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(9, 24, bidirectional=True), nn.GRU(48, 20)

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


MODELS = [convolutional, transformer, lambda: (Recurrent(), torch.randn(5, 3, 9))]


def loss_of(model, x):
    return model(x).sin().mean()


@pytest.mark.parametrize("make", MODELS, ids=["convolutional", "transformer", "recurrent"])
def test_values_and_gradients(make):
    model, x = make()
    fast = tb.JittableModule(model.eval())
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
        assert heads_in(fast.lower(x))
    inputs = [x.requires_grad_(), *model.train().parameters()]
    got, want = (torch.autograd.grad(loss_of(one, x), inputs) for one in (fast, model))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-6)


class WithLoss(nn.Module):
    def __init__(self, pools):
        super().__init__()
        self.body, self.pools = convolutional()[0], pools

    def forward(self, x):
        features = self.body(x)
        features = features.mean((2, 3)) if self.pools else features
        return features, features.sin().mean()


@pytest.mark.parametrize("pools", [True, False])
def test_a_hook_on_a_result_reaches_the_convolutions_before_it(pools):
    model, x = WithLoss(pools), convolutional()[1]

    def gradients(one):
        features, loss = one(x)
        features.register_hook(lambda gradient: gradient.flip(1) * 3)
        return torch.autograd.grad(loss + features.square().mean(), list(model.parameters()))

    torch.testing.assert_close(
        gradients(tb.JittableModule(model)), gradients(model), rtol=1e-3, atol=1e-5
    )


def test_images_go_from_forward_to_backward_with_their_channels_last(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 4, 3))
    tb.JittableModule(model, dump_passes=tmp_path)(torch.randn(2, 3, 9, 8)).sum().backward()
    lines = max(tmp_path.glob("*/00-*")).read_text().splitlines()
    assert {"(2, 7, 6, 16)" in line for line in lines if "'residual'" in line} == {True}


def test_an_optimizer_writes_its_state_in_place():
    model, x = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 512)), torch.randn(4, 64)
    twin = copy.deepcopy(model)
    fast, optimizer = tb.JittableModule(model), torch.optim.Adam(twin.parameters(), 1e-2, eps=1e-4)
    step = fast.train_step(loss_of, optax.adam(1e-2, eps=1e-4))
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of(twin, x)).backward()
        optimizer.step()
        torch.testing.assert_close(step(x), loss.detach())
    torch.testing.assert_close(fast.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    lines = step.compile(x).as_text().splitlines()
    assert any(line.count("f32[512,512]{1,0}") >= 6 and "{2}: (" in line for line in lines)
    assert not any("= f32[512,512]{1,0} copy(" in line for line in lines)


def test_a_prepared_kernel_follows_its_weight(no_grad):
    model, x = nn.Conv2d(5, 64, 3), torch.randn(1, 5, 9, 9)
    fast = tb.JittableModule(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
        model.weight.mul_(-2)


def test_the_maximum_of_a_value_that_xla_computes_equals_it(no_grad):
    class Peaks(nn.Module):
        def forward(self, a, b):
            x = a.sin() * b + b.cos() * a
            return (x == x.amax(-1, keepdim=True)).sum(-1)

    assert tb.JittableModule(Peaks())(torch.randn(300, 50), torch.randn(300, 50)).min() == 1


def test_threads_that_call_at_once_get_their_own_results():
    layers = [nn.Sequential(nn.Linear(96, n), nn.ReLU(), nn.Linear(n, 70)) for n in (50, 130, 200)]

    @torch.no_grad()
    def work(model):
        fast, x = tb.JittableModule(model), torch.randn(33, 96)
        torch.testing.assert_close(first := fast(x), model(x))
        return all(torch.equal(fast(x), first) for _ in range(300))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, layers))


def test_what_xla_has_to_see_through_has_no_kernel(no_grad, tmp_path):
    model, x = transformer()
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    for options in ({"kernels": "xla"}, {"mesh": mesh}):
        assert not heads_in(tb.JittableModule(model.eval(), **options).lower(x))
    apply, params, buffers = tb.to_jax(model)
    assert not heads_in(jax.jit(apply).lower(params, buffers, x.numpy()))
    tb.JittableModule(model).export(tmp_path / "export", (x,))
    assert not any(b"torch_bridge_tiles" in f.read_bytes() for f in (tmp_path / "export").iterdir())


def test_without_llvmlite_xla_does_it_all(no_grad, monkeypatch):
    monkeypatch.setattr(native, "is_available", lambda: False)
    model, x = convolutional()
    fast = tb.JittableModule(model.eval())
    torch.testing.assert_close(fast(x), model(x))
    assert not heads_in(fast.lower(x))


@pytest.mark.slow
def test_a_program_from_the_disk_cache_finds_its_kernels(tmp_path):
    script = """if True:
        import sys, torch, torch_bridge
        torch.set_grad_enabled(False)
        model, x = torch.nn.Linear(200, 300), torch.randn(50, 200)
        fast = torch_bridge.JittableModule(model, cache_dir=sys.argv[1])
        torch.testing.assert_close(fast(x), model(x))
        print(fast.stats.disk_hits, "torch_bridge_tiles" in fast.lower(x).as_text())
    """
    runs = [subprocess.check_output([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"0", b"True"], [b"1", b"True"]]
