"""A model whose tensors are on CUDA, as far as that shows without a GPU."""

import pytest
import torch
import torch.nn.functional as F
from cuda_layers import LAYERS, agree_with_gradients
from fake_cuda import CARD, cuda_autocast, shown_on_cuda
from helpers import Lambda, pair, same
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.capture import whole
from torch_bridge.drivers.calling.calls import prepare
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call
from torch_bridge.stages.key import difference

aten = torch.ops.aten
QUICK = ("lstm cell", "gru cell")


def operators(fast, *args):
    graph = prepare(fast._core, "forward", args, {}, lambda _, variant: variant.trace.graph)
    return [node.target for node in graph.nodes]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in LAYERS]
)
def test_a_layer_matches_the_cpu_with_nothing_on_the_host(name):
    build, *shapes = LAYERS[name]
    fast, reference = pair(build(), strict=True)
    with shown_on_cuda():
        agree_with_gradients(fast, reference, *map(torch.randn, shapes))


@pytest.mark.parametrize("name", ["attention", "encoder"])
def test_attention_inside_a_layer_stays_whole(name):
    build, shape = LAYERS[name]
    assert aten.scaled_dot_product_attention.default in operators(
        JittableModule(build()), torch.ones(shape)
    )
    with shown_on_cuda():
        found = operators(JittableModule(build()), torch.ones(shape))
    assert aten.scaled_dot_product_attention.default in found


def test_the_model_sees_its_devices_and_autocast_and_results_go_where_eager_puts_them(no_grad):
    def body(m, x):
        y = F.dropout(m.linear(x) + torch.arange(3, device=x.device), 0.0)
        facts = x.is_cuda, m.linear.weight.device, y.dtype
        return y.softmax(1), y.to("cpu"), torch.tensor([y[0, 0], 1.0]), facts

    fast, reference = pair(Lambda(body, linear=nn.Linear(4, 3)), strict=True)
    x = torch.randn(2, 4)
    with shown_on_cuda() as devices, cuda_autocast():
        shares, y, _, facts = fast(x)
    assert facts == (True, CARD, torch.float16) and shares.dtype == torch.float32
    assert [device.type for device in devices] == ["cuda", "cpu", "cpu"]
    same(y, reference(x)[1].half())


def test_dropout_has_the_gradient_of_its_own_mask():
    x = torch.ones(64, requires_grad=True)
    with shown_on_cuda():
        y = JittableModule(nn.Dropout(), strict=True)(x)
        y.sum().backward()
    assert set(y.tolist()) == {0, 2} and torch.equal(x.grad, y)


def test_a_recurrent_layer_under_autocast_stays_whole_in_its_kernels_dtype(monkeypatch, no_grad):
    monkeypatch.setattr(whole, "recurrent_dtypes", lambda *_: {torch.float16})
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.is_cuda)
    build, shape = LAYERS["lstm"]
    (fast, reference), x = pair(build(), strict=True), torch.randn(shape)
    with shown_on_cuda(), cuda_autocast():
        assert aten.lstm.input in operators(fast, x)
        got = fast(x)
    same(got[0], reference(x)[0].half())


@pytest.mark.parametrize(("kind", "packet"), [(nn.GRU, aten.gru), (nn.RNN, aten.rnn_tanh)])
def test_a_tiny_layer_tells_the_dtypes_under_autocast(kind, packet):
    layer, x = kind(3, 4), torch.randn(5, 2, 3)
    with torch.autocast("cpu"):
        found = whole.recurrent_dtypes(packet, [x, torch.zeros(1, 2, 4), list(layer.parameters())])
        assert found == {result.dtype for result in layer(x)} and torch.is_autocast_enabled("cpu")


def test_devices_are_part_of_the_key(monkeypatch):
    class OnCard(torch.nn.Parameter):
        device = CARD

    fast, x = JittableModule(nn.Identity()), torch.ones(2)

    def key(x):
        return Call(fast._core, "forward", Arguments((x,), {})).key

    plain = key(x)
    assert plain == key(x.numpy()) == key(x.to("meta"))
    assert "device of an argument" in difference(plain, key(OnCard(x, requires_grad=False)))
    with torch.device(CARD):
        assert difference(plain, key(x)) == "the default device changed"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert "current card" in difference(plain, key(x))
