"""The drop-in for torchax. Importing torchax changes PyTorch for good, so that is done apart."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from helpers import as_torch, grads, mlp, same

from torch_bridge import BridgeError, extract_jax, interop


@pytest.mark.skipif(importlib.util.find_spec("torchax") is None, reason="needs the torchax extra")
@pytest.mark.slow
def test_programs_written_for_torchax():
    programs = Path(__file__).with_name("torchax_programs.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(programs)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_extract_jax_needs_no_torchax():
    model, x = mlp(), torch.randn(2, 4)
    states, function = extract_jax(model)
    gradients = jax.jit(jax.grad(lambda s: function(s, (jnp.array(x.numpy()),)).sum()))(states)
    model(x).sum().backward()
    same({name: as_torch(gradients[name]) for name in grads(model)}, grads(model))
    assert "torchax" not in sys.modules


def test_ordinary_tensors_stay_ordinary():
    model, x = mlp(), torch.randn(2, 4)
    fast = interop.JittableModule(model)
    same(fast(x), model(x))
    params = {name: tensor * 2 for name, tensor in fast.params.items()}
    want = torch.func.functional_call(model, params, x)
    same(fast.functional_call("forward", params, fast.buffers, x), want)


def test_without_torchax_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BridgeError, match=r"torch-bridge\[torchax\]"):
        interop.import_torchax()
