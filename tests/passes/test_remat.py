"""Checkpointing and `remat=` save what they promise, and change no result."""

import optax
import pytest
import torch
from helpers import Lambda, grads, mlp, pair, same
from language_models import causal
from lean_steps import agrees_with_eager, graphs, scratch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torch_bridge import BridgeError, JittableModule
from torch_bridge.ir.graph import gate, moved, subgraphs
from torch_bridge.stages.compiler import Compiler

aten = torch.ops.aten
slow = pytest.mark.slow


class Again(torch.autograd.Function):
    """Checkpointing as libraries write it for themselves."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)
        return None, x.grad


def but_for_products():
    return create_selective_checkpoint_contexts([aten.addmm.default])


WAYS = {
    "plain": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "function": Again.apply,
    "selective": lambda b, x: checkpoint(b, x, use_reentrant=False, context_fn=but_for_products),
}


def network(way, depth, width=4):
    def forward(m, x):
        x = m.first(x)
        for block in m.blocks:
            x = x + WAYS[way](block, x)
        return x

    def block():
        layers = nn.Linear(width, 16 * width), nn.GELU(), nn.Linear(16 * width, width)
        return nn.Sequential(nn.LayerNorm(width), *layers)

    blocks = nn.ModuleList(block() for _ in range(depth))
    return Lambda(forward, first=nn.Linear(width, width), blocks=blocks)


def squares(model, x):
    return model(x).square().mean()


def count(graph, *targets):
    inner = sum(count(body, *targets) for node in graph.nodes for body in subgraphs(node))
    return inner + sum(node.target in targets for node in graph.nodes)


@pytest.mark.parametrize(
    "way", [w if w == "checkpoint" else pytest.param(w, marks=slow) for w in WAYS]
)
def test_what_the_model_repeats_is_repeated(way):
    wrapper = {"skip_passes": "products"}
    graph = agrees_with_eager(network(way, 2), squares, (torch.randn(3, 4),), wrapper)["scan"]
    assert count(graph, aten.gelu.default) == (2 if way == "plain" else 4)
    assert count(graph, aten.addmm.default) == (5 if way in ("plain", "selective") else 7)


@pytest.mark.parametrize("skipped", [(), pytest.param("scan", marks=slow)])
@pytest.mark.parametrize("way", ["checkpoint", pytest.param("reentrant", marks=slow), "remat"])
def test_memory_is_that_of_a_few_blocks(way, skipped):
    with torch.device("meta"):
        model = network("plain" if way == "remat" else way, 12, width=32)
    batch, hidden = (torch.empty(4096, 32),), 4096 * 32 * 16 * 4
    remat = way == "remat" and "blocks.*"
    # Without it, each of the twelve blocks keeps one or two such.
    assert scratch(model, squares, batch, {"skip_passes": skipped}, remat=remat) < 6 * hidden


@slow
@pytest.mark.parametrize("way", ["checkpoint", "reentrant"])
def test_backward_saves_memory_too(way, monkeypatch):
    plans, compile = [], Compiler.compile

    def noted(compiler, lowered):
        executable = compile(compiler, lowered)
        plans.append(executable.planned_bytes)
        return executable

    monkeypatch.setattr(Compiler, "compile", noted)
    (fast, reference), x = pair(network(way, 12, width=32)), torch.randn(1024, 32)
    for model in (fast, reference):
        squares(model, x).backward()
    same(grads(fast), grads(reference))
    assert max(plans) < 8 * 1024 * 32 * 16 * 4


@slow
def test_a_block_that_ends_in_a_maximum():
    """Its gradient compares the result with an input that XLA may round in another way."""

    def block(m, x):
        return (x[..., None] * m.a + x.sin()[..., None] * m.b).amax(-1)

    def make():
        return Lambda(
            block, a=nn.Parameter(torch.rand(64, 9)), b=nn.Parameter(torch.rand(64, 9) / 4)
        )

    for depth in (2, 12):
        model = nn.Sequential(nn.Linear(64, 64), *(make() for _ in range(depth))).double()
        for remat in (False, True):
            agrees_with_eager(model, squares, (torch.randn(32, 64).double(),), remat=remat)


@slow
def test_a_gradient_inside_the_loss_is_no_checkpoint():
    def penalty(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    assert not count(agrees_with_eager(mlp(), penalty, (torch.randn(3, 4),))["scan"], gate)


@slow
def test_offloading():
    model, batch = network("checkpoint", 2), (torch.randn(3, 4),)
    assert count(agrees_with_eager(model, squares, batch, offload=True)["scan"], moved) == 4


@slow
def test_the_offloading_of_transformers():
    model, ids = causal(num_hidden_layers=3).train(), torch.randint(3, 61, (2, 5))
    model.activation_checkpointing_enable(offload=True)
    step = JittableModule(model).train_step(lambda m, x: m(x, labels=x).loss, optax.sgd(0.1))
    with graphs() as seen:
        step.lower(ids)
    assert count(seen["scan"], moved) == 2


def test_offloading_needs_blocks():
    step = JittableModule(mlp()).train_step(squares, optax.sgd(0.1), offload=True)
    with pytest.raises(BridgeError, match=r"no such block\. Pass remat="):
        step(torch.randn(3, 4))
