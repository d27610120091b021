"""Products and convolutions of random sizes, in every layout that a view can give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from native_cases import check, normal, seeds

SIZES = [1, 2, 3, 5, 8, 16, 17, 32, 49, 64, 100, 130, 200]


def viewed(random, shape):
    """An array, and a function that moves its elements to one of this shape."""
    order, how = random.permutation(len(shape)), random.integers(6)
    axis, stored = random.integers(len(shape)), [shape[at] for at in order]
    size = stored[axis]
    if how == 0:
        stored[axis] = 2 * size + 3
    elif how == 1:
        stored[axis] = 1
    elif how == 2 and size % 2 == 0:
        stored = [2, *stored[:axis], size // 2, *stored[axis + 1 :]]

    def view(x):
        if how == 0:
            x = lax.slice_in_dim(x, 2, 2 + size * (1 + size % 2), 1 + size % 2, axis)
        elif how == 1:
            x = jnp.broadcast_to(x, [shape[at] for at in order])
        elif x.ndim > len(shape):
            x = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
        elif how == 3:
            x = lax.rev(x, [axis])
        return x.transpose(np.argsort(order))

    return normal(random, *stored), view


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_a_product(seed):
    random = np.random.default_rng(seed)
    sizes = {name: int(random.choice(SIZES)) for name in "mn"}
    sizes |= {name: int(random.integers(1, 4)) for name in "bpq"}
    sizes["k"] = int(random.choice([*SIZES, 1100]))
    left, right = random.choice(["mk,nk", "bmk,bkn", "pmk,kn", "bmqk,bnqk", "k,nk"]).split(",")
    kept = sorted(set(left + right) - {"k", "q"})
    result = "".join(random.permutation(kept))
    (x, of_x), (y, of_y) = (viewed(random, [sizes[n] for n in side]) for side in (left, right))

    def product(x, y):
        return jnp.einsum(f"{left},{right}->{result}", of_x(x), of_y(y))

    assert check(product, x, y) or sizes["k"] == 1


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_a_convolution_and_its_gradients(seed):
    random = np.random.default_rng(seed)
    rank = int(random.choice([1, 2, 2, 3]))

    def each_axis(*values):
        return [int(x) for x in random.choice(values, rank)]

    groups, inputs, outputs = (int(random.choice(x)) for x in ([1, 1, 3], SIZES[:8], SIZES[:10]))
    taps, strides, gaps = each_axis(1, 2, 3, 5), each_axis(1, 1, 2, 3), each_axis(1, 1, 2)
    padding = list(zip(each_axis(0, 1, 2), each_axis(0, 1, 3)))
    space = [(n - 1) * gap + more for n, gap, more in zip(taps, gaps, each_axis(1, 2, 24 // rank))]
    x, of_x = viewed(random, [int(random.integers(1, 4)), groups * inputs, *space])
    w, of_w = viewed(random, [groups * outputs, inputs, *taps])
    order = [0, *range(2, rank + 2), 1] if seed % 3 else range(rank + 2)

    def convolve(x, w):
        y = lax.conv_general_dilated(of_x(x), of_w(w), strides, padding, None, gaps, None, groups)
        return y.transpose(order)

    def with_gradients(x, w, vector):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, pull_back(vector)

    assert check(with_gradients, x, w, normal(random, *jax.eval_shape(convolve, x, w).shape))


@pytest.mark.parametrize("seed", seeds(6, 150))
def test_a_depthwise_convolution(seed):
    random = np.random.default_rng(seed)
    rank, channels = 1 + seed % 2, int(random.choice(SIZES[1:]))
    taps, strides, gaps, more = (random.integers(1, most, rank).tolist() for most in (8, 4, 3, 20))
    padding, edges = random.integers(0, 4, (2, rank, 2)).tolist()
    space = [(n - 1) * gap + extra for n, gap, extra in zip(taps, gaps, more)]
    layouts = [("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")][rank - 1]

    def convolve(x, w, bias):
        x = jnp.pad(x, [(0, 0), *edges, (0, 0)])
        y = lax.conv_general_dilated(x, w, strides, padding, None, gaps, layouts, channels)
        return jnp.clip(y + bias, 0, 6)

    shapes = (2, *space, channels), (*taps, 1, channels), (channels,)
    assert check(convolve, *(normal(random, *shape) for shape in shapes)) == ["depthwise"]


@pytest.mark.parametrize("rows", [1, 7, 50])
def test_a_nan_or_an_infinity_stays_in_its_row_and_column(rows):
    random = np.random.default_rng(0)
    x, w = normal(random, rows + 1, 37), normal(random, 45, 37)
    x[-1, -1], w[-1, 0], w[3, -1] = np.inf, np.nan, -np.inf
    assert check(lambda x, w: x @ w.T, x, w)
