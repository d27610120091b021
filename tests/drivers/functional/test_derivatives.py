"""JAX's derivatives of a pure function, against PyTorch's gradients of gradients."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, Product, as_torch, mlp, same
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.functional import jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torch_bridge import BridgeError, to_jax

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)
WAYS = {"f": jax.jacfwd, "r": jax.jacrev}


def array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def of_input(model, **options):
    apply, params, buffers = to_jax(model, strict=True, **options)
    return lambda x: apply(params, buffers, x)[0]


def nested(function, ways):
    """ "fr" is `jacfwd(jacrev(function))`."""
    return functools.reduce(lambda inner, way: WAYS[way](inner), reversed(ways), function)


def eager(function, order, x):
    for _ in range(order):
        function = functools.partial(jacobian, function, create_graph=True)
    with sdpa_kernel(SDPBackend.MATH):
        return function(x)


def agree(function, model, ways, x):
    same(as_torch(nested(function, ways)(array(x))), eager(model, len(ways), x), atol=1e-4)


class Skewed(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.round() * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * x.cos() * weight, gradient * x * weight


def peculiar():
    def forward(self, x):
        with torch.no_grad():
            scale = self.net(x)
        return self.net(Skewed.apply(x, self.w)) * scale * self.net(x.detach() * x)

    return Lambda(forward, net=mlp(), w=nn.Parameter(torch.randn(4)))


@pytest.mark.parametrize(
    "ways",
    ["f", "fr", slow("rf"), *map(sweep, ["ff", "rr", "ffr", "rfr", "frf", "rrf"])],
)
def test_every_nest_honours_detach_no_grad_and_a_custom_backward(ways):
    model = peculiar()
    agree(jax.jit(of_input(model)), model, ways, torch.randn(4))


@pytest.mark.slow
def test_a_hessian_times_a_vector_by_tied_and_custom_weights():
    model, x = peculiar(), torch.randn(4)
    model.net.append(nn.Linear(3, 8)).append(nn.Linear(8, 3))
    model.net[-1].weight = model.net[2].weight
    weights = dict(model.named_parameters())
    vectors = [torch.randn_like(weight) for weight in weights.values()]
    apply, params, buffers = to_jax(model)
    slopes = jax.grad(lambda p: jnp.sin(apply(p, buffers, array(x))[0]).sum())
    _, pull_back = jax.vjp(slopes, params)
    (got,) = pull_back(dict(zip(weights, map(array, vectors))))
    first = torch.autograd.grad(model(x).sin().sum(), [*weights.values()], create_graph=True)
    want = torch.autograd.grad(first, [*weights.values()], vectors)
    same(tuple(as_torch(got[name]) for name in weights), want)


def scanned(function):
    return lambda x: jax.lax.scan(lambda _, s: (None, function(x * s)), None, jnp.ones(2))[1][1]


def branched(function):
    return lambda x: jax.lax.cond(x[0] < 99, function, lambda x: jnp.zeros(3), x)


def mapped(function):
    return lambda x: jax.vmap(function, 1)(jnp.stack([2 * x, x], 1))[1]


def on_a_mesh(function):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    return jax.jit(lambda x: split(jnp.stack([2 * x, x]))[1])


@pytest.mark.parametrize("ways", [slow("f"), *map(sweep, ["fr", "ff", "rf", "rr"])])
@pytest.mark.parametrize("around", [scanned, branched, mapped, on_a_mesh, jax.checkpoint])
def test_through_jaxs_other_transformations(around, ways):
    model = peculiar()
    agree(around(of_input(model)), model, ways, torch.randn(4))


@pytest.mark.sweep
def test_forward_over_reverse_on_explicit_axes():
    model, x = mlp(), torch.randn(8, 4)
    function, mesh = of_input(model), jax.make_mesh((4,), ("data",))
    split = jax.device_put(array(x), NamedSharding(mesh, P("data")))
    slopes = jax.grad(lambda x: (function(x) ** 2).sum())
    with jax.set_mesh(mesh):
        _, got = jax.jit(lambda x: jax.jvp(slopes, (x,), (x,)))(split)
    same(as_torch(got), torch.autograd.functional.hvp(lambda x: model(x).square().sum(), x, x)[1])


def attending(self, x):
    x = (x[:, None] * self.w)[None, None]
    return F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True).sum((0, 1, 2))


def grouped(self, x):
    ends = torch.tensor([1, 4], dtype=torch.int32)
    rows = x[:, None] * self.w
    return torch._grouped_mm(rows, torch.stack([rows, self.w]), ends).sum(0).sin()


LAYERS = {
    "attention": attending,
    "lstm": lambda self, x: self.lstm(x[:, None] * self.w)[0].sum(0),
    "checkpoint": lambda self, x: checkpoint(attending, self, x, use_reentrant=False),
    "complex": lambda self, x: (torch.fft.fft(x) * torch.complex(x, self.w[0])).abs(),
    "in place": lambda self, x: (x @ self.w).index_add_(0, torch.tensor([0, 0]), x[:2] ** 3).sin(),
    "inner gradient": lambda self, x: torch.func.grad(lambda x: (x @ self.w).tanh().sum())(x),
}


@pytest.mark.parametrize("ways", ["f", "fr", "rf"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep
def test_through_layers(name, ways):
    model = Lambda(LAYERS[name], w=torch.randn(4, 4), lstm=nn.LSTM(4, 2))
    agree(of_input(model), model, ways, torch.randn(4))


@pytest.mark.sweep
@pytest.mark.parametrize("ways", ["f", "fr"])
def test_through_a_grouped_product(ways):
    def plain(x):
        rows = x[:, None] * model.w
        return torch.cat([rows[:1] @ rows, rows[1:] @ model.w]).sum(0).sin()

    model = Lambda(grouped, w=torch.randn(4, 4))
    agree(of_input(model), plain, ways, torch.randn(4))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["xla", "pallas"])
def test_forward_mode_through_fused_attention(kernels):
    model = Lambda(lambda _, x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
    x, vector = torch.randn(2, 1, 1, 2048 if kernels == "xla" else 128, 8)
    function = of_input(model, kernels=kernels)
    square = "x".join([str(x.shape[2])] * 2) + "xf32"
    assert square not in jax.jit(function).lower(array(x)).as_text() or kernels == "pallas"
    got = jax.jvp(function, (array(x),), (array(vector),))
    with sdpa_kernel(SDPBackend.MATH):
        same(tuple(map(as_torch, got)), torch.func.jvp(model, (x,), (vector,)), atol=1e-4)


@pytest.mark.sweep
def test_every_derivative_drops_the_same_entries():
    def forward(self, x):
        values = x.view(1, 1, 8, 1) ** 3
        blank = torch.zeros(1, 1, 8, 1)
        return F.dropout(F.scaled_dot_product_attention(blank, blank, values, dropout_p=0.5)).sum()

    apply, x = to_jax(Lambda(forward))[0], jnp.linspace(1, 2, 8)

    def cubic(x):
        return apply({}, {}, x, rng=jax.random.key(0))[0]

    assert cubic(x) > 0
    same(as_torch(jax.jacfwd(cubic)(x) @ x), as_torch(3 * cubic(x)))
    same(as_torch(x @ jax.hessian(cubic)(x) @ x), as_torch(6 * cubic(x)))


@pytest.mark.sweep
def test_complex_derivatives_follow_jaxs_convention():
    x = array(torch.randn(3, dtype=torch.cfloat))
    ours = of_input(Lambda(lambda _, x: x * x * x.conj()))
    for derive in (
        lambda f: jax.jvp(f, (x,), (x * 1j + 1,))[1],
        lambda f: jax.jvp(jax.grad(lambda x: f(x).imag.sum()), (x,), (x * 1j + 1,))[1],
        lambda f: jax.grad(lambda x: jax.vjp(f, x)[1](x)[0].imag.sum())(x),
    ):
        same(as_torch(derive(ours)), as_torch(derive(lambda x: x * x * x.conj())))


@pytest.mark.slow
def test_linear_functions_can_be_transposed():
    model, x, vector = mlp(), torch.randn(4), torch.randn(4)
    function, want = of_input(model), eager(model, 1, x)
    out, push = jax.linearize(function, array(x))
    same(as_torch(push(array(vector))), want @ vector)
    same(as_torch(jax.linear_transpose(push, array(x))(out)[0]), model(x) @ want)
    pull = jax.vjp(function, array(x))[1]
    same(as_torch(jax.linear_transpose(pull, out)((array(vector),))[0]), want @ vector)
    layer = nn.Linear(4, 3, bias=False)
    same(as_torch(jax.linear_transpose(of_input(layer), array(x))(out)[0]), model(x) @ layer.weight)


def test_state_and_shared_results_under_forward_mode():
    model = Lambda(lambda m, x: (m.norm(x), m.norm.weight * 2), norm=nn.BatchNorm1d(2))
    x, vector = torch.randn(2, 3, 5, 2)
    apply, params, buffers = to_jax(model)
    each = jax.vmap(lambda x: apply(params, buffers, x), out_axes=((0, None), 0))
    (_, after), ((got, _), moved) = jax.jvp(each, (array(x),), (array(vector),))
    same(as_torch(got[1]), torch.autograd.functional.jvp(model.norm, x[1], vector[1])[1])
    same(as_torch(after["norm.running_mean"][1]), model.norm.running_mean)
    assert not moved["norm.running_mean"].any()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].exp()


@pytest.mark.slow
def test_a_backward_that_clips_has_a_second_derivative_and_no_forward_mode():
    model, x = Lambda(lambda _, x: Clipped.apply(x.sin())), torch.tensor([0.2, 1.5])
    function = of_input(model)
    agree(lambda x: (function(x) ** 2).sum(), lambda x: model(x).square().sum(), "rr", x)
    with pytest.raises(BridgeError, match="not linear"):
        jax.jacfwd(function)(array(x))


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: Once.apply(x) * x,
        slow(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * x),
        slow(lambda _, x: checkpoint(torch.sin, x, use_reentrant=True) * x),
    ],
)
def test_a_backward_without_a_derivative_has_forward_mode_and_no_second_derivative(body):
    model, x = Lambda(body), torch.randn(3, requires_grad=True)
    model(x).sum().backward()
    same(as_torch(jax.jacfwd(of_input(model))(array(x)).sum(0)), x.grad)
    with pytest.raises(BridgeError, match="order 2"):
        jax.hessian(of_input(model))(array(x))


@pytest.mark.sweep
def test_sizes_that_vary_are_not_padded_and_those_from_values_are_refused():
    model = nn.Linear(2, 1)
    apply, params, buffers = to_jax(model)
    for length in (3, 5, 6, 7):
        x = torch.randn(length, 2)

        def loss(params, x=x):
            return (apply(params, buffers, x.numpy())[0] ** 2).sum()

        jax.grad(loss)(params)
        same(as_torch(jax.hessian(loss)(params)["weight"]["weight"][0, :, 0]), 2 * x.T @ x)
    with pytest.raises(BridgeError, match="padded"):
        jax.jacfwd(of_input(Lambda(lambda _, x: x[x > 0].sum())))(jnp.ones(3))


def test_a_gradient_runs_each_product_once():
    apply, params, buffers = to_jax(mlp())
    slopes = jax.value_and_grad(lambda p, x: apply(p, buffers, x)[0].sum())
    text = jax.jit(slopes).lower(params, jnp.ones((32, 4))).as_text()
    assert text.count("stablehlo.dot_general") == 2 + 3


def test_an_input_that_is_returned_has_its_derivative():
    function, x = of_input(nn.Dropout().eval()), jnp.ones(2)
    for derive in WAYS.values():
        same(as_torch(derive(function)(x)), torch.eye(2))


@pytest.mark.slow
def test_forward_mode_through_divisions_and_scatters():
    model = Lambda(lambda _, x: torch.stack([x.mean(), x.log().max(0)[0], (x / x.sum()).std()]))
    agree(of_input(model), model, "f", torch.rand(5) + 1)


def test_a_frozen_parameter_that_a_function_takes_has_its_gradient():
    weight = nn.Parameter(torch.ones(2), requires_grad=False)
    apply, params, buffers = to_jax(Lambda(lambda m, x: Product.apply(x, m.w), w=weight))
    found = jax.grad(lambda params: apply(params, buffers, jnp.full(2, 3.0))[0].sum())(params)
    assert found["w"].tolist() == [3, 3] and not weight.requires_grad


def test_an_argument_that_is_written_without_grad_keeps_its_history():
    model = Lambda(torch.no_grad()(lambda _, x: x.mul_(2)))
    (apply, params, buffers), x = to_jax(model), torch.ones(2, requires_grad=True)
    want = torch.autograd.grad(model(x.clone()).sum(), x)[0]
    found = jax.grad(lambda x: apply(params, buffers, x)[0].sum())(jnp.ones(2))
    assert found.tolist() == want.tolist() == [1, 1]
