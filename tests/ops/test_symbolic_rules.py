"""The common rules serve every size in one exported program, with and without 64-bit types."""

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import torch_bridge.ops  # noqa: F401  (registers the rules)
from torch_bridge.ir.dtypes import jax_dtype
from torch_bridge.ir.schemas import overloads, schema_of
from torch_bridge.ops.registry import Context, apply_rule
from torch_bridge.targets import PORTABLE
from torch_bridge.xla.status import Status

# The arguments, from a size n, floats x of shape (n, 4), and indices i of shape (n,) below 2.
CALLS = {
    "_log_softmax.default": lambda n, x, i: (x, 0, False),
    "_softmax.default": lambda n, x, i: (x, 0, False),
    "add.Tensor": lambda n, x, i: (i, n),
    "arange.start_step": lambda n, x, i: (n, 3 * n, 2),
    "argmax.default": lambda n, x, i: (x, 0),
    "cat.default": lambda n, x, i: ([x, x],),
    "clamp.default": lambda n, x, i: (i, 1, n - 1),
    "constant_pad_nd.default": lambda n, x, i: (x, [1, 0, 0, n]),
    "cumsum.default": lambda n, x, i: (i, 0),
    "div.Tensor": lambda n, x, i: (x, n),
    "embedding.default": lambda n, x, i: (x, i),
    "expand.default": lambda n, x, i: (x, [n, -1, -1]),
    "eye.default": lambda n, x, i: (n,),
    "floor_divide.Scalar": lambda n, x, i: (i, n),
    "full.default": lambda n, x, i: ([n], n),
    "gather.default": lambda n, x, i: (x, 1, i[:, None]),
    "index.Tensor": lambda n, x, i: (x, [i, i]),
    "index_add.default": lambda n, x, i: (x, 0, i, x),
    "index_put.default": lambda n, x, i: (x, [i > 0], x[0]),
    "index_select.default": lambda n, x, i: (x, 0, i),
    "isin.Tensor_Tensor": lambda n, x, i: (i, i),
    "lt.Scalar": lambda n, x, i: (i, n),
    "masked_scatter.default": lambda n, x, i: (x, x > 0, -x),
    "max.dim": lambda n, x, i: (x, 0),
    "mean.dim": lambda n, x, i: (x, [0]),
    "repeat.default": lambda n, x, i: (x, [n, 2, 1]),
    "roll.default": lambda n, x, i: (x, [1], [0]),
    "scatter.value": lambda n, x, i: (x, 1, i[:, None], 1.0),
    "searchsorted.Tensor": lambda n, x, i: (i.cumsum(), i),
    "select.int": lambda n, x, i: (x, 0, -1),
    "select_scatter.default": lambda n, x, i: (x, x[0], 0, n - 1),
    "slice.Tensor": lambda n, x, i: (x, 0, -2, 2**63 - 1),
    "slice_scatter.default": lambda n, x, i: (x, x[:-1], 0, 1, n),
    "sort.default": lambda n, x, i: (x, 0, True),
    "split_with_sizes.default": lambda n, x, i: (x, [1, n - 1]),
    "topk.default": lambda n, x, i: (x, 2, 0),
    "triu.default": lambda n, x, i: (x, 3 - n),
    "unfold.default": lambda n, x, i: (x, 0, 2, 1),
    "var.correction": lambda n, x, i: (x, [0]),
    "view.default": lambda n, x, i: (x, [2 * n, -1]),
}


def _inputs(n):
    return np.random.default_rng(0).normal(size=(n, 4)).astype("f"), np.arange(n) % 2


def _eager(name, n):
    args = pytree.tree_map_only(np.ndarray, torch.tensor, CALLS[name](n, *_inputs(n)))
    return next(overloads(name))(*args)


def _lowered(name, x, i):
    n, operator = x.shape[0], next(overloads(name))

    def struct(small, large):
        shape = [a + (b - a) * (n - 5) if a != b else a for a, b in zip(small.shape, large.shape)]
        return jax.ShapeDtypeStruct(shape, jax_dtype(small.dtype))

    small, large = (pytree.tree_leaves(_eager(name, size)) for size in (5, 6))
    ctx = Context(PORTABLE, list(map(struct, small, large)), "", Status(), None, None)
    schema = schema_of(operator)
    args, kwargs = schema.arrange(schema.bind(CALLS[name](n, x, i), {}))
    return jax.tree.leaves(apply_rule(operator, ctx, args, kwargs))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x64", [True, False])
def test_one_program_for_every_size(x64):
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 2"])
    with jax.enable_x64(x64):
        specs = jax.ShapeDtypeStruct((n, 4), "f"), jax.ShapeDtypeStruct((n,), jax_dtype(torch.long))
        program = jax.jit(lambda x, i: {name: _lowered(name, x, i) for name in CALLS})
        results = jax.export.export(program)(*specs).call(*_inputs(9))
    for name, got in results.items():
        for ours, theirs in zip(got, pytree.tree_leaves(_eager(name, 9)), strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, 1e-6, err_msg=name)
