"""Creation, views and their inverses, at the edges."""

import hypothesis
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from rule_cases import cases, few_examples, floats, matches

t = torch.tensor
CUBE = floats(3, 4, 5)


@cases(
    arange=(lambda: (torch.arange(0, 1.1, 0.125), torch.arange(9, -9, -4), torch.arange(0)),),
    half_arange=(lambda: torch.arange(1000, dtype=torch.bfloat16)[256::64],),
    linspace=(lambda: [torch.linspace(-1, 1, steps) for steps in (0, 1, 2, 5)],),
    fills=(lambda x: (x.new_full((2,), 2**40), torch.full_like(x, 2.7), x.new_ones(())), t([1])),
    triangles=(lambda x: (x.tril(-1), x.triu(2), x.triu(2**40), torch.eye(2, 3)), CUBE),
    copy_broadcasts=(lambda x, y: x.clone().copy_(y), CUBE, torch.arange(5)),
    bits=(lambda x: (x.view(torch.int16), x.view(torch.uint8), x.view(torch.int64)), floats(2, 4)),
    cat_promotes=(lambda x, y, z: torch.cat([x, y, z], 1), floats(2, 2), t([[1], [2]]), t([])),
    zero_dimensional=(lambda x: (x.t(), x.flip(0), x.squeeze(0), x.repeat(2, 3)), t(2.0)),
    empty=(lambda x: (x.roll(1), x.diagonal(), *x.split(2), x.repeat(2, 2)), floats(0, 3)),
    roll=(lambda x: (x.roll(7), x.roll((-1, 9, 4), (0, 2, 1))), CUBE),
    negative_padding=(lambda x: F.pad(x, (-1, 2, 1, -2), value=3), CUBE),
    diagonals=(lambda x: [x.diagonal(offset, 2, 0) for offset in (-9, -3, 0, 2)], CUBE),
    unfold=(lambda x: (x.unfold(2, 2, 2), x.unfold(1, 3, 1), x.unfold(0, 0, 1)), CUBE),
)
def test_exact_results(function, args):
    matches(function, *args, exact=True)


_bounds = st.none() | st.integers(-6, 6)


@few_examples
@hypothesis.given(st.integers(-3, 2), _bounds, _bounds, st.integers(1, 6))
def test_slices_and_their_inverse(dim, start, end, step):
    def function(x):
        part = torch.ops.aten.slice(x, dim, start, end, step)
        return part, x.slice_scatter(-part, dim, start, end, step)

    matches(function, CUBE, exact=True)


@few_examples
@hypothesis.given(st.integers(-5, 5), st.permutations([0, 1, -1]))
def test_diagonals_and_their_inverse(offset, dims):
    place = offset, *dims[:2]
    matches(lambda x: x.diagonal_scatter(-x.diagonal(*place), *place), CUBE, exact=True)
