"""Exports and loads models, for the tests under export/."""

import copy
import json
import subprocess
import sys

import jax
import numpy as np
import torch
from helpers import as_torch, same
from torch.utils._pytree import tree_map_only

import torch_bridge as tb

_NO_TORCH = """
import sys
sys.modules["torch"] = None  # Importing it now raises.
import jax, numpy as np, torch_bridge as tb
"""


def exported(folder, model, *args, kwargs=None, **options):
    """The loaded export of a copy of the model."""
    tb.JittableModule(copy.deepcopy(model)).export(folder, args, kwargs, **options)
    return tb.load(folder)


def matches(loaded, model, *args, **kwargs):
    """Assert that the export gives for NumPy arrays what the model gives for tensors."""
    given, named = tree_map_only(torch.Tensor, lambda t: np.array(t.numpy()), (args, kwargs))
    got = tree_map_only(jax.Array, as_torch, loaded(*given, **named))
    with torch.no_grad():
        same(got, model(*args, **kwargs))


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit_manifest(folder, **entries):
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | entries))


def without_torch(script, *arguments):
    """Run a script in a process that cannot import torch, and return what it printed."""
    command = [sys.executable, "-c", _NO_TORCH + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


_ENCODE = """
loaded, cases = tb.load(sys.argv[1]), np.load(sys.argv[2])
for number in range(len(cases) // 3):
    ids, mask, want = (cases[f"arr_{3 * number + n}"] for n in range(3))
    got = loaded(input_ids=ids, attention_mask=mask).last_hidden_state
    assert isinstance(got, jax.Array) and got.shape == want.shape
    print(np.abs(got - want).max() / np.abs(want).max())
"""


def encoder_errors(place, model, batches):
    """Export an encoder for any batch and length; each batch's error in a process without torch."""
    axes = {0: "batch", 1: "length"}
    tb.JittableModule(model).export(
        place / "model", (), batches[0], dynamic_shapes=dict.fromkeys(batches[0], axes)
    )
    with torch.no_grad():
        cases = [(b["input_ids"], b["attention_mask"], model(**b)[0]) for b in batches]
    np.savez(place / "cases.npz", *(tensor.numpy() for case in cases for tensor in case))
    return list(map(float, without_torch(_ENCODE, place / "model", place / "cases.npz").split()))
