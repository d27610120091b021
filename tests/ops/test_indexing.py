"""Indexing: torch's results, torch's errors, and one program wherever the shapes allow it."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, same
from hypothesis import strategies as st
from rule_cases import NAN, both_raise, bridged, cases, few_examples, floats, matches

from torch_bridge import JittableModule

t = torch.tensor
CUBE, TABLE = floats(3, 4, 5), floats(4, 3)


def _assigned(x, subscript, values):
    x = x.clone()
    x[subscript] = values
    return x


@cases(
    apart=(lambda x, i, j: x[i, :, j], CUBE, t([[0], [-1]]), t([1, -2, 4])),
    adjacent=(lambda x, i, j: x[:, i, j], CUBE, t([[0], [-1]]), t([1, -2, 4])),
    no_indices=(lambda x, i: (x[i], x.index_select(1, i)), CUBE, torch.zeros(0, dtype=torch.long)),
    one_slice=(lambda x, i, y: x.index_copy(1, i, y), CUBE, t([2]), floats(3, 1, 5)),
    accumulate=(lambda x, i: x.index_put((i,), t(1.0), accumulate=True), TABLE, t([1, 1, -3])),
    small_gather=(lambda x, i: x.gather(1, i), TABLE, t([[2, 0, 0, 1]])),
    small_scatter=(lambda x, i: x.scatter(1, i, -x), TABLE, t([[2, 0]])),
    bool_scatter=(lambda x, i: x.scatter_add(0, i, ~x), t([True, False]), t([1, 1])),
    integer_mean=(lambda x, i: x.scatter_reduce(0, i, x - 9, "mean"), t([1, 2, 4]), t([0, 0, 2])),
    nan_maximum=(lambda x, i: x.scatter_reduce(0, i, x, "amax"), t([1, NAN, 4]), t([0, 0, 1])),
    zero_dimensional=(lambda x, i: (x.gather(0, i), x.index_select(0, i), x.take(i)), t(2.0), t(0)),
    one_hot=(lambda i: F.one_hot(i, 4), t([[0, 3]])),
)
def test_exact_results(function, args):
    matches(function, *args, exact=True)


@cases(
    embedding=(F.embedding, t([0, 4]), TABLE),
    negative_embedding=(F.embedding, t([-1]), TABLE),
    beyond_32_bits=(F.embedding, t([2**32]), TABLE),
    index=(lambda x, i: x[:, i], TABLE, t([-4])),
    index_select=(lambda x, i: x.index_select(0, i), TABLE, t([-1])),
    gather=(lambda x, i: x.gather(1, i), TABLE, t([[3]])),
    scatter=(lambda x, i: x.scatter(1, i, 1.0), TABLE, t([[-1]])),
    index_put=(lambda x, i: _assigned(x, i, 0.0), TABLE, t([4])),
    index_copy=(lambda x, i: x.index_copy(0, i, x[:1]), TABLE, t([4])),
    index_add=(lambda x, i: x.index_add(0, i, x[:1]), TABLE, t([4])),
    take=(torch.take, TABLE, t([12])),
    one_hot=(lambda i: F.one_hot(i, 4), t([4])),
    negative_one_hot=(lambda i: F.one_hot(i, 4), t([-1])),
    values_for_a_mask=(_assigned, TABLE, t([True, True, True, False]), floats(2, 3)),
    masked_scatter=(torch.masked_scatter, TABLE, t([True, False, True]), floats(7)),
)
def test_what_eager_refuses_raises(function, args):
    both_raise(function, *args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: _assigned(x, mask, 7.0),
        lambda x, mask: _assigned(x, mask, x[0]),
        lambda x, mask: _assigned(x, (mask, t([1])), 7.0),
        lambda x, mask: x.index_put((mask, t([[0], [2]])), t(1.0), accumulate=True),
        lambda x, mask: x.masked_scatter(mask[:, None], -x),
    ],
)
def test_masked_writes_need_one_program(function):
    fast = bridged(function)
    for mask in ([True, False, True, True], [False] * 4, [False, True, False, False]):
        matches(function, TABLE, t(mask), exact=True, fast=fast)
    assert fast.stats.traces == 1


def test_values_fill_a_mask_in_order():
    fast = bridged(_assigned)
    for mask in ([True, False, True, False], [False, False, True, True]):
        matches(_assigned, TABLE, t(mask), floats(2, 3), exact=True, fast=fast)
    assert fast.stats.traces == 1


_parts = st.sampled_from([slice(None), slice(1, 3), 1, t([2, -3]), t([[1], [0]])[:1], "mask"])


@few_examples
@hypothesis.given(st.tuples(_parts, _parts, _parts))
def test_subscripts(parts):
    masks = [torch.arange(size) % (size - 1) == 0 for size in CUBE.shape]
    subscript = tuple(mask if isinstance(part, str) else part for part, mask in zip(parts, masks))

    def function(x, subscript):
        return x[subscript], _assigned(x, subscript, -x[subscript])

    matches(function, CUBE, subscript, exact=True, fast=bridged(function, strict=False))


@cases(
    row_each=(lambda x, mask, y: _assigned(x, mask, y), floats(2, 3)),
    one_row=(lambda x, mask, y: _assigned(x, mask, y), floats(3)),
    scalar=(lambda x, mask, y: _assigned(x, mask[:, None].expand(4, 3), y), floats()),
    columns=(lambda x, mask, y: _assigned(x.T, (slice(None), mask), y), floats(3, 2)),
    with_an_index=(lambda x, mask, y: _assigned(x, (mask, t([2, 0])), y), floats(2)),
    into_a_view=(lambda x, mask, y: (x := x * 2, x[:, 1].index_put_((mask,), y))[0], floats(1)),
)
def test_gradient_of_a_masked_write(function, args):
    def gradients(function, mask):
        x, values = TABLE.clone().requires_grad_(), args[0].clone().requires_grad_()
        return torch.autograd.grad(function(x, mask, values).sin().sum(), (x, values))

    fast = bridged(function)
    for mask in t([[True, False, True, False], [False, True, False, True]]):
        torch.testing.assert_close(gradients(fast, mask), gradients(function, mask))


@pytest.mark.parametrize(("shape", "dim"), [((1, 3, 5, 2), 2), ((4, 1), 0), ((2, 1, 3), 2)])
def test_one_slice_is_written_beside_an_axis_of_one(shape, dim):
    def body(m, x, index, new):
        return x.index_copy(dim, index, new).sin()

    def gradients(call, position):
        x, new = base.clone().requires_grad_(), part.clone().requires_grad_()
        y = call(x, torch.tensor([position]), new)
        return y, torch.autograd.grad(y.sum(), (x, new))

    base, model = torch.randn(shape), Lambda(body)
    part, fast = torch.randn_like(base.narrow(dim, 0, 1)), JittableModule(model)
    for position in (0, shape[dim] - 1):
        same(gradients(fast, position), gradients(model, position))
    with pytest.raises(IndexError):
        gradients(fast, shape[dim])
