import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, same
from kernel_cases import agree_with_gradients
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule, register_rule
from torch_bridge.ops import registry

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _rules_restored():
    import torch_bridge.extension.jax_op  # noqa: F401  (Its rule has to outlive the test.)

    before = dict(registry._RULES)
    yield
    for operator in registry.REPLACED:
        del registry._RULES[operator, None]
    registry._RULES.update(before)
    registry.REPLACED.clear()


@torch.library.custom_op("rule_tests::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * factor)


scale.register_fake(lambda x, factor=2.0: torch.empty_like(x))
scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def test_a_rule_takes_a_library_operator_off_the_host():
    module, x = Lambda(lambda self, x: scale(x, 3.0)), torch.randn(3)
    wrapped = JittableModule(module)
    with pytest.warns(BridgeWarning, match="register_rule"):
        wrapped(x)
    register_rule(scale, lambda x, factor: x * factor)
    assert "callback" not in wrapped.lower(x).as_text()
    agree_with_gradients(module, x.requires_grad_())


@pytest.mark.parametrize(
    "name", [aten.sin, aten.sin.default, torch.sin, "sin", "aten::sin", "aten.sin.default"]
)
def test_a_built_in_rule_is_replaced_from_the_next_call(name):
    wrapped, x = JittableModule(Lambda(lambda self, x: x.sin() + x.clone().sin_())), torch.ones(3)
    same(wrapped(x), 2 * x.sin())
    assert register_rule(name)(jnp.cos) is jnp.cos
    same(wrapped(x), 2 * x.cos())


@pytest.mark.parametrize("kernels", ["auto", "pallas"])
def test_a_rule_comes_before_kernels_and_passes(kernels):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    wrapped = JittableModule(nn.Sequential(layer, nn.ReLU()), kernels=kernels)
    with torch.no_grad():
        register_rule(aten.relu, lambda x: x.cumsum(-1))
        same(wrapped(x), layer(x).cumsum(-1))
        register_rule(aten.addmm, lambda bias, left, right: left @ right - bias)
        same(wrapped(x), (layer(x) - 2 * layer.bias).cumsum(-1))


def test_a_composite_operator_gets_the_gradient_of_its_rule():
    layer, x = nn.Bilinear(3, 3, 2), torch.randn(4, 3, requires_grad=True)
    before = layer(x, x)
    register_rule(aten.bilinear, lambda a, b, w, bias: 2 * jnp.einsum("ni,oij,nj->no", a, w, b))
    same(layer(x, x), before)
    got, want = JittableModule(layer, strict=True)(x, x), 2 * (before - layer.bias)
    same(got, want)
    same(*(torch.autograd.grad(y.sum(), [x, layer.weight]) for y in (got, want)))


def test_only_arguments_at_their_defaults_may_be_left_out():
    register_rule(aten.gelu, lambda x: jax.nn.gelu(x, approximate=False))
    wrapped, x = JittableModule(Lambda(lambda self, x, **o: F.gelu(x, **o))), torch.randn(3)
    same(wrapped(x), F.gelu(x))
    with pytest.raises(BridgeError, match=r"rule for aten\.gelu.*approximate"):
        wrapped(x, approximate="tanh")


def test_a_wrong_shape_is_refused_and_the_rule_can_be_mended():
    wrapped, x = JittableModule(Lambda(lambda self, x: x.cos())), torch.randn(3)
    register_rule(aten.cos, lambda x: x[1:])
    with pytest.raises(BridgeError, match=r"\(2,\).*PyTorch gives \[\(3,\)"):
        wrapped(x)
    register_rule(aten.cos, jnp.cos)
    same(wrapped(x), x.cos())


@pytest.mark.parametrize(
    "operator", ["mylib::absent", aten.add_.Tensor, aten.reshape, print, 3, ""]
)
def test_what_cannot_have_a_rule_is_refused(operator):
    with pytest.raises(BridgeError, match="operator"):
        register_rule(operator, jnp.sin)
