"""The transforms of torch.func inside forward."""

import copy
import functools
import random
import warnings

import jax
import pytest
import torch
import torch.nn.functional as F
from every_driver import DRIVERS, Tiny
from helpers import Lambda, agree, as_torch, grads, mlp, pair, same
from torch import nn, vmap
from torch.autograd import forward_ad
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from torch_bridge import BridgeWarning, JittableModule, to_jax

pytestmark = [
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
]


class Own(torch.autograd.Function):
    """Each of its rules is another function than PyTorch would derive."""

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0] * 3

    @staticmethod
    def vmap(info, in_dims, x):
        return Own.apply(x) + 1, in_dims[0]


class Generated(Own):
    generate_vmap_rule = True
    vmap = torch.autograd.Function.vmap


def adapted(self, x):
    def loss(weights):
        return functional_call(self.net, weights, x).square().mean()

    weights = dict(self.net.named_parameters())
    for _ in range(2):
        slopes = grad(loss)(weights)
        weights = {name: weights[name] - 0.1 * slopes[name] for name in weights}
    return loss(weights)


def for_each_example(self, x):
    def loss(weights, row, label):
        return F.cross_entropy(functional_call(self.net, weights, row), label)

    weights = dict(self.net.named_parameters())
    return vmap(grad(loss), (None, 0, 0))(weights, x, (x[:, 0] > 0).long())


def dual(self, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(self.net(forward_ad.make_dual(x, x.cos()))).tangent


def storing(self, x):
    def total(x):
        self.last = self.net(x)
        return self.last.sum()

    return grad(total)(x) + self.last.sum()


def writing(row):
    y, z = row.clone(), torch.zeros_like(row)
    y[1:] *= 2
    z[0] = y.add_(1)[1]
    return (y * z).sum()


def attend(self, row, **options):
    x = row[None, None, :, None] * self.w
    return F.scaled_dot_product_attention(x, x.sin(), x, **options).square().sum()


def masked_then_scaled(self, x):
    """A product of an infinity and a missing tangent is zero."""
    return jvp(lambda x: (x.masked_fill(x < 0, -torch.inf) * self.w[0].exp()).exp(), (x,), (x,))[1]


QUICK = {
    "vmap": lambda m, x: vmap(lambda w, row: m.net(w * row), (1, 0), 1)(m.w, x[:4]),
    "custom": lambda m, x: vmap(grad(lambda row: Own.apply(m.net(row)).square().sum()))(x),
}
SLOW = {
    "hessian": lambda m, x: vmap(hessian(lambda row: m.net(row.detach() * row).square().sum()))(x),
    "adapted": adapted,
    "for each example": for_each_example,
    "custom jvp": lambda m, x: jacfwd(lambda row: Own.apply(m.net(row)))(x[0]),
    "custom of a weight": lambda m, x: vmap(grad(lambda r: (Generated.apply(m.w) @ r).sum()))(x),
    "infinity": masked_then_scaled,
    "storing": storing,
    "writing": lambda m, x: vmap(jacfwd(writing))(x @ m.w),
    "vjp": lambda m, x: vjp(lambda w: (x @ w).tanh(), m.w)[1](x),
}
SWEEP = {
    "attention": lambda m, x: vmap(hessian(lambda row: attend(m, row, attn_mask=m.w > 0)))(x),
    "identity": lambda m, x: vmap(lambda w: w, 1)(m.w) * 2,
    "chunks": lambda m, x: vmap(m.net, chunk_size=2)(x),
    "nested": lambda m, x: vmap(vmap(lambda a, b: 1 + a @ m.w @ b, (0, None)), (None, 0))(x, x),
    "value": lambda m, x: grad_and_value(lambda x: (m.net(x).sum(), x * 2), has_aux=True)(x),
    "jacrev": lambda m, x: vmap(jacrev(m.net))(x),
    "jacfwd twice": lambda m, x: jacfwd(jacfwd(m.net))(x[0]),
    "jvp of a weight": lambda m, x: jvp(lambda w: (x @ w).sin(), (m.w,), (m.w,)),
    "jvp of a slice": lambda m, x: jvp(lambda t: t.sin() * m.w[0, 0], (x[:, 1],), (x[:, 0] + 1,)),
    "dual": dual,
    "no_grad": lambda m, x: torch.no_grad()(grad(lambda x: m.net(x).sum()))(x),
    "causal": lambda m, x: vmap(lambda row: attend(m, row, is_causal=True, scale=0.3))(x),
    "encoder": lambda m, x: vmap(grad(lambda r: m.encoder(r[None, :, None] * m.w)[0, 0, 0]))(x),
    "lstm": lambda m, x: grad(lambda x: m.lstm(x[None])[0].sum())(x),
    "index": lambda m, x: vmap(lambda i: m.w[i] * F.one_hot(i, 4))(x.argmax(1)),
    "literals": lambda m, x: jacfwd(lambda r: r * torch.tensor([1.0, 2, 3, 4]) + m.w[0])(x[0]),
    "vectorized": lambda m, x: torch.autograd.functional.jacobian(m.net, x, True, vectorize=True),
    "autocast": lambda m, x: torch.autocast("cpu")(vmap(m.net))(x).detach(),
}
CASES = [
    pytest.param(body, id=name, marks=marks)
    for table, marks in ((QUICK, ()), (SLOW, pytest.mark.slow), (SWEEP, pytest.mark.sweep))
    for name, body in table.items()
]


def model_of(body):
    return Lambda(
        body,
        net=mlp(),
        w=nn.Parameter(torch.randn(4, 4) / 2),
        lstm=nn.LSTM(4, 3, batch_first=True, bidirectional=True),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
    )


def with_gradients(module, x):
    x = x.clone().requires_grad_()
    module.zero_grad()
    result = module(x)
    if live := [y for y in tree_leaves(result) if y.requires_grad]:
        sum(y.sin().sum() for y in live).backward()
    return result, grads(module), x.grad


def follow(fast, reference, x):
    got = with_gradients(fast, x)
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's kernel has no second derivative.
        same(got, with_gradients(reference, x), atol=1e-4)


@pytest.mark.parametrize("body", CASES)
def test_results_and_gradients(body):
    follow(*pair(model_of(body), strict=True), torch.randn(5, 4))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["custom", "for each example", "infinity", "writing"])
def test_at_sizes_that_vary(name):
    fast, reference = pair(model_of((QUICK | SLOW)[name]), strict=True)
    for rows in (5, 6, 7, 9, 4):
        follow(fast, reference, torch.randn(rows, 4))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 20))]
)
def test_random_nests(seed):
    def mapped(function):
        return lambda row: vmap(function)(torch.stack([row, row.cos()]))

    def pushed(function):
        return lambda row: jvp(function, (row,), (row.sin(),))[1]

    def summed(function):
        return grad(lambda row: function(row).tanh().sum())

    ways = random.Random(seed).choices([mapped, pushed, summed, jacrev, jacfwd], k=3)

    def forward(self, x):
        return functools.reduce(
            lambda f, way: way(f), ways, lambda r: Generated.apply(self.net(r))
        )(x)

    follow(*pair(model_of(forward), strict=True), torch.randn(4))


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_randomness(randomness):
    def draw(row):
        return torch.stack([F.dropout(row), torch.randn(64), torch.rand_like(row)])

    fast = JittableModule(Lambda(lambda _, x: vmap(draw, randomness=randomness)(x)), strict=True)
    first, second = (fast(torch.ones(2, 64)) for _ in range(2))
    assert (first[0] == first[1]).all(1).tolist() == [randomness == "same"] * 3
    assert not (first == second).all(2).any()


def test_errors_are_eagers():
    for body, message in [
        (lambda _, x: vmap(F.dropout)(x), "randomness error mode"),
        (lambda _, x: vmap(lambda row: row * row.sum().item())(x), "item"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            JittableModule(Lambda(body))(torch.ones(2, 3))
        assert not torch._C._are_functorch_transforms_active()


@pytest.mark.slow
def test_a_value_may_be_read_inside_grad():
    def forward(_, x):
        return grad(lambda x: (x.sin() if x.sum() > 0 else x.cos()).sum())(x)

    fast, reference = pair(Lambda(forward))
    for x in (torch.ones(3), -torch.ones(3)):
        agree(fast, reference, x)
    assert not fast.stats.eager_calls


def test_what_cannot_be_captured_runs_eagerly():
    def forward(self, x):
        def keep(row):
            self.rows = row * 2
            return row + 1

        return vmap(keep)(x)

    with pytest.warns(BridgeWarning, match="from inside torch.vmap"):
        agree(*pair(Lambda(forward)), torch.randn(2, 3))


@pytest.mark.sweep
def test_linearize_is_right():
    with warnings.catch_warnings(action="ignore"):
        model = model_of(lambda m, x: torch.func.linearize(m.net, x)[1](x))
        agree(*pair(model), torch.randn(2, 4))


@pytest.mark.slow
def test_a_pure_function_differentiates_the_weights_that_it_is_given():
    model, x = Lambda(adapted, net=mlp()), torch.randn(5, 4)
    apply, params, buffers = to_jax(copy.deepcopy(model).requires_grad_(False), strict=True)
    found = jax.grad(lambda params: apply(params, buffers, x.numpy())[0])(params)
    model(x).backward()
    same({name: as_torch(found[name]) for name in grads(model)}, grads(model))


def forces(model, ids, logits):
    def energy(weight, row):
        return (Own.apply(row) @ weight).tanh().sum()

    rows = logits.flatten(0, 1)
    slopes = vmap(grad(energy, 1), (None, 0))(model.head.weight, rows)
    return (slopes + jvp(torch.tanh, (rows,), (slopes,))[1]).view_as(logits)


@pytest.mark.sweep
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("kind", DRIVERS)
def test_every_driver(kind, on_mesh, tmp_path):
    model = Tiny(forces)
    options = (
        {"mesh": jax.make_mesh((2, 2), ("data", "model")), "sharding": "auto"} if on_mesh else {}
    )
    reference, driver = (
        copy.deepcopy(model),
        kind(model, tmp_path / "export", strict=True, **options),
    )
    for ids in torch.randint(16, (2, 8, 4)):
        same(driver(ids), driver.eager(reference, ids))


def through_attention(self, x):
    return attend(self, x[0], is_causal=True)


def through_packing(self, x):
    packed = pack_padded_sequence(x[:4].view(2, 2, 4), [2, 1], batch_first=True)
    return pad_packed_sequence(self.lstm(packed)[0])[0].square().sum()


def overwriting(self, x):
    """The history of attention's operand is the one that it had at the time."""
    y = (x[0, :, None] * self.w)[None]
    y += F.scaled_dot_product_attention(y * 1, y * 2, y * 3)
    return y.square().sum()


@pytest.mark.sweep
@pytest.mark.parametrize("energy", [through_attention, through_packing, overwriting])
def test_create_graph_through_a_whole_operator(energy):
    def forward(self, x):
        return torch.autograd.grad(energy(self, x), x, create_graph=True)[0]

    follow(*pair(model_of(forward)), torch.randn(5, 4))
