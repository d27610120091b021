"""Each device sorts its own tokens, where a model cannot tell."""

import copy
import math
import re

import jax
import optax
import pytest
import torch
from helpers import Lambda, same
from language_models import causal
from lean_steps import agrees_with_eager, graphs, line_mesh, square_mesh
from other_targets import ACCELERATORS, running_as
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.ops.routing import routed

slow, sweep = pytest.mark.slow, pytest.mark.sweep
MESHES = {
    "square": square_mesh,
    "data": line_mesh,
    "model": lambda: jax.make_mesh((4,), ("model",), devices=jax.devices()[:4]),
}


def is_routed(seen):
    return any(node.target is routed for node in seen["routing"].nodes)


def mixture(between=lambda rows, ids: rows):
    def forward(m, x, chosen):
        ids, order = chosen.flatten().sort(stable=True)
        ends = ids.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = torch._grouped_mm(m.first(x)[order // 2], m.up, ends) + m.bias[ids]
        rows = torch._grouped_mm(between(rows.tanh(), ids), m.down, ends)
        return torch.empty_like(rows).index_copy(0, order, rows).view(-1, 2, 8).sum(1)

    sizes = {"up": (4, 8, 16), "bias": (4, 16), "down": (4, 16, 8)}
    weights = {name: nn.Parameter(torch.randn(size) / 3) for name, size in sizes.items()}
    return Lambda(forward, first=nn.Linear(8, 8), **weights)


def squares(model, *batch):
    return model(*batch).square().mean()


def tokens(experts=4):
    return torch.randn(12, 8), torch.randint(experts, (12, 2))


@pytest.mark.parametrize(
    "mesh", [m if m == "square" else pytest.param(m, marks=slow) for m in MESHES]
)
def test_a_mixture_written_by_hand(mesh):
    wrapper = {"mesh": MESHES[mesh](), "sharding": "auto"}
    assert is_routed(agrees_with_eager(mixture(), squares, tokens(), wrapper))


@slow
@pytest.mark.parametrize("target", ACCELERATORS)
def test_with_idle_experts_and_an_accelerators_products(target):
    with running_as(target):
        wrapper = {"mesh": square_mesh(), "sharding": "auto"}
        assert is_routed(agrees_with_eager(mixture(), squares, tokens(experts=1), wrapper))


ORDER_SHOWS = {
    "neighbours": lambda rows, ids: rows.cumsum(0),
    "positions": lambda rows, ids: rows * torch.arange(24)[:, None],
    "mean": lambda rows, ids: rows - rows.mean(0),
    "first": lambda rows, ids: rows * ids[0],
    "reversed": lambda rows, ids: rows.flip(0),
    "rolled": lambda rows, ids: torch.cat([rows[1:], rows[:1]]),
    "folded": lambda rows, ids: rows.view(12, 32).softmax(1).view(24, 16),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=slow) for n in ORDER_SHOWS])
def test_a_model_that_can_tell_keeps_its_order(name):
    model, batch = mixture(ORDER_SHOWS[name]), tokens()
    with torch.no_grad(), graphs() as seen:
        same(JittableModule(model, mesh=square_mesh(), sharding="auto")(*batch), model(*batch))
    assert not is_routed(seen)


def next_token_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


@sweep
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "qwen3_moe"])
def test_language_models(kind, mesh):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model, ids = causal(kind, **sizes).train(), torch.randint(3, 61, (4, 5))
    wrapper, tolerance = {"mesh": MESHES[mesh](), "sharding": "auto"}, {"rtol": 1e-3, "atol": 1e-5}
    assert is_routed(agrees_with_eager(model, next_token_loss, (ids,), wrapper, tolerance))
    fast, options = JittableModule(copy.deepcopy(model).eval(), **wrapper), {"max_new_tokens": 3}
    with graphs() as seen:
        same(fast.generate(ids, **options), model.eval().generate(ids, **options))
    assert is_routed(seen)


@pytest.mark.slow
def test_rows_that_are_read_back_by_the_inverse_order():
    model, ids = (
        causal("mixtral", num_hidden_layers=1, num_local_experts=4),
        torch.randint(3, 61, (4, 5)),
    )
    with torch.no_grad(), graphs() as seen:
        same(
            JittableModule(model, mesh=square_mesh(), sharding="auto")(ids).logits,
            model(ids).logits,
        )
    assert is_routed(seen)


PIECEWISE = {
    "weighted": (lambda r, w: (r * w[..., None]).sum(1).tanh(), True),
    "over_the_piece": (lambda r, w: r.sum(1) * w.sum(0)[0], False),
    "larger": (lambda r, w: (r[..., None] * r[:, :, None]).sum((1, 2)), False),
    "by_position": (lambda r, w: r.sum(1) * torch.arange(len(r))[:, None], False),
}


@slow
@pytest.mark.parametrize("name", PIECEWISE)
def test_work_on_pieces_of_the_batch(name):
    """transformers weighs the experts' results so, once they are large."""
    work, is_joined = PIECEWISE[name]

    def forward(m, x):
        rows, weights = m.rows(x).view(-1, 2, 3), m.weights(x)
        return torch.cat([work(*pair) for pair in zip(rows.split(5), weights.split(5))])

    model = Lambda(forward, rows=nn.Linear(4, 6), weights=nn.Linear(4, 2))
    graph = agrees_with_eager(model, squares, (torch.randn(16, 4),), {"mesh": line_mesh()})[
        "rejoin"
    ]
    assert any(node.target is torch.ops.aten.cat.default for node in graph.nodes) != is_joined


@slow
def test_no_device_gets_the_rows_of_all_tokens():
    """Only sizes with the batch in them have the factor 7."""
    model = causal("mixtral", num_hidden_layers=1, num_local_experts=4, vocab_size=64).train()
    fast = JittableModule(model, mesh=line_mesh(), sharding="auto")
    step = fast.train_step(next_token_loss, optax.sgd(0.1))
    text = step.compile(torch.ones(28, 3, dtype=torch.long)).as_text()
    exchanges = re.findall(r" = (.*) (?:all-\w+|all-to-all|collective-permute)\(", text)
    sizes = {math.prod(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", str(exchanges))}
    assert {size for size in sizes if size % 7 == 0} <= {28 * 3 * 4}  # `topk` has the scores.
