"""Random operators draw from the distributions that eager PyTorch draws from."""

import pytest
import torch
import torch.nn.functional as F
from rule_cases import NAN, both_raise, bridged, cases

t = torch.tensor
DRAWS = 20_000
WEIGHTS = t([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])
SAMPLERS = {
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "binomial": lambda x: torch.binomial(x * 9, x * 0.3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "dirichlet": lambda x: torch._sample_dirichlet(x.view(-1, 2) * t([1, 3]))[:, 0],
    "dropout": lambda x: F.dropout(x, 0.75),
    "exponential": lambda x: x.clone().exponential_(3),
    "gamma": lambda x: torch._standard_gamma(x * 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "log_normal": lambda x: x.clone().log_normal_(1, 0.5),
    "multinomial": lambda x: WEIGHTS.multinomial(DRAWS, replacement=True),
    "multinomial_once": lambda x: WEIGHTS.expand(DRAWS, -1).multinomial(1),
    "multinomial_second": lambda x: WEIGHTS.expand(DRAWS, -1).multinomial(2)[:, 1],
    "normal": lambda x: torch.normal(x, x * 3),
    "poisson": lambda x: torch.poisson(x * 4),
    "rand": torch.rand_like,
    "randint": lambda x: torch.randint(-3, 5, x.shape),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "random": lambda x: x.to(torch.uint8).random_(),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(name):
    torch.manual_seed(0)
    want, got = SAMPLERS[name](torch.ones(DRAWS)), bridged(SAMPLERS[name])(torch.ones(DRAWS))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    points = torch.cat([got.flatten(), want.flatten()])
    below = [torch.searchsorted(x.flatten().sort().values, points, right=True) for x in (got, want)]
    distance = (below[0] - below[1]).abs().max() / want.numel()
    assert distance < 2.3 * (2 / want.numel()) ** 0.5  # Kolmogorov-Smirnov, at one in 20,000.


def test_half_precision_stays_below_one():
    assert bridged(torch.rand_like)(torch.ones(DRAWS, dtype=torch.bfloat16)).max() < 1


def test_classes_of_weight_zero_are_never_drawn():
    assert bridged(SAMPLERS["multinomial"])(WEIGHTS).unique().tolist() == [1, 3, 4]


def test_randperm_is_a_permutation():
    drawn = bridged(lambda: torch.randperm(50))()
    assert drawn.tolist() != drawn.sort().values.tolist() == list(range(50))


@cases(
    nan_weight=(lambda x: x.multinomial(1), t([NAN, 1.0])),
    zero_weights=(lambda x: x.multinomial(1), t([0.0, 0.0])),
    probability=(torch.bernoulli, t([1.5])),
    deviation=(lambda x: torch.normal(0.0, x), t([-1.0])),
)
def test_what_eager_refuses_raises(function, args):
    both_raise(function, *args)


def test_rrelu_has_the_gradient_of_the_slopes_that_it_drew():
    x = -torch.ones(50, requires_grad=True)
    y = bridged(lambda x: torch.nn.functional.rrelu(x, training=True))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], -y)
    assert y.std() > 0 and ((y >= -1 / 3) & (y <= -1 / 8)).all()
