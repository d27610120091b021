import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import Lambda, as_torch, same
from jax.experimental import pallas as pl
from kernel_cases import agree_with_gradients, outcome
from torch import nn

from torch_bridge import BridgeError, JittableModule, jax_op, to_jax

TABLE = np.ones((3, 2), np.float32)


@jax_op
def mix(x, others, *, power=2):
    return {"sum": x**power + others[0] @ others[1], "best": x.argmax(-1), "none": None}


def mix_in_torch(x, others, *, power=2):
    return {"best": x.argmax(-1).int(), "none": None, "sum": x**power + others[0] @ others[1]}


def kernel_call(x, interpret=True):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] ** 3

    block = pl.BlockSpec((2, x.shape[1]), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        kernel, shape, grid=(len(x) // 2,), in_specs=[block], out_specs=block, interpret=interpret
    )(x)


cube = jax.custom_vjp(lambda x: kernel_call(x))
cube.defvjp(lambda x: (kernel_call(x), x), lambda x, grad: (3 * x * x * grad,))


def with_cube():
    """A model with a Pallas kernel in it, and its twin in PyTorch."""
    model = Lambda(lambda self, x: self.op(self.linear(x)), linear=nn.Linear(3, 4), op=jax_op(cube))
    twin = copy.deepcopy(model)
    twin.op = lambda x: x**3
    return model, twin


def test_nests_static_keywords_and_gradients():
    def module(op):
        return Lambda(lambda self, x, *others: op(x, others, power=3)["sum"])

    inputs = [torch.randn(3, 3, requires_grad=wanted) for wanted in (True, False, True)]
    same(mix(inputs[0], inputs[1:]), mix_in_torch(inputs[0], inputs[1:]))
    same(outcome(module(mix), inputs), outcome(module(mix_in_torch), inputs))
    agree_with_gradients(module(mix), *inputs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype):
    op, x = jax_op(lambda x: jnp.sin(x) * x), torch.randn(2, dtype=dtype, requires_grad=True)
    assert torch.autograd.gradcheck(op, x)
    assert torch.autograd.gradgradcheck(op, x)


def test_a_custom_gradient_is_used():
    through = jax.custom_vjp(lambda x: jnp.round(x))
    through.defvjp(lambda x: (jnp.round(x), None), lambda _, grad: (2 * grad,))
    op, x = jax_op(through), torch.randn(3, requires_grad=True)
    for module in (op, JittableModule(Lambda(lambda self, x: op(x)))):
        same(torch.autograd.grad(module(x).sum(), x)[0], torch.full((3,), 2.0))


def test_dtypes_are_the_usual_ones_and_integers_keep_their_bits():
    op = jax_op(lambda x, n: (x * jnp.ones(2), n + 1))
    wrapped = JittableModule(Lambda(lambda self, *given: op(*given)))
    for x, n in [(torch.ones(2), torch.tensor(2**40)), (torch.ones(2), torch.tensor(1).int())]:
        same(op(x, n), (x, n + 1))
        same(wrapped(x, n), (x, n + 1))
    half = torch.ones(2, 3, dtype=torch.bfloat16).t()
    same(jax_op(jnp.negative)(half), -half)


def test_results_have_memory_of_their_own():
    x = torch.zeros(4)
    first, second = jax_op(lambda x: (x, x))(x)
    first += 1
    same((x, second), (torch.zeros(4), torch.zeros(4)))


def test_a_kernel_is_part_of_the_program():
    (model, twin), x = with_cube(), torch.randn(8, 3, requires_grad=True)
    same(outcome(copy.deepcopy(model), [x]), outcome(twin, [x]))
    wrapped = agree_with_gradients(model, x)
    assert "callback" not in wrapped.lower(x).as_text()


def test_under_to_jax():
    (model, twin), x = with_cube(), torch.randn(8, 3)
    twin(x).sum().backward()
    apply, params, buffers = to_jax(model)
    gradients = jax.jit(jax.grad(lambda p: apply(p, buffers, x.numpy())[0].sum()))(params)
    same(as_torch(gradients["linear.weight"]), twin.linear.weight.grad)


@pytest.mark.parametrize("devices", [None, 4])
def test_in_a_train_step_and_on_a_mesh(devices):
    (model, twin), x = with_cube(), torch.randn(8, 3)
    mesh = devices and jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    wrapped = JittableModule(model, mesh=mesh)
    wrapped.train_step(lambda model, x: model(x).mean(), optax.sgd(0.1))(x)
    wrapped.write_back()
    twin(x).mean().backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    same(dict(model.state_dict()), dict(twin.state_dict()))


def test_under_torch_compile():
    (model, twin), x = with_cube(), torch.randn(8, 3)
    same(torch.compile(model, backend="eager")(x), twin(x))


def test_a_changed_scalar_is_seen_and_nothing_else_traces_again():
    scale, traces = 2.0, []

    def function(x):
        traces.append(None)
        return x * scale

    op, x = jax_op(function), torch.ones(2)
    wrapped = JittableModule(Lambda(lambda self, x: op(x)), strict=True)
    for scale in (2.0, 2.0, 3.0, 3.0):
        same((op(x), wrapped(x)), (x * scale, x * scale))
    assert len(traces) == 2


def closures():
    array, tensor, layer = jnp.ones((3, 2)), torch.ones(3, 2), nn.Linear(2, 3)
    held = {"weight": array}
    backward = jax.custom_vjp(lambda x: x)
    backward.defvjp(lambda x: (x, None), lambda _, grad: (grad * array,))

    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] * array

    return {
        "jax": lambda x: x * array,
        "global": lambda x: x * (TABLE + 1),
        "tensor": lambda x: x * tensor,
        "attribute": lambda x: x * layer.weight,
        "entry": lambda x: x * held["weight"],
        "default": lambda x, y=array: x * y,
        "partial": functools.partial(jnp.multiply, array),
        "jit": jax.jit(lambda x: x * array),
        "backward": backward,
        "kernel": pl.pallas_call(kernel, jax.ShapeDtypeStruct((3, 2), np.float32), interpret=True),
    }


@pytest.mark.parametrize("kind", list(closures()))
def test_a_captured_array_is_refused(kind):
    op = jax_op(closures()[kind])
    for call in (op, JittableModule(Lambda(lambda self, x: op(x)))):
        with pytest.raises(BridgeError, match=r"\(3, 2\) and dtype float32. Pass it as an argu"):
            call(torch.ones(3, 2))


def test_scalars_beside_arrays_and_arrays_made_inside_are_fine():
    layer, settings = nn.LayerNorm(2), {"scale": 2, "table": TABLE}
    op = jax_op(lambda x: x * jnp.array([1.0, 2.0]) * settings["scale"] + layer.eps)
    same(op(torch.ones(2)), torch.tensor([2.0, 4.0]) + layer.eps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jax_op(3), "takes a JAX function"),
        (lambda x: jax_op(jnp.add)(x, TABLE), "torch.as_tensor"),
        (lambda x: jax_op(jnp.add)(x, x[:, :2]), r"failed on \(float32\[2, 3\], float32\[2, 2\]"),
        (lambda x: jax_op(jnp.add)(x, dataclasses.make_dataclass("Plain", [])()), "hashable"),
        (lambda x: jax_op(lambda x: None)(x), "returns no array"),
        (lambda x: jax_op(kernel_call)(x, interpret=False), "can only interpret"),
        (lambda x: jax_op(kernel_call)(x).sum().backward(), "needs a custom_vjp"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(BridgeError, match=message):
        call(torch.ones(2, 3, requires_grad=True))


def test_an_operator_can_be_pickled_and_called_from_jax():
    assert pickle.loads(pickle.dumps(mix)) is mix
    op, x = pickle.loads(pickle.dumps(jax_op(kernel_call))), torch.randn(2, 3)
    same(jax_op(lambda x: 2 * op(x))(x), 2 * x**3)
