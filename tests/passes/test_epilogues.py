import jax
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Lambda, as_torch, same
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    CUSTOM_CALLS,
    agree_with_gradients,
    graph_of,
    lowered_for,
    outcome,
    small_tiles,
)
from torch import nn

from torch_bridge import JittableModule, to_jax
from torch_bridge.ir.graph import inputs_of, outputs_of
from torch_bridge.ops.fused_product import fused_product
from torch_bridge.passes.epilogues import fuse_epilogues
from torch_bridge.targets.cuda import HAS_TRITON

PALLAS = {"kernels": "pallas"}
# Each takes the value so far, the product itself, and another tensor.
STEPS = {
    "add": lambda y, first, other: y + other,
    "subtract": lambda y, first, other: torch.sub(other, y, alpha=0.5),
    "gate": lambda y, first, other: y * other.sigmoid(),
    "scale": lambda y, first, other: y * 0.3,
    "divide": lambda y, first, other: y / (2 + other * other),
    "gelu": lambda y, first, other: F.gelu(y),
    "gelu_tanh": lambda y, first, other: F.gelu(y, approximate="tanh"),
    "silu": lambda y, first, other: F.silu(y),
    "softplus": lambda y, first, other: F.softplus(y),
    "twice": lambda y, first, other: y * y.tanh(),
    "residual": lambda y, first, other: y + first,
    "where": lambda y, first, other: torch.where(other > 0, y, -y),
    "cast": lambda y, first, other: y.float(),
    "transposed": lambda y, first, other: (y.mT * 0.5).mT,
    "reduced": lambda y, first, other: y - y.mean(-1, keepdim=True),
}


class Chain(nn.Module):
    def __init__(self, inner, columns, bias, steps):
        super().__init__()
        self.linear, self.steps = nn.Linear(inner, columns, bias), steps

    def forward(self, x, *others):
        y = first = self.linear(x)
        results = []
        for (name, is_returned), other in zip(self.steps, others):
            results += [y] * is_returned
            y = STEPS[name](y, first, other)
        return y, *results


@st.composite
def chains(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    *leading, inner, columns = (
        draw(st.sampled_from(sizes)) for sizes in ([2, 1], [19, 8, 1], [37, 16, 1], [21, 32, 1])
    )
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    step = st.tuples(st.sampled_from(sorted(STEPS)), st.booleans())
    steps = draw(st.lists(step, min_size=2, max_size=5))
    whole = (*leading, columns)
    shapes = [whole, (columns,), (*leading, 1), (), whole[1:], (leading[0], 1, columns)]
    shapes = [(*leading, inner), *(draw(st.sampled_from(shapes)) for _ in steps)]
    module = Chain(inner, columns, draw(st.booleans()), steps).to(dtype)
    return module, [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    "examples",
    [3, pytest.param(8, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.sweep)],
)
def test_random_epilogues_in_values_and_gradients(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(["mosaic", *["triton"] * HAS_TRITON]), chains())
    def run(form, chain):
        module, inputs = chain
        want = jax.tree.leaves(outcome(module, inputs))
        module.zero_grad()
        with small_tiles(form):
            got = outcome(JittableModule(module, strict=True, **PALLAS), inputs)
        # A gradient is a sum, whose rounding goes by the size of its terms.
        rounding = {torch.float32: 1e-5}.get(inputs[0].dtype, 4 * torch.finfo(inputs[0].dtype).eps)
        for mine, eager in zip(jax.tree.leaves(got), want, strict=True):
            same(mine, eager, rtol=0, atol=rounding * max(1, eager.abs().max().item()))

    run()


def after_linear(body):
    return Lambda(lambda self, x, *rest: body(self.linear(x), *rest), linear=nn.Linear(5, 6))


def fused(module, *inputs):
    """The one epilogue of a module, and the names of the operators that stay outside."""
    nodes = fuse_epilogues(graph_of(module, *inputs)).nodes
    (epilogue,) = [node.args[3] for node in nodes if node.target is fused_product]
    names = {node.target.__name__.partition(".")[0] for node in nodes if node.op == "call_function"}
    return epilogue, names - {"view", "getitem", "fused_product"}


def test_every_array_of_an_epilogue_is_an_input():
    module = after_linear(lambda y, rows, whole: (F.gelu(y * rows) * y + whole).bfloat16())
    epilogue, outside = fused(module, torch.ones(2, 3, 5), torch.ones(2, 3, 1), torch.ones(2, 3, 6))
    assert not outside
    assert [n.meta["spec"].shape for n in inputs_of(epilogue)] == [(6, 6), (1, 6), (6, 1), (6, 6)]
    assert [n.meta["spec"].dtype for n in outputs_of(epilogue)] == [torch.bfloat16]


def test_an_intermediate_that_is_needed_outside_is_a_second_result():
    module = after_linear(lambda y: (y.relu(), y.sum()))
    epilogue, outside = fused(module, torch.ones(3, 5))
    assert (len(outputs_of(epilogue)), outside) == (2, {"sum"})


@pytest.mark.parametrize(
    ("body", "other", "left_alone"),
    [
        (lambda y, other: y + other, (6, 6), {"add"}),
        (lambda y, other: y * other, (3, 2, 6, 6), {"mul"}),
        (lambda y, other: y + y.transpose(1, 2), (), {"add", "transpose"}),
        (lambda y, other: y.view(6, 12) + other, (12,), {"add"}),
    ],
)
def test_what_is_no_function_of_one_tile_is_left_alone(body, other, left_alone):
    module, inputs = after_linear(body), (torch.randn(2, 6, 5), torch.randn(other))
    assert fused(module, *inputs)[1] == left_alone
    with torch.no_grad():
        same(JittableModule(module, **PALLAS)(*inputs), module(*inputs))


def test_a_fused_graph_means_the_same_in_pytorch():
    module = Lambda(lambda self, a, b: F.silu(a @ b.t()) * (a @ a.t()) + 1)
    inputs = torch.randn(4, 3), torch.randn(4, 3)
    graph = fuse_epilogues(graph_of(module, *inputs))
    same(torch.fx.Interpreter(module, graph=graph).run(*inputs)[0], module(*inputs))


@pytest.mark.parametrize("form", ["mosaic", "triton"])
def test_jax_differentiates_the_kernel(form):
    module, x = after_linear(lambda y: F.elu(y) * y.detach()), torch.randn(2, 10, 5)
    module(x).sum().backward()
    apply, params, buffers = to_jax(module, **PALLAS)
    with small_tiles(form):
        function = jax.grad(lambda params: apply(params, buffers, x.numpy())[0].sum())
        assert "pallas_call" in str(jax.make_jaxpr(function)(params))
        gradients = function(params)
    for name, parameter in module.named_parameters():
        same(as_torch(gradients[name]), parameter.grad)


def test_the_error_function_that_a_gpu_kernel_uses():
    x = torch.cat([torch.linspace(-6, 6, 250), torch.tensor([1e-20, torch.inf, torch.nan])])[
        :, None
    ]
    module = Lambda(lambda self, x: (x @ torch.ones(1, 1)).erf())
    with small_tiles("triton"):
        same(JittableModule(module, **PALLAS)(x), module(x), rtol=1e-6, atol=0)


@pytest.mark.slow
def test_products_that_the_kernel_takes_and_leaves():
    def body(self, a, b):
        scaled = torch.addmm(a[0], a[1], b[0], beta=0.5, alpha=2)
        return a @ b, scaled, a[0].double() @ b[0].double(), a[0, :0] @ b[0]

    inputs = [torch.randn(2, 3, 3, requires_grad=True) for _ in "ab"]
    agree_with_gradients(Lambda(body), *inputs, options=PALLAS)


def transformer(name):
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    else:
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    mask = torch.ones(2, 19, dtype=torch.int64)
    mask[1, 13:] = 0
    module = Lambda(lambda self, *given: self.model(*given)[0], model=model.eval())
    return module, torch.randint(50, (2, 19)), mask


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.slow
def test_transformers_with_the_kernels_on(name):
    module, *inputs = transformer(name)
    # The gradients of the embeddings reach 100, and their rounding goes with that.
    wrapped = agree_with_gradients(module, *inputs, options=PALLAS, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert "stablehlo.while" in wrapped.lower(*inputs).as_text()


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_transformers_lower_for_accelerators(name, platform):
    text = lowered_for(platform, *transformer(name))
    assert all(word in text for word in (CUSTOM_CALLS[platform], "matmul", "attention"))


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_epilogues_lower_for_accelerators(platform, dtype):
    names = [name for name in STEPS if name not in ("transposed", "reduced")]
    module = Chain(600, 300, True, [(name, name == "silu") for name in names]).to(dtype)
    shapes = [(270, 600), *[[(270, 300), (300,), (270, 1), ()][n % 4] for n in range(len(names))]]
    text = lowered_for(platform, module, *(torch.ones(shape, dtype=dtype) for shape in shapes))
    assert CUSTOM_CALLS[platform] in text
    assert "stablehlo.dot_general" not in text
