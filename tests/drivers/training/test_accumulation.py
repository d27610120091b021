"""`accumulate=` takes the step that eager PyTorch takes on the whole batch, or says why not."""

import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import pair, same, same_state
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_models import eager_losses, gpt2

from torch_bridge import BridgeError, BridgeWarning

WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 3.0, 0.5])


def batch():
    """The first half has no labels, and the other rows have different numbers of them."""
    labels = torch.randint(5, (4, 6))
    labels[:2], labels[2, 2:] = -100, -100
    return torch.randn(4, 6, 3), labels


def entropy(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def each(model, x, y):
    return F.cross_entropy(model(x).mT, y, reduction="none")


def masked(model, x, y):
    mask = y >= 0
    return (model(x).square().sum(-1) * mask).sum() / mask.sum().clamp(min=5)


def several_terms(model, x, y):
    decay = sum(p.square().sum() for p in model.parameters())
    loss = entropy(model, x, y, weight=WEIGHTS) + masked(model, x, y)
    loss += 0.1 * model(x).abs().sum() + F.mse_loss(model(x), x[..., :1].expand(-1, -1, 5))
    loss /= 2
    return loss + decay * len(x) / 100 + each(model, x, y).sum() / len(x)


def dice(model, x, y):
    p, hit = model(x).softmax(-1), F.one_hot(y.clamp(min=0), 5)
    return 1 - (2 * (p * hit).sum((0, 1)) / (p.sum((0, 1)) + hit.sum((0, 1)) + 1)).mean()


def balanced(model, x, y):
    """A total that needs another total first."""
    counts = F.one_hot(y.clamp(min=0), 5).sum((0, 1))
    weights = (y >= 0) / (1 + (F.one_hot(y.clamp(min=0), 5) * counts).sum(-1))
    return (each(model, x, y) * weights).sum() / weights.sum()


def normalised_by_itself(model, x, y):
    loss = entropy(model, x, y)
    return loss / loss.detach()


def scores(model, x):
    return model(x).sin().sum((1, 2))


def preference(model, chosen, rejected):
    better, worse = scores(model, torch.cat([chosen, rejected])).chunk(2)
    return -F.logsigmoid(better - worse).mean()


def experts(model, x, y):
    """Tokens are sorted over the whole batch, and a term balances the load."""
    tokens = model(x).flatten(0, 1)
    gates, chosen = tokens.softmax(-1).topk(2)
    order = chosen.flatten().argsort(stable=True)
    routed = tokens[order // 2].sin() * gates.flatten()[order, None]
    load = F.one_hot(chosen, 5).float().mean(0) * tokens.softmax(-1).mean(0)
    return torch.zeros_like(tokens).index_add(0, order // 2, routed).square().mean() + load.sum()


def clipped(value, limit):
    value.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    return value


def penalty(model, x, y):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).tanh().mean(), x, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


def slow(loss_fn):
    return pytest.param(loss_fn, marks=pytest.mark.slow)


def sweep(loss_fn):
    return pytest.param(loss_fn, marks=pytest.mark.sweep)


EXACT = {
    "mean": entropy,
    "dice": slow(dice),
    "sum": slow(lambda m, x, y: entropy(m, x, y, reduction="sum")),
    "divided before the sum": slow(lambda m, x, y: (each(m, x, y) / y.numel()).sum()),
    "smoothed": slow(lambda m, x, y: F.cross_entropy(m(x).mT, y, label_smoothing=0.2)),
    "balanced": slow(balanced),
    "checkpointed": slow(lambda m, x, y: checkpoint(several_terms, m, x, y, use_reentrant=False)),
    "preference": slow(lambda m, x, y: preference(m, x, x.cos())),
    "neighbours": slow(lambda m, x, y: preference(m, x[::2], x[1::2])),
    "experts": slow(experts),
    "hooked activation": slow(lambda m, x, y: clipped(m(x), 0.005).sin().mean()),
    "several terms": sweep(several_terms),
    "weights that sum to one": sweep(lambda m, x, y: (each(m, x, y) * (y / y.sum())).sum()),
    "batchmean": sweep(lambda m, x, y: F.kl_div(m(x)[..., :3], x.abs(), reduction="batchmean")),
    "size as a tensor": sweep(lambda m, x, y: each(m, x, y).sum() / torch.tensor(len(x))),
    "product": sweep(lambda m, x, y: each(m, x, y).flatten() @ x[..., 0].flatten()),
    "root": sweep(lambda m, x, y: m(x).square().mean().sqrt() / x.amax()),
    "detached": sweep(normalised_by_itself),
    "stacked rows": sweep(lambda m, x, y: torch.stack([m(row).sin().sum() for row in x]).mean()),
    "a count that is read": sweep(lambda m, x, y: m(x).sin().sum() / (x == x).sum().item()),
    "picked": sweep(lambda m, x, y: m(x)[torch.arange(len(x)), y[:, 0].clamp(min=0)].sum()),
    "penalty": sweep(penalty),
}


def steps_alike(model, loss_fn, data, parts, eager_loss=None, **options):
    fast, reference = pair(model)
    got = fast.train_step(loss_fn, optax.sgd(0.1), accumulate=parts, **options)(*data)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    same(got, eager_losses(reference, eager_loss or loss_fn, optimizer, [data])[0])
    same_state(fast, reference)


@pytest.mark.parametrize("loss_fn", EXACT.values(), ids=list(EXACT))
def test_the_whole_batchs_step(loss_fn):
    steps_alike(nn.Linear(3, 5), loss_fn, batch(), 2)


@pytest.mark.slow
def test_parts_of_one_example():
    steps_alike(nn.Linear(3, 5), several_terms, batch(), 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "counted"), [(4, False), pytest.param(2, True, marks=pytest.mark.sweep)]
)
def test_the_loss_of_transformers(parts, counted):
    def loss_fn(model, ids, labels, count):
        return model(ids, labels=labels, num_items_in_batch=count if counted else None).loss

    data = torch.randint(64, (4, 6)), batch()[1], torch.tensor(6)
    steps_alike(gpt2(), loss_fn, data, parts, remat=True)


@pytest.mark.slow
def test_a_count_of_labels_runs_no_model_and_other_outputs_are_the_parts():
    def loss_fn(model, x, y):
        count = (y >= 0).sum()
        return each(model, x, y).sum() / count + entropy(model, x, y), count

    fast, data = pair(nn.Linear(3, 5))[0], batch()
    steps = [fast.train_step(loss_fn, optax.sgd(0.1), accumulate=parts) for parts in (1, 2)]
    same(*(step.lower(*data).as_text().count("dot_general") for step in steps))
    same(steps[1](*data)[1], torch.tensor([0, 8]))


@pytest.mark.slow
def test_batch_norm_sees_one_part_and_the_labels_still_count():
    def in_turn(model, x, y):
        return entropy(lambda x: torch.cat([model(part) for part in x.chunk(2)]), x, y)

    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(3, 5))
    with pytest.warns(BridgeWarning, match="statistics from each part"):
        steps_alike(model, entropy, batch(), 2, in_turn)


@pytest.mark.slow
def test_a_count_that_python_reads_may_not_differ_between_parts():
    fast, reference = pair(nn.Linear(3, 5))
    step = fast.train_step(lambda m, x, y: m(x)[y >= 0].mean(), optax.sgd(0.1), accumulate=2)
    with pytest.raises(BridgeError, match="between the parts"):
        step(*(x.flip(0) for x in batch()))
    same_state(fast, reference)


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum() * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.expand(ctx.shape)


def contrastive(model, x, y):
    rows = model(x).sum(1)
    return F.cross_entropy(rows @ rows.T, torch.arange(len(x)))


def attention_across_examples(model, x, y):
    return F.scaled_dot_product_attention(*[model(x).transpose(0, 1)] * 3).sin().mean()


INEXACT = {
    "pairs": contrastive,
    "centred": lambda m, x, y: (m(x) - m(x).mean(0)).square().mean(),
    "halves": lambda m, x, y: preference(m, *x.chunk(2)),
    "halves by a view": slow(lambda m, x, y: scores(m, x).view(2, -1).prod(0).mean()),
    "one half": slow(lambda m, x, y: m(x[: len(x) // 2]).mean()),
    "first example": slow(lambda m, x, y: (m(x) * x[0, 0, 0]).mean()),
    "next example": slow(lambda m, x, y: preference(m, x, x[torch.arange(len(x)) - 1])),
    "positions": slow(lambda m, x, y: (scores(m, x) * torch.arange(len(x))).mean()),
    "sorted": slow(lambda m, x, y: (scores(m, x).sort()[0] * x[:, 0, 0]).mean()),
    "attention": slow(attention_across_examples),
    "largest": slow(lambda m, x, y: m(x).max()),
    "softmax": slow(lambda m, x, y: (m(x).softmax(0) * x[..., :1]).sum()),
    "loop": slow(lambda m, x, y: sum(m(row).sin().sum() for row in x) / len(x)),
    "size in a loop": slow(lambda m, x, y: torch.stack([m(r).sum() / len(x) for r in x]).sum()),
    "function": slow(lambda m, x, y: Total.apply(m(x)) / len(x)),
    "hooked total": slow(lambda m, x, y: 3 * clipped(m(x).mean(), 1)),
    "fixed size": slow(lambda m, x, y: m(x).view(2, 30).sin().mean()),
}


@pytest.mark.parametrize("loss_fn", INEXACT.values(), ids=list(INEXACT))
def test_other_losses_are_averaged_over_the_parts_with_a_warning(loss_fn):
    def in_turn(model, x, y):
        return sum(loss_fn(model, *part) for part in zip(x.chunk(2), y.chunk(2))) / 2

    with pytest.warns(BridgeWarning, match=r"parts' own losses.*test_accumulation\.py"):
        steps_alike(nn.Linear(3, 5), loss_fn, batch(), 2, in_turn)
