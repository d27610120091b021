"""Saving and resuming a run."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
import torch
from helpers import mlp, same, same_state
from torch import nn
from training_models import class_loss, cnn, eager_losses, images

from torch_bridge import BridgeError, JittableModule


def run(model, **options):
    fast = JittableModule(model, **options)
    return fast, fast.train_step(class_loss, optax.adamw(1e-2))


def noisy():
    model = nn.Sequential(nn.Dropout(0.2), cnn())
    model.register_buffer("a b[0]/c", torch.randint(2**40, (2,)))
    model.register_buffer("empty", torch.zeros(0))
    return model


@pytest.mark.slow
def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    (fast, step), batches = run(noisy()), [images() for _ in range(4)]
    for batch in batches[:2]:
        step(*batch)
        step.save(tmp_path)
    resumed, again = run(noisy())
    again.restore(tmp_path)
    assert again.count == 2 and len(list(tmp_path.glob("train_state*"))) == 1
    for batch in batches[2:]:
        assert torch.equal(again(*batch), step(*batch))
    same(dict(resumed.state_dict()), dict(fast.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_loads_on_another_mesh_and_into_a_meta_model(tmp_path):
    (_, step), batch = run(cnn(), mesh=jax.make_mesh((8,), ("x",)), sharding="fsdp"), images()
    step(*batch)
    step.save(tmp_path)
    with torch.device("meta"):
        empty = cnn()
    _, other = run(empty, mesh=jax.make_mesh((2,), ("y",)), sharding="data")
    other.restore(tmp_path)
    for _ in range(2):
        same(other(*batch), step(*batch))


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    run(mlp())[1].save(tmp_path / "run")
    fast, step = run(nn.Sequential(nn.Linear(4, 9)))
    before = {name: tensor.clone() for name, tensor in fast.state_dict().items()}
    with pytest.raises(BridgeError, match=r"does not fit: params\['0.weight'\]"):
        step.restore(tmp_path / "run")
    with pytest.raises(BridgeError, match="checkpoint in"):
        step.restore(tmp_path / "nowhere")
    (file,) = tmp_path.glob("run/*/description/metadata")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(BridgeError, match="format 99"):
        step.restore(tmp_path / "run")
    same(dict(fast.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_loads(version):
    """Each folder holds the first two steps of this run, and must never be written again."""
    reference = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    fast, step = run(copy.deepcopy(reference))
    step.restore(Path(__file__).parent / f"checkpoint_format_{version}")
    assert step.count == 2
    nn.init.eye_(reference[0].weight)
    batch = torch.tensor([[1.0, 2], [0, -1], [3, 1]]), torch.tensor([0, 1, 1])
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-2, weight_decay=1e-4)
    same(step(*batch), eager_losses(reference, class_loss, optimizer, [batch] * 3)[-1])
    same_state(fast, reference)


KILLED = """
import os, signal, sys
import optax, torch
from orbax.checkpoint import JsonCheckpointHandler
from torch_bridge import JittableModule

step = JittableModule(torch.nn.Linear(4, 3)).train_step(lambda m, x: m(x).sum(), optax.adamw(1e-2))
step(torch.ones(4))
step.save(sys.argv[1])
step(torch.ones(4))
JsonCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
step.save(sys.argv[1])
"""


@pytest.mark.sweep
def test_a_process_killed_while_saving_leaves_the_last_checkpoint(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], timeout=300).returncode == -9
    assert len(list(tmp_path.iterdir())) > 1
    _, step = run(nn.Linear(4, 3))
    step.restore(tmp_path)
    assert step.count == 1
    step.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
