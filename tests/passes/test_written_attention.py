"""Attention that a model writes as product, softmax and product."""

import copy

import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, same
from kernel_cases import agree_with_gradients, attention_of, final_graphs, outcome, squares
from torch.utils.checkpoint import checkpoint

from torch_bridge import JittableModule

Q, K = 40, 50
sweep = pytest.mark.sweep


def later():
    return torch.ones(Q, K, dtype=torch.bool).triu(1)


def with_scores(change, weights=lambda p: p):
    return lambda q, k, v, seen: weights(change(q @ k.mT, seen).softmax(-1)) @ v


def by_baddbmm(q, k, v, seen):
    bias = (torch.arange(K) * torch.tensor([0.1, 0.2] * 2)[:, None])[:, None]
    scores = bias.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3).view(2, 2, Q, K)
    return torch.bmm(
        (scores + torch.where(seen, 0, -1e9)).softmax(-1).flatten(0, 1), v.flatten(0, 1)
    )


def by_einsum(q, k, v, seen):
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


def in_place(s, seen):
    s *= 0.5
    return s.masked_fill_(later(), -torch.inf)


def hooked(s, seen):
    s.register_hook(lambda grad: grad * 2)
    return s


LOWEST = torch.finfo(torch.float32).min
FUSED = {
    "lowest": with_scores(lambda s, seen: s * 0.5 + torch.where(seen & ~later(), 0, LOWEST)),
    "baddbmm": by_baddbmm,
    "capped": with_scores(lambda s, seen: ((s / 3).tanh() * 3).masked_fill(later(), LOWEST)),
    "scaled_last": with_scores(lambda s, seen: torch.where(seen & ~later(), s, LOWEST) * 0.3),
    "in_place": with_scores(in_place),
    "einsum": by_einsum,
    "detached": with_scores(lambda s, seen: s, torch.detach),
    "checkpointed": lambda *x: checkpoint(with_scores(in_place), *x, use_reentrant=False),
}
LEFT = {
    "hooked": with_scores(hooked),
    "used_twice": with_scores(lambda s, seen: s + s.detach()),
    "other_axis": lambda q, k, v, seen: (q @ k.mT).softmax(-2) @ v,
    "squared": with_scores(lambda s, seen: s, torch.square),
    "rounded": with_scores(lambda s, seen: s, lambda p: p.detach().bfloat16().float()),
    "weights_returned": lambda q, k, v, seen: ((p := (q @ k.mT).softmax(-1)) @ v, p),
    "learned_bias": lambda q, k, v, seen: (q @ k.mT + k.sum(-1)[:, :, None]).softmax(-1) @ v,
}


def inputs(queries=Q, keys=K, dtype=torch.float32):
    arrays = [
        torch.randn(2, 2, n, 8, dtype=dtype, requires_grad=True) for n in (queries, keys, keys)
    ]
    seen = torch.arange(keys) >= torch.tensor([[0], [20]])
    return *arrays, seen[:, None, None]


def module_of(function):
    return Lambda(lambda self, *given: function(*given))


def quick(names, count):
    return [
        n if at < count else pytest.param(n, marks=pytest.mark.slow) for at, n in enumerate(names)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", quick(FUSED, 1))
def test_no_square_is_left_forward_or_backward(name):
    with attention_of("cpu") as used, final_graphs() as graphs:
        agree_with_gradients(module_of(FUSED[name]), *inputs())
    assert used and not any(squares(graph, Q, K) for graph in graphs)


@pytest.mark.parametrize("name", quick(LEFT, 1))
def test_what_only_looks_like_attention_keeps_its_gradients(name):
    with attention_of("cpu"):
        agree_with_gradients(module_of(LEFT[name]), *inputs())


@pytest.mark.parametrize("name", quick(["used_twice", "hooked", *FUSED], 1))
def test_in_a_train_step(name):
    *arrays, seen = inputs()
    members = {n: torch.nn.Parameter(x.detach()) for n, x in zip("qkv", arrays)}
    model = Lambda(lambda self: (FUSED | LEFT)[name](self.q, self.k, self.v, seen), **members)
    reference = copy.deepcopy(model)
    reference().square().sum().backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    with attention_of("cuda"):
        fast = JittableModule(model)
        fast.train_step(lambda m: m().square().sum(), optax.sgd(0.1))()
    same(dict(fast.state_dict()), dict(reference.state_dict()))


def test_a_row_of_minus_infinities_is_nan_as_in_eager(no_grad):
    module = module_of(with_scores(lambda s, seen: s.masked_fill(~seen | later(), -torch.inf)))
    given = inputs(dtype=torch.bfloat16)
    with attention_of("tpu") as used:
        got = JittableModule(module)(*given)
    same(got, module(*given))
    assert got.isnan().any() and used == ["mosaic"]


@sweep
@pytest.mark.parametrize("capped", [False, True])
def test_a_plain_one_reaches_the_shipped_kernel(capped, no_grad):
    def function(q, k, v, seen):
        scores = ((q @ k.mT) * 0.3 / 3).tanh() * 3 if capped else q @ k.mT * 0.3
        return (scores + torch.where(later(), -1e38, 0).to(q.dtype)).softmax(-1) @ v

    given = inputs(dtype=torch.bfloat16)
    with attention_of("tpu") as used:
        same(JittableModule(module_of(function))(*given), function(*given))
    assert used == ["splash"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "drop", [lambda p: F.dropout(p, 0.3), lambda p: torch.native_dropout(p, 0.3, True)[0]]
)
def test_dropout_draws_the_same_fused_or_not(drop):
    module, given = module_of(with_scores(lambda s, seen: s * 0.3, drop)), inputs(128, 130)

    def seeded(**options):
        torch.manual_seed(1)
        return outcome(JittableModule(module, **options), given)

    want = seeded(skip_passes="attention")
    with attention_of("cpu"), final_graphs() as graphs:
        same(seeded(), want)
    assert not any(squares(graph, 128, 130) for graph in graphs)
