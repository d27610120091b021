"""Each pass does what it is for, and changes no result."""

import functools
import random

import jax
import pytest
import torch
from helpers import Lambda, agree, grads, pair, same, same_state
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.ir.graph import inputs_of, pruned
from torch_bridge.ops.channels_last import convolution
from torch_bridge.ops.linear import linear
from torch_bridge.ops.lowering import Lowering
from torch_bridge.passes.batch_norm import fold_batch_norm
from torch_bridge.passes.channels_last import channels_last
from torch_bridge.passes.products import prepare_products
from torch_bridge.passes.shared_heads import share_heads
from torch_bridge.passes.simplify import simplify
from torch_bridge.passes.used_rows import keep_used_rows
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, trace
from torch_bridge.state.convert import host_copy, to_torch
from torch_bridge.targets import TARGETS
from torch_bridge.xla.status import Status

aten = torch.ops.aten


@torch.no_grad()
def operators_after(transform, model, *args):
    """Run `transform(graph, weights)` alone, compare with eager, and list what it leaves."""
    call = Call(JittableModule(model)._core, "forward", Arguments(args, {}))
    graph = simplify(trace(call).graph)
    graph = transform(graph, range(len(args), 10_000))
    with jax.enable_x64():
        inputs = {
            n: host_copy(call.tensor(n)) for n in (x.meta["source"] for x in inputs_of(graph))
        }
        (result,) = jax.jit(lambda x: Lowering(TARGETS["cpu"]).run(graph, x, Status()))(inputs)
        same(to_torch(result), model(*args))
    return [node.target for node in graph.nodes if node.op == "call_function"]


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 2)
    return model.eval()


def block():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return with_statistics(nn.Sequential(*layers, nn.Conv2d(8, 4, 1), nn.GroupNorm(2, 4)))


def projections():
    layers = {name: nn.Linear(128, 128) for name in "qkv"}
    return Lambda(lambda m, x: m.q(x) * m.k(x) + m.v(x), **layers)


def test_equal_work_is_done_once():
    model = Lambda(lambda m, x: x.sin().clone().view(2, 3).view(6) + x.sin())
    found = operators_after(lambda graph, _: graph, model, torch.randn(6))
    assert found == [aten.sin.default, aten.add.Tensor]


def test_batch_norm_folds_into_its_convolution():
    found = operators_after(fold_batch_norm, block(), torch.randn(2, 3, 8, 8))
    assert aten.native_batch_norm.default not in found


def test_channels_stay_last_between_convolutions():
    run = functools.partial(channels_last, target=TARGETS["cpu"].within_xla())
    found = operators_after(run, block()[::2], torch.randn(2, 3, 16, 16))
    between = found[found.index(convolution) + 1 :]
    assert between.count(linear) == 1
    assert between.count(aten.permute.default) <= 2  # The second kernel, and the result.


def test_products_of_one_input_are_joined():
    run = functools.partial(prepare_products, target=TARGETS["cpu"].within_xla())
    assert operators_after(run, projections(), torch.randn(4, 128)).count(linear) == 1


@pytest.mark.parametrize(("axis", "shared"), [(2, True), (1, False)])
def test_repeated_heads_are_not_copied(axis, shared):
    def body(m, query, key):
        key = key.unsqueeze(axis).expand(2, 3, 3, 5, 4).reshape(2, 9, 5, 4)
        return nn.functional.scaled_dot_product_attention(
            query, key, key, query[0, 0, :, :1].expand(2, 5)
        )

    inputs = torch.randn(2, 9, 2, 4), torch.randn(2, 3, 5, 4)
    found = operators_after(lambda graph, _: pruned(share_heads(graph)), Lambda(body), *inputs)
    assert found.count(aten.expand.default) == (1 if shared else 2)


def test_a_classifier_computes_one_token_of_its_last_layer():
    def body(m, x):
        heads = [part(x).view(2, 9, 4, 8).transpose(1, 2) for part in (m.q, m.k, m.k)]
        seen = nn.functional.scaled_dot_product_attention(*heads, m.mask)
        return m.norm(x + m.out(seen.transpose(1, 2).reshape(2, 9, 32)).relu())[:, 3]

    layers = {name: nn.Linear(32, 32) for name in ("q", "k", "out")}
    model = Lambda(body, norm=nn.LayerNorm(32), mask=torch.randn(9, 9), **layers)
    rows = []

    def transform(graph, _):
        graph = keep_used_rows(graph)
        rows.extend(n.meta["spec"].shape[0] for n in graph.nodes if n.target == aten.addmm.default)
        return graph

    operators_after(transform, model, torch.randn(2, 9, 32))
    assert rows == [2, 18, 2]


STEPS = [
    lambda x, r: x.transpose(r.randrange(x.ndim), -1),
    lambda x, r: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda x, r: x.reshape(r.choice([(-1, 2), (2, -1), (2, -1, 2), (1, 2, -1)])),
    lambda x, r: x * torch.arange(x.shape[-1]).cos(),
    lambda x, r: x.sin() + x,
    lambda x, r: x - x.mean(r.randrange(x.ndim), keepdim=True).exp(),
    lambda x, r: x @ torch.arange(x.shape[-1] * 4).sin().view(-1, 4),
    lambda x, r: nn.functional.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, r: nn.functional.scaled_dot_product_attention(
        x, x.cos(), x, is_causal=r.random() < 0.3
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_chains_under_random_subscripts(seed):
    def body(m, start):
        r, results = random.Random(seed), []
        for number in range(8):
            x = start + number
            for step in r.choices(STEPS, k=4):
                x = step(x, r)
            axis = r.randrange(x.ndim)
            at = r.randrange(x.shape[axis])
            part = x.narrow(axis, at, r.randint(1, x.shape[axis] - at))
            results.append((part if number % 2 else x.select(axis, -at)).flatten())
        return torch.cat(results)

    operators_after(lambda graph, _: keep_used_rows(graph), Lambda(body), torch.randn(2, 6, 4))


@pytest.mark.parametrize(("build", "shape"), [(block, (2, 3, 8, 8)), (projections, (4, 128))])
def test_prepared_weights_follow_edits_and_leave_state_and_gradients_alone(build, shape):
    fast, reference = pair(build())
    x = torch.randn(shape)
    for _ in range(2):
        agree(fast, reference, x).square().sum().backward()
        reference(x).square().sum().backward()
        same(grads(fast), grads(reference), atol=1e-3)
        same_state(fast, reference)
        assert all(fast.params[name].shape == p.shape for name, p in reference.named_parameters())
        for module in (fast, reference):
            for tensor in module.state_dict().values():
                tensor.data.add_(0.25 if tensor.is_floating_point() else 0)
    assert fast.stats.traces == 1


@pytest.mark.parametrize("rows", [1, 2, 7, 16, 40, 64, 130])
@pytest.mark.parametrize("stored", ["rows", "columns"])
@torch.no_grad()
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_every_form_of_a_product(rows, stored, kernels):
    def body(m, x):
        return m.layer(x) if stored == "rows" else torch.addmm(m.layer.bias, x, m.layer.weight)

    agree(*pair(Lambda(body, layer=nn.Linear(256, 256)), kernels=kernels), torch.randn(rows, 256))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(32, 32, 3, padding=1),
        lambda: nn.Conv2d(32, 8, (3, 2), padding=(2, 1), dilation=2, bias=False),
        lambda: nn.Conv2d(32, 16, (3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
        lambda: nn.Conv2d(32, 64, 1, stride=2, bias=False),
        lambda: nn.Conv2d(32, 32, 3, padding=1, groups=32),
        lambda: nn.Conv2d(32, 32, 5, stride=2, padding=1, groups=32),
        lambda: nn.Conv2d(32, 64, 3, groups=32),
        lambda: nn.Conv2d(32, 32, 3, groups=4),
        lambda: nn.Conv2d(32, 8, 4, stride=4),
        lambda: nn.ConvTranspose2d(32, 32, 3, stride=2, padding=2, groups=32),
        lambda: nn.ConvTranspose2d(32, 8, 3, padding=3),
    ],
)
@pytest.mark.parametrize("shape", [(3, 32, 9, 11), (1, 32, 5, 6)])
@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_every_form_of_a_convolution(layer, shape, kernels):
    fast, reference = pair(layer(), kernels=kernels)
    x = torch.randn(shape)
    with torch.no_grad():
        agree(fast.eval(), reference, x)
    for module in (fast.train(), reference):
        module(x).square().mean().backward()
    same(grads(fast), grads(reference))


def test_a_write_into_a_copy_of_overlapping_weights_is_prepared_rightly():
    def body(self):
        frames = (self.weight + 1).unfold(0, 2, 1).clone()
        band = frames.diagonal(1, 2, 1)
        band[1:] = band[:-1].clone()
        return frames

    with torch.no_grad():
        agree(*pair(Lambda(body, weight=nn.Parameter(torch.randn(4, 4)))))
