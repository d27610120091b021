"""Each architecture on 20 sizes of an axis, against eager PyTorch on the unpadded inputs."""

import copy
import inspect

import pytest
import torch
from architectures import ARCHITECTURES, assert_same_output

from torch_bridge import JittableModule

MOST_PROGRAMS, SIZES = 4, 20
LEAST_SHARE = 0.9
# The axes that are tried, in order: the first on which eager PyTorch takes 20 sizes counts.
_OWN = [
    ({"input_ids": 1, "attention_mask": 1}, range(5, 60)),
    ({"input_values": -1}, range(2100, 4000, 47)),
    ({"input_features": 1}, range(13, 60)),
    ({"encoder_hidden_states": 1}, range(5, 60)),
    ({"pixel_values": -1, "sample": -1, "x": -1}, range(33, 129)),
]


def _resized(tensor, axis, size):
    """The first entries stay, since they may be special tokens."""
    known, places = tensor.shape[axis], torch.arange(size)
    kept = 4 if axis and known > 4 else 0
    places = torch.where(places < known, places, kept + places % (known - kept))
    tensor = tensor.index_select(axis, places)
    return tensor * (0.5 + torch.rand_like(tensor)) if tensor.is_floating_point() else tensor


def _cases(model, inputs, axes, sizes):
    found = []
    for size in sizes:
        given = {n: _resized(x, axes[n], size) if n in axes else x for n, x in inputs.items()}
        try:
            found.append((given, model(**given)))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        if len(found) == SIZES:
            return found
    return None


def _axis(model, inputs, kind):
    batch = dict.fromkeys([name for name, x in inputs.items() if len(x) == 2], 0), range(9, 29)
    for axes, sizes in _OWN if kind == "own" else [batch]:
        axes = {name: axis for name, axis in axes.items() if name in inputs}
        if axes and (cases := _cases(model, inputs, axes, sizes)):
            return axes, cases
    pytest.skip("the model takes no 20 sizes of such an axis")


@pytest.fixture(scope="module")
def programs():
    return {"own": {}, "batch": {}}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::torch_bridge.errors.BridgeWarning")  # Counted below.
@pytest.mark.parametrize("kind", ["own", "batch"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_twenty_sizes(name, kind, programs, caplog):
    caplog.set_level("INFO", "torch_bridge")
    model, args, inputs = ARCHITECTURES[name]()
    inputs = dict(zip(inspect.signature(model.forward).parameters, args)) | inputs
    axes, cases = _axis(copy.deepcopy(model), inputs, kind)
    fast = JittableModule(model, buckets={key: {axis: "n"} for key, axis in axes.items()})
    programs[kind][name] = False
    for given, want in cases:
        assert_same_output(fast(**given), want)
        if fast.stats.compiles > MOST_PROGRAMS or fast.stats.eager_calls:
            pytest.xfail(f"right, but not in few programs: {caplog.messages[:3]}")
    programs[kind][name] = True


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["own", "batch"])
def test_share_in_few_programs(kind, programs, capsys):
    results = programs[kind]
    if len(results) < len(ARCHITECTURES) / 2:
        pytest.skip("needs the whole sweep to have run in this process")
    rest = sorted(name for name, few in results.items() if not few)
    with capsys.disabled():
        print(f"\n{kind}: {len(results) - len(rest)} of {len(results)}. The rest: {rest}")
    assert len(rest) <= (1 - LEAST_SHARE) * len(results)
