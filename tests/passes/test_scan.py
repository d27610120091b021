"""Repeated layers become one body, and layers that only look alike stay themselves."""

import copy

import optax
import pytest
import torch
from helpers import Lambda, same, same_state
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lean_steps import agrees_with_eager, gradients_of, graphs, line_mesh, rounds
from torch import nn

from torch_bridge import JittableModule

slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, scale=0.5, dropout=0.0, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.up, self.down = norm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.scale, self.drop = scale, nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = self.drop(hidden.tanh() * hidden.sigmoid() + hidden.sin() * hidden.cos())
        return x + self.scale * self.down(hidden)


def stack(depth, **options):
    return nn.Sequential(nn.Linear(4, 4), *(Block(**options) for _ in range(depth)))


def squares(model, x):
    return model(x).square().mean()


def rows():
    return (torch.randn(8, 4),)


@pytest.mark.parametrize("remat", [False, Block])
def test_both_passes_become_one_loop_each(remat):
    assert rounds(agrees_with_eager(stack(6), squares, rows(), remat=remat)["scan"]) == [6, 6]


def test_a_deeper_model_has_no_more_products():
    steps = (JittableModule(stack(n)).train_step(squares, optax.sgd(0.1)) for n in (6, 18))
    assert len({step.lower(*rows()).as_text().count("dot_general") for step in steps}) == 1


ODDITIES = {
    "number": lambda layer: setattr(layer, "scale", 0.25),
    "hook": lambda layer: layer.up.register_forward_hook(lambda _, args, out: out * 2),
    "gradient_hook": lambda layer: layer.register_full_backward_hook(lambda _, g, __: (g[0] * 3,)),
    "frozen": lambda layer: layer.up.weight.requires_grad_(False),
    "all_frozen": lambda layer: layer.requires_grad_(False),
    "no_bias": lambda layer: setattr(layer.down, "bias", None),
    "batch_norm": lambda layer: setattr(layer, "norm", nn.BatchNorm1d(4)),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=slow) for n in ODDITIES])
def test_a_layer_that_only_looks_alike(name):
    model = stack(13)
    ODDITIES[name](model[7])
    assert rounds(agrees_with_eager(model, squares, rows())["scan"])


@pytest.mark.slow
@settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.data())
def test_any_mixture_of_layers(data):
    check_mixture(data)


@pytest.mark.sweep
@settings(max_examples=50, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.data())
def test_many_mixtures_of_layers(data):
    check_mixture(data)


def check_mixture(data):
    """Odd layers, tied ones, and results that are read again by later layers and by the loss."""
    depth = data.draw(st.integers(6, 12))
    torch.manual_seed(depth)
    layers, places = nn.ModuleList(Block() for _ in range(depth)), st.integers(0, depth - 1)
    for name in data.draw(st.lists(st.sampled_from(list(ODDITIES)), max_size=2, unique=True)):
        for layer in layers[data.draw(places) :: data.draw(st.sampled_from([1, 2, depth]))]:
            ODDITIES[name](layer)
    for place in data.draw(st.lists(places, max_size=3)):
        layers[place].down = layers[0].down
    reach = data.draw(st.sampled_from([None, 0, 1, -1, -2, -3]))
    read = data.draw(st.lists(places, max_size=depth))

    def forward(m, x):
        states = [m.first(x)] * 3
        for layer in m.layers:
            y = layer(states[-1])
            states.append(y if reach is None else 0.7 * y + 0.2 * states[reach])
        return sum((states[3 + place] for place in read), states[-1])

    model = Lambda(forward, first=nn.Linear(4, 4), layers=layers)
    wrapper = {"mesh": line_mesh(), "sharding": "fsdp"} if data.draw(st.booleans()) else {}
    remat = data.draw(st.sampled_from([False, Block]))
    offload = bool(remat) and data.draw(st.booleans())
    agrees_with_eager(
        model.double(), squares, (rows()[0].double(),), wrapper, remat=remat, offload=offload
    )


@pytest.mark.parametrize("count", [8, 512])
def test_on_one_cpu_large_layers_need_rows_enough(count):
    with torch.device("meta"):
        layers = (nn.Sequential(nn.Linear(1200, 1200), nn.LayerNorm(1200)) for _ in range(20))
        step = JittableModule(nn.Sequential(*layers)).train_step(squares, optax.sgd(0.1))
    with graphs() as seen:
        step.lower(torch.empty(count, 1200))
    assert bool(rounds(seen["scan"])) == (count == 512)


def test_so_do_layers_that_skip_their_padding():
    with torch.device("meta"):
        layers = (nn.Sequential(nn.Linear(1200, 1200), nn.LayerNorm(1200)) for _ in range(20))
        fast = JittableModule(nn.Sequential(*layers), buckets={"input": {0: "n"}, "n": [128]})
    with graphs() as seen:
        fast.train_step(squares, optax.sgd(0.1)).lower(torch.empty(100, 1200))
    assert "live_rows" in str(seen["scan"]) and not rounds(seen["scan"])


def test_layers_that_take_turns_make_one_longer_round():
    model = nn.Sequential(nn.Linear(4, 4), *(Block(0.5 if n % 2 else 0.1) for n in range(8)))
    with graphs() as seen:
        JittableModule(model).train_step(squares, optax.sgd(0.1)).lower(*rows())
    assert rounds(seen["scan"]) == [4, 4]


@slow
@pytest.mark.parametrize("remat", [False, Block])
def test_each_layer_draws_what_it_draws_unrolled(remat):
    model, batch = stack(5, dropout=0.5), rows()
    with graphs() as seen:
        got = gradients_of(JittableModule(model), squares, batch, seed=1, remat=remat)
    assert rounds(seen["scan"]) == [5, 5]
    same(got, gradients_of(JittableModule(model, skip_passes="scan"), squares, batch, seed=1))


@slow
def test_batch_norm_keeps_each_layers_statistics():
    assert rounds(agrees_with_eager(stack(6, norm=nn.BatchNorm1d), squares, rows())["scan"])


@slow
def test_a_check_in_one_round_changes_nothing():
    class Lookup(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", torch.randperm(4))

        def forward(self, x):
            return super().forward(x)[:, self.order]

    model = nn.Sequential(nn.Linear(4, 4), *(Lookup() for _ in range(6)))
    model[4].order[2] = 9
    fast, before = JittableModule(model), copy.deepcopy(model)
    with graphs() as seen, pytest.raises(IndexError, match="9"):
        fast.train_step(squares, optax.sgd(0.1))(*rows())
    assert rounds(seen["scan"])
    same_state(fast, before)


@slow
def test_a_guard_in_each_layer_still_holds():
    def forward(m, x, skipped):
        x = m.layers[0](x)
        for layer, skips in zip(m.layers[1:], skipped):
            x = x if skips else layer(x)
        return x.square().mean()

    model, (x,) = Lambda(forward, layers=stack(8)), rows()
    step = JittableModule(model).train_step(lambda m, *batch: m(*batch), optax.sgd(0.0))
    for skipped in (torch.zeros(8).bool(), torch.arange(8) == 7, torch.zeros(8).bool()):
        with graphs() as seen:
            same(step(x, skipped), model(x, skipped))
        assert not seen or rounds(seen["scan"])


@slow
def test_masks_and_checkpoints_go_by_the_layers_names(tmp_path):
    model, batch = stack(6), rows()
    still = optax.masked(optax.set_to_zero(), lambda params: {n: n[0] == "3" for n in params})
    wrappers = [JittableModule(copy.deepcopy(model), skip_passes=skip) for skip in ((), "scan")]
    steps = [fast.train_step(squares, optax.chain(optax.adam(0.01), still)) for fast in wrappers]
    steps[0](*batch)
    steps[0].save(tmp_path / "run")
    steps[1].restore(tmp_path / "run")
    same(steps[0](*batch), steps[1](*batch))
    same_state(*wrappers)
    moved = {n for n, x in wrappers[0].state_dict().items() if not x.equal(model.state_dict()[n])}
    assert moved == {name for name in model.state_dict() if name[0] != "3"}
