"""scan, map and while_loop are loops of one program, forward and backward.

Eager PyTorch compiles each of these calls with dynamo, which takes a second. So one test compares
with them, and the others with the Python loops that they stand for.
"""

import copy
import random

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from every_driver import DRIVERS, Export, Tiny, Training
from helpers import Lambda, as_torch, same
from other_targets import ACCELERATORS, running_as
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from with_gradients import compiled, matches

from torch_bridge import BridgeError, load, to_jax
from torch_bridge.ops.branching import KEPT_STATES


class Torch:
    scan, map, cond = staticmethod(scan), staticmethod(map_rows), staticmethod(torch.cond)
    while_loop = staticmethod(torch.while_loop)


class Python:
    @staticmethod
    def scan(step, state, xs):
        results = []
        for at in range(len(pytree.tree_leaves(xs)[0])):
            state, y = step(state, pytree.tree_map(lambda x, at=at: x[at], xs))
            results.append(y)
        return state, pytree.tree_map(lambda *ys: torch.stack(ys), *results)

    @staticmethod
    def map(function, xs, *extra):
        return Python.scan(lambda _, x: (None, function(x, *extra)), None, xs)[1]

    @staticmethod
    def cond(which, yes, no, operands=()):
        return (yes if which else no)(*operands)

    @staticmethod
    def while_loop(test, step, state):
        while test(*state):
            state = step(*state)
        return state


def twins(function, strict=True, **options):
    """`function(self, loops, *inputs)` with Python's loops, and compiled with torch's."""
    net = nn.Linear(3, 3)
    plain = Lambda(lambda self, *xs: function(self, Python, *xs), net=net)
    looped = Lambda(lambda self, *xs: function(self, Torch, *xs), net=net)
    return plain, compiled(looped, strict=strict, **options)


def follows(function, *inputs, strict=True, **options):
    plain, fast = twins(function, strict)
    return matches(plain, *inputs, fast=fast, **options)


def recurrent(self, loops, xs):
    def step(state, x):
        state = (self.net(state) + x).tanh()
        return state, state * x.detach()

    return loops.scan(step, xs.new_zeros(xs.shape[1:]), xs)


def test_the_program_does_not_grow_with_the_length():
    fast = follows(recurrent, torch.randn(5, 2, 3))
    with torch.no_grad():
        short, long = (fast.lower(torch.ones(n, 2, 3)).as_text() for n in (4, 4000))
    assert short.count("\n") == long.count("\n")


@pytest.mark.sweep
@pytest.mark.parametrize("dim, reverse", [(0, True), (1, False), (-1, True)])
def test_against_torchs_own_loops(dim, reverse):
    def forward(self, x, z):
        def step(state, given):
            mixed = self.net(state["h"] * given[0]).sin()
            return {"h": mixed, "n": state["n"] + given[1].sum()}, [mixed * 2, (given[1] + 1,)]

        start = {"h": torch.ones(3, 3), "n": torch.zeros(())}
        state, ys = scan(step, start, (x, z), dim=dim, reverse=reverse)
        rows = map_rows(lambda row, w: {"y": self.net(row["x"]) * w}, {"x": x}, state["h"])
        last = torch.while_loop(
            lambda n, s: n < 3,
            lambda n, s: (n + 1, {"h": self.net(s["h"]).cos()}),
            (torch.tensor(0), {"h": state["h"]}),
        )
        return state, ys, rows, last

    model = Lambda(forward, net=nn.Linear(3, 3))
    matches(model, torch.randn(3, 3, 3), torch.randn(3, 3, 3))


def nested(self, loops, xs):
    scale = self.net.bias.exp()

    def inner(row):
        return loops.cond(row.sum() > 0, lambda: self.net(row) * scale, lambda: row.square())

    def step(state, x):
        rows = loops.map(inner, x + state)
        _, state = loops.while_loop(
            lambda n, s: n < (x > 0).sum(),
            lambda n, s: (n + 1, self.net(s).sin() + rows[0]),
            (torch.tensor(0), state),
        )
        return state, rows.tanh()

    return loops.cond(xs.sum() < 99, lambda: loops.scan(step, scale, xs), lambda: (-scale, xs * 2))


@pytest.mark.slow
def test_nesting():
    follows(nested, torch.randn(3, 2, 3))


def test_a_while_loop_has_the_gradient_of_any_number_of_turns():
    def forward(self, loops, x, count):
        def step(n, x):
            return n + 1, x + self.net(x * n).sin() / (n + 1) ** 2

        return loops.while_loop(lambda n, x: n < count, step, (torch.tensor(0), x))[1] * 2

    plain, fast = twins(forward)
    plain.double()
    for count in (0, 1, 2, KEPT_STATES, KEPT_STATES + 1, random.Random(0).randrange(40, 99)):
        matches(plain, torch.randn(3).double(), torch.tensor(count), fast=fast, tolerance=1e-7)
    assert fast.stats.traces == 1


@pytest.mark.sweep
def test_more_turns_than_the_kept_states_can_halve(monkeypatch):
    monkeypatch.setattr("torch_bridge.ops.branching.KEPT_STATES", 3)

    def forward(self, loops, x):
        start = torch.tensor(0), x
        return loops.while_loop(lambda n, x: n < 23, lambda n, x: (n + 1, x.sin() + n), start)

    follows(forward, torch.randn(3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scan", "while_loop"])
def test_each_turn_draws_its_own_numbers_and_backward_has_the_same(kind):
    def forward(x):
        if kind == "scan":
            return scan(lambda s, row: (s + 1, F.dropout(row)), torch.zeros(()), x)[1]

        def step(n, y):
            return n + 1, torch.where(torch.arange(20)[:, None] == n, F.dropout(y), y)

        return torch.while_loop(lambda n, y: n < 20, step, (torch.tensor(0), x))[1]

    fast, x = compiled(forward), torch.ones(20, 64, requires_grad=True)
    y = fast(x)
    assert len(y.unique(dim=0)) == 20 and not torch.equal(y, fast(x))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_the_first_bad_index_is_reported_even_if_the_result_is_unused():
    def forward(x, ids):
        map_rows(lambda at: x[at] * 2, ids)
        return x + 1

    fast = compiled(forward)
    fast(torch.ones(3), torch.tensor([0, -3, 2]))
    with pytest.raises(IndexError, match=r"index 7 .*test_loops\.py"):
        fast(torch.ones(3), torch.tensor([0, 7, 9]))


@pytest.mark.slow
def test_a_counter_is_an_index():
    def forward(self, loops, x):
        def step(n, y):
            y = y.clone()
            y[..., n, 1:] = self.net(y[None, :, n - 1] * 2)[0, :, :2] + x[n % 2, n, 0]
            return n + 1, y

        return loops.while_loop(lambda n, y: n < 4, step, (torch.tensor(0), x))[1]

    follows(forward, torch.randn(2, 4, 3))


def _through_the_view(y, n):
    y[n].mul_(2)
    return y


def _after_a_write(y, n):
    row = y[n]
    y += 1
    return y + row


@pytest.mark.parametrize(
    "change", [pytest.param(_through_the_view, marks=pytest.mark.slow), _after_a_write]
)
def test_a_row_at_a_counter_is_still_a_view(change):
    def forward(self, loops, x):
        def step(state, _):
            return (state[0] + 1, change(state[1].clone(), state[0])), state[0] * 1

        return loops.scan(step, (torch.tensor(0), x), x)

    follows(forward, torch.randn(3, 3))


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda net, x: Halved.apply(net(x)),
        lambda net, x: x * Halved.apply(net.bias),
        pytest.param(
            lambda net, x: checkpoint(lambda x: net(x).sin(), x, use_reentrant=False),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_autograd_in_the_body_is_torchs(step):
    def forward(self, loops, xs):
        return loops.scan(lambda s, x: (step(self.net, s + x), s * 2), xs[0], xs)

    follows(forward, torch.randn(3, 3))


@pytest.mark.slow
def test_a_checkpoint_around_a_loop():
    def forward(self, loops, xs):
        return checkpoint(
            lambda x: recurrent(self, loops, x.sin())[1].exp(), xs, use_reentrant=False
        )

    follows(forward, torch.randn(3, 2, 3))


@pytest.mark.sweep
def test_python_can_read_what_a_loop_gave():
    def forward(self, loops, xs):
        total = sum(x.sum() for x in nested(self, loops, xs))
        return xs * total if total > 0 else xs - total

    follows(forward, torch.randn(2, 2, 3), strict=False, grad=False)


@pytest.mark.slow
def test_a_body_that_reads_values_is_unrolled():
    def forward(self, loops, xs):
        return loops.map(lambda x: self.net(x) if x[0] > 0 else x * 2, xs)

    follows(forward, torch.tensor([[1.0, 2, 3], [-1, 2, 3]]), strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [0, 2])
def test_a_python_counter_is_unrolled(turns):
    def forward(self, loops, x):
        step = lambda n, s: (n + 1, {"x": self.net(s["x"])})  # noqa: E731
        return loops.while_loop(lambda n, s: n < turns, step, (0, {"x": x}))[1]["x"] * self.net.bias

    follows(forward, torch.randn(3))


def test_a_tensor_cannot_leave_the_body_by_a_side_door():
    def forward(xs):
        seen = []
        map_rows(lambda x: (seen.append(x * 2), x + 1)[1], xs)
        return seen[-1]

    with pytest.raises(BridgeError, match="leaves the body"):
        compiled(forward)(torch.randn(3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.sweep)])
def test_higher_derivatives_of_a_scan(order):
    def forward(self, loops, xs):
        def step(state, x):
            rows = loops.map(lambda row: self.net(row * state[0]).sin(), x)
            return (rows * state).cos(), rows * x

        y = sum(part.sum() for part in loops.scan(step, xs[0] * 2, xs))
        for _ in range(order - 1):
            y = torch.autograd.grad(y, xs, create_graph=True)[0].sin().sum()
        return y

    follows(forward, torch.randn(3, 2, 3), tolerance=1e-3)


@pytest.mark.parametrize("kind", ["while_loop", "cond"])
def test_other_second_derivatives_are_refused(kind):
    def forward(x):
        if kind == "cond":
            y = torch.cond(x[0] > 0, x.sin, x.cos)
        else:
            (y,) = torch.while_loop(lambda x: x[0] > 9, lambda x: (x / 2,), (x,))
        return x + torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    with pytest.raises(BridgeError, match=rf"create_graph.*{kind} at .*test_loops"):
        compiled(forward)(torch.randn(3, requires_grad=True))


@pytest.mark.slow
def test_the_rows_may_change_after_the_loop():
    def forward(self, loops, xs):
        xs = xs * 2
        ys = loops.map(lambda x: self.net(x + 1).sin(), xs)
        return ys * xs.add_(1)

    follows(forward, torch.randn(3, 3))


@pytest.mark.slow
def test_associative_scan():
    def combine(left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    def pointwise(*xs):  # PyTorch gives this operator only tensors on a GPU.
        operator = torch.ops.higher_order.associative_scan
        return operator(lambda *ys: combine(ys[:2], ys[2:]), xs, ())

    def generic(*xs):
        return associative_scan(combine, xs, 0, reverse=True, combine_mode="generic")

    given = torch.rand(2, 7, 3)
    matches(generic, *given)
    forward = lambda *xs: [y.flip(0) for y in generic(*(x.flip(0) for x in xs))]  # noqa: E731
    matches(forward, *given, fast=compiled(pointwise), grad=False)


class Varying(nn.Module):
    """Its argument has a name."""

    def __init__(self, function, net):
        super().__init__()
        self.function, self.net = function, net

    def forward(self, xs):
        return self.function(self, Torch, xs)


def pooled(self, loops, xs):
    def step(state, x):
        scaled = loops.cond(x.mean() > 0, lambda: x / x.shape[0], lambda: x.softmax(0))
        _, state = loops.while_loop(
            lambda n, s: n < (x > 0).sum(),
            lambda n, s: (n + 1, self.net(s - s.mean(0)).sin() + scaled),
            (torch.tensor(0), state),
        )
        return state, state.flatten()

    return loops.scan(step, xs.sum(0), xs)


@pytest.mark.parametrize("function", [recurrent, pytest.param(pooled, marks=pytest.mark.slow)])
def test_padded_lengths_and_batches(function):
    plain, _ = twins(function)
    buckets = {"xs": {0: "time", 1: "batch"}, "time": [8], "batch": [4]}
    fast = compiled(Varying(function, plain.net), buckets=buckets)
    for length, batch in [(5, 3), (8, 2), (2, 4)]:
        matches(plain, torch.randn(length, batch, 3), fast=fast, tolerance=1e-4)
    assert fast.stats.traces == 1


def refining(loops):
    def refine(model, ids, logits):
        def step(state, x):
            start = torch.tensor(0), x
            more = lambda n, y: (n + 1, (y + state).tanh())  # noqa: E731
            y = loops.while_loop(lambda n, y: n < 2, more, start)[1]
            return y * model.head.weight[0, 0], y

        return loops.scan(step, logits[..., 0], logits.movedim(-1, 0))[1].movedim(0, -1)

    return refine


@pytest.mark.sweep
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("driver", DRIVERS)
def test_every_driver(driver, on_mesh, tmp_path):
    if on_mesh and driver is Export:
        pytest.skip("an export is for one device")
    model, ids = (
        Tiny(refining(Torch)),
        torch.arange(16).view(4, 4) % 7,
    )
    plain = copy.deepcopy(model)
    plain.extra = refining(Python)
    options = {"mesh": jax.make_mesh((2,), ("data",))} if on_mesh else {}
    run = driver(model, tmp_path / "export", strict=True, **options)
    for _ in range(2):
        same(run(ids), run.eager(plain, ids))


@pytest.mark.sweep
def test_an_export_of_any_length(tmp_path):
    plain, _ = twins(recurrent)
    shapes = {"xs": {0: torch.export.Dim("time", min=2), 1: torch.export.Dim("batch", min=2)}}
    fast, xs = compiled(Varying(recurrent, plain.net)), torch.randn(7, 5, 3)
    fast.export(tmp_path / "export", (xs[:4, :2],), platforms=["cpu"], dynamic_shapes=shapes)
    same(as_torch(load(tmp_path / "export")(xs.numpy())[1]), plain(xs)[1].detach())


@pytest.mark.sweep
def test_jaxs_gradient_inside_shard_map():
    plain, fast = twins(pooled)
    (apply, params, buffers), xs = to_jax(fast), torch.randn(3, 4, 3, requires_grad=True)
    split = jax.P(None, "data")
    gradient = jax.grad(lambda x: apply(params, buffers, x)[0][0].sum())
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    got = jax.shard_map(gradient, mesh=mesh, in_specs=split, out_specs=split)(xs.detach().numpy())
    total = sum(plain(part)[0].sum() for part in xs.chunk(2, 1))
    same(as_torch(got), torch.autograd.grad(total, xs)[0], atol=1e-4)


@pytest.mark.sweep
def test_accumulation():
    def loss(model, xs):
        return model(xs.transpose(0, 1))[1].square().mean()

    (plain, fast), xs = twins(recurrent), torch.randn(4, 5, 3)
    want = copy.deepcopy(plain)
    loss(want, xs).backward()
    fast.train_step(loss, optax.sgd(1.0), accumulate=2)(xs)
    same(as_torch(fast.params["net.weight"]), (want.net.weight - want.net.weight.grad).detach())


@pytest.mark.slow
def test_small_nested_loops_in_a_train_step():
    """With XLA's region analysis, the gradients were off by a few per cent."""
    model, ids = Tiny(refining(Torch)), torch.arange(16).view(4, 4) % 7
    plain = copy.deepcopy(model)
    plain.extra = refining(Python)
    run = Training(model, None, strict=True)
    for _ in range(2):
        same(run(ids), run.eager(plain, ids))


@pytest.mark.sweep
@pytest.mark.parametrize("platform", ACCELERATORS)
def test_in_an_accelerators_types(platform):
    with running_as(platform):
        follows(nested, torch.randn(3, 2, 3), tolerance=1e-4)


class Layer(nn.Module):
    def __init__(self, loops):
        super().__init__()
        self.net, self.around, self.loops = nn.Linear(3, 3), nn.Linear(3, 3), loops

    def forward(self, xs):
        ys = self.around(recurrent(self, self.loops, self.around(xs).sin())[1])
        return xs + ys.tanh() * ys.sigmoid() + ys.sin() * ys.cos()


@pytest.mark.sweep
@pytest.mark.parametrize("remat", [False, Layer])
def test_repeated_layers_that_are_loops(remat):
    def loss(model, xs):
        return model(xs).square().mean()

    plain, model = (nn.Sequential(*(Layer(loops) for _ in range(6))) for loops in (Python, Torch))
    model.load_state_dict(plain.state_dict())
    fast, xs = compiled(model), torch.randn(4, 2, 3)
    fast.train_step(loss, optax.sgd(1.0), remat=remat)(xs)
    loss(plain, xs).backward()
    for name, weight in plain.named_parameters():
        same(as_torch(fast.params[name]), (weight - weight.grad).detach(), atol=1e-4)
