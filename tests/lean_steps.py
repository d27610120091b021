"""Train steps whose last graph can be looked at, and their comparison with eager PyTorch."""

import contextlib
import copy
from unittest import mock

import jax
import optax
import torch
from helpers import same

from torch_bridge import JittableModule
from torch_bridge.ops.scanning import scan
from torch_bridge.passes import chunks, pipeline
from torch_bridge.state.convert import copy_to_torch


def square_mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])


def line_mesh():
    return jax.make_mesh((4,), ("data",), devices=jax.devices()[:4])


@contextlib.contextmanager
def graphs():
    """By the name of each pass, the graph that it last gave."""
    seen = {}
    with mock.patch.object(pipeline, "observers", [*pipeline.observers, seen.__setitem__]):
        yield seen


def rounds(graph):
    return [node.args[0] for node in graph.nodes if node.target is scan]


def small_chunks(rows=4):
    """Inside, a head of a few rows counts as large."""
    return mock.patch.multiple(chunks, _FEWEST_ROWS=rows, _FEWEST_SCORES=1, _ROWS_PER_FEATURE=0)


def gradients_of(fast, loss_fn, batch, **options):
    """What a step returns, and the gradients, which this optimizer keeps."""
    step = fast.train_step(loss_fn, optax.chain(optax.trace(0.0), optax.scale(0)), **options)
    result = step(*batch)
    return result, {name: copy_to_torch(x) for name, x in step.opt_state[0].trace.items()}


def agrees_with_eager(model, loss_fn, batch, wrapper=None, tolerance=None, **options):
    """Asserts that, and gives the graphs."""
    reference = copy.deepcopy(model)
    want = loss_fn(reference, *batch)
    (want[0] if isinstance(want, tuple) else want).backward()
    fast = JittableModule(model, **wrapper or {})
    with graphs() as seen:
        got, gradients = gradients_of(fast, loss_fn, batch, **options)
    same(got, want, **tolerance or {})
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    assert gradients.keys() == trained.keys()
    for name, p in trained.items():
        eager = torch.zeros_like(p) if p.grad is None else p.grad
        same(gradients[name], eager, where=name, **tolerance or {})
    same(dict(fast.state_dict()), dict(reference.state_dict()), **tolerance or {})
    return seen


def scratch(model, loss_fn, batch, wrapper=None, **options):
    step = JittableModule(model, **wrapper or {}).train_step(loss_fn, optax.sgd(0.1), **options)
    return step.compile(*batch).memory_analysis().temp_size_in_bytes
