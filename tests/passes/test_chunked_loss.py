"""A loss over a large vocabulary, taken in chunks, is eager's."""

import math

import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, same_state
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lean_steps import agrees_with_eager, line_mesh, rounds, scratch, small_chunks, square_mesh
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.ir.graph import Spec

CLASSES = 22
WEIGHTS = torch.linspace(0.5, 2, CLASSES)
slow = pytest.mark.slow


def flat(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def shifted(z, y):
    return flat(z[:, :-1].contiguous(), y[:, 1:])


def preference(z, y):
    picked = z.log_softmax(-1).gather(-1, y.clamp(0)[..., None]).squeeze(-1).sum(1)
    return -F.logsigmoid(0.1 * (picked[::2] - picked[1::2])).mean()


def with_metrics(z, y):
    best = z.max(-1)
    return flat(z, y), (z.argmax(-1) == y).sum(), best.values.detach(), z.topk(3).indices


def distilled(z, y):
    return F.kl_div(z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction="batchmean")


# With the number of loops that each takes.
LOSSES = {
    "mean": (flat, 1),
    "shifted": (shifted, 1),
    "preference": (preference, 2),
    "sum": (lambda z, y: flat(z, y, reduction="sum"), 1),
    "each": (lambda z, y: (flat(z, y, reduction="none") * y.flatten().cos()).sum(), 1),
    "weights": (lambda z, y: flat(z, y, weight=WEIGHTS.to(z.dtype)), 1),
    "smoothed": (lambda z, y: flat(z, y, label_smoothing=0.1), 1),
    "classes_second": (lambda z, y: F.cross_entropy(z[:, 1:].transpose(1, 2), y[:, :-1]), 1),
    "each_in_2d": (lambda z, y: F.cross_entropy(z.mT, y, reduction="none")[:, 2:].mean(), 1),
    "capped": (lambda z, y: flat(torch.tanh(z / 3) * 3, y), 1),
    "z_loss": (lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(), 2),
    "exponential": (lambda z, y: flat(z, y).exp(), 2),
    "soft_labels": (lambda z, y: F.cross_entropy(z.mT, F.one_hot(y.clamp(0), CLASSES).mT.to(z)), 1),
    "banned": (lambda z, y: flat(z.masked_fill(WEIGHTS > 1.9, -math.inf), y.clamp(max=9)), 1),
    "by_rows": (lambda z, y: flat(z / (y[..., None].abs() + 1).log1p(), y), 1),
    "metrics": (with_metrics, 1),
    "distilled": (distilled, 1),
    "mean_of_all": (lambda z, y: -z.log_softmax(-1).mean() + flat(z, y), 1),
    # These mix the rows, or need all of them.
    "returned": (lambda z, y: (flat(z, y), z.detach()), 0),
    "over_the_batch": (lambda z, y: flat(z - z.mean(0), y), 0),
    "strided": (lambda z, y: flat(z[:, ::2], y[:, ::2]), 0),
    "fewer_classes": (lambda z, y: flat(z[..., :-2], y.clamp(max=9)), 0),
    "margin": (lambda z, y: flat(z, y) + z.amax(-1).mean(), 0),
    "read": (lambda z, y: loss * 2 if (loss := flat(z, y)) > 0 else loss, 0),
}
QUICK = ("mean", "shifted", "preference", "returned")


def network(bias=True):
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, CLASSES, bias=bias))


def batch(examples=4, length=7):
    labels = torch.randint(CLASSES, (examples, length))
    labels[0, 1:3] = -100
    return torch.randn(examples, length, 5), labels


def on_logits(loss):
    return lambda model, x, y: loss(model(x), y)


def holds_logits(graph, rows):
    specs = (node.meta.get("spec") for node in graph.nodes)
    shapes = (spec.shape for spec in specs if isinstance(spec, Spec))
    return any(CLASSES in shape and math.prod(shape) == rows * CLASSES for shape in shapes)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else slow) for n in LOSSES]
)
def test_losses(name):
    loss, loops = LOSSES[name]
    with small_chunks(5):
        graph = agrees_with_eager(network(), on_logits(loss), batch())["scan"]
    assert len(rounds(graph)) == loops
    assert name == "soft_labels" or not loops or not holds_logits(graph, 28)


@pytest.mark.parametrize("name", ["shifted", pytest.param("preference", marks=slow)])
@pytest.mark.parametrize("square", [pytest.param(False, marks=slow), True])
def test_on_a_mesh(name, square):
    from jax.sharding import PartitionSpec as P

    wrapper = {"mesh": square_mesh(), "sharding": {"2.weight": P("model", "data")}}
    wrapper = wrapper if square else {"mesh": line_mesh(), "sharding": "fsdp"}
    with small_chunks(3):
        seen = agrees_with_eager(network(), on_logits(LOSSES[name][0]), batch(), wrapper)
    assert rounds(seen["scan"]) and not holds_logits(seen["scan"], 28)


@slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.data())
def test_any_sizes_and_slices(data):
    examples, length = data.draw(st.integers(1, 5)), data.draw(st.integers(6, 13))
    start = data.draw(st.integers(0, 2))
    part = slice(start, data.draw(st.integers(start + 4, length)))
    loss = LOSSES[data.draw(st.sampled_from(["mean", "weights", "smoothed", "capped", "z_loss"]))][
        0
    ]
    torch.manual_seed(length)
    model, loss_fn = network(length % 2), on_logits(lambda z, y: loss(z[:, part], y[:, part]))
    with small_chunks(data.draw(st.integers(1, 3))):
        assert rounds(agrees_with_eager(model, loss_fn, batch(examples, length))["scan"])


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    x, y = batch()
    with small_chunks():
        seen = agrees_with_eager(network().to(dtype), on_logits(flat), (x.to(dtype), y))
    assert rounds(seen["scan"]) == [7]


@slow
def test_an_adapter_on_a_frozen_head_and_two_heads():
    def logits(m, x):
        return m.base(x) + m.up(m.down(x)) * 2

    layers = {"base": nn.Linear(5, CLASSES).requires_grad_(False), "down": nn.Linear(5, 2)}
    model = Lambda(logits, up=nn.Linear(2, CLASSES), other=nn.Linear(5, CLASSES), **layers)
    with small_chunks():
        seen = agrees_with_eager(
            model, lambda m, x, y: flat(m(x), y) + flat(m.other(x), y), batch()
        )
    assert len(rounds(seen["scan"])) == 2 and not holds_logits(seen["scan"], 28)


@slow
def test_with_accumulation():
    with small_chunks():
        seen = agrees_with_eager(network(), on_logits(shifted), batch(), accumulate=2)
    assert seen


def test_a_label_out_of_range_changes_nothing():
    model, (x, y) = network(), batch()
    fast, y[3, 5] = JittableModule(model), 99
    with small_chunks(), pytest.raises(IndexError, match="Target 99 is out of bounds"):
        fast.train_step(on_logits(flat), optax.sgd(0.1))(x, y)
    same_state(fast, model)


def test_the_step_needs_less_room_than_the_logits():
    with torch.device("meta"):
        head = nn.Linear(64, 32000)
    x, y = torch.empty(4, 1024, 64), torch.zeros(4, 1024, dtype=torch.long)
    assert scratch(head, on_logits(shifted), (x, y)) < 4 * 1024 * 32000 * 4 / 4
