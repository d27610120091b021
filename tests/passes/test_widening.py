"""Quantised weights stay narrow: in the arguments of a program, its scratch and its residuals."""

import jax
import optax
import pytest
import torch
from helpers import agree, grads, pair, same
from language_models import causal
from quantised import quantised
from torch import nn

from torch_bridge import JittableModule

LAYERS, WIDTH = 8, 256
FLOATS = LAYERS * WIDTH * WIDTH * 4  # Bytes.


def stack(form="steps"):
    layers = [x for _ in range(LAYERS) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return quantised(nn.Sequential(*layers), form)


def memory(fast, lowered):
    found = lowered.compile(fast._core.compiler.target().xla_options).memory_analysis()
    return found.argument_size_in_bytes, found.temp_size_in_bytes


@pytest.mark.parametrize(
    "precision", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("bfloat16", "int8"))]
)
def test_a_call_has_one_float_copy_at_a_time(precision, no_grad):
    fast = JittableModule(stack(), precision=precision)
    arguments, scratch = memory(fast, fast.lower(torch.randn(4, WIDTH)))
    assert arguments < 0.27 * FLOATS and scratch < 0.3 * FLOATS


@pytest.mark.slow
def test_without_the_pass_it_has_all(no_grad):
    fast = JittableModule(stack(), skip_passes="widening")
    assert memory(fast, fast.lower(torch.randn(4, WIDTH)))[1] > 0.8 * FLOATS


@pytest.mark.slow
def test_backward_makes_its_own_copies():
    model, x = stack(), torch.randn(4, WIDTH)
    fast, reference = pair(model, strict=True)
    fast(x)
    saved, before = [], {id(array): array for array in jax.live_arrays()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fast(x)
    kept = [*saved, *(array for array in jax.live_arrays() if id(array) not in before)]
    assert 0 < sum(each.nbytes for each in kept) < 0.3 * FLOATS
    y.sum().backward()
    reference(x).sum().backward()
    same(grads(model), grads(reference))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"remat": nn.Linear}, {"accumulate": 2}], ids=str)
@pytest.mark.parametrize("form", ["steps", pytest.param("nf4", marks=pytest.mark.sweep)])
def test_a_train_step_keeps_no_copies(form, options):
    model, x = stack(form), torch.randn(4, WIDTH)
    fast, reference = pair(model, strict=True)
    step = fast.train_step(lambda m, x: m(x).square().mean(), optax.sgd(1), **options)
    assert memory(fast, step.lower(x))[1] < 0.7 * FLOATS
    step(x)
    reference(x).square().mean().backward()
    same(fast.state_dict()["0.bias"], reference[0].bias - reference[0].bias.grad)


@pytest.mark.sweep
def test_decoding_keeps_no_copies():
    model = causal(hidden_size=128, intermediate_size=512, num_hidden_layers=4)
    floats = sum(parameter.nbytes for parameter in model.parameters())
    fast = JittableModule(quantised(model))
    for lowered in fast.lower_generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=4):
        assert sum(memory(fast, lowered)) < 0.6 * floats


def test_a_convolution_and_a_table(no_grad):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randint(-9, 9, (7, 3), dtype=torch.int8))
            self.register_buffer("kernel", torch.randint(-9, 9, (2, 3, 2), dtype=torch.int8))

        def forward(self, ids):
            rows = nn.functional.embedding(ids, self.table * 0.5)
            return nn.functional.conv1d(rows.mT, self.kernel * 0.25)

    fast, reference = pair(Net(), strict=True)
    agree(fast, reference, ids := torch.randint(7, (2, 5)))
    assert fast.lower(ids).as_text().count("optimization_barrier") == 2
