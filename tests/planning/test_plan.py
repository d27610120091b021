"""`plan`, with the CPU's compiler in the place of an accelerator's. tests/compilers has those."""

import dataclasses
import json
import os
import pickle
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import jax
import pytest
import torch
from helpers import Lambda, mlp
from quantised import quantised
from torch import nn

import torch_bridge as tb
from torch_bridge.__main__ import main
from torch_bridge.planning import child, compilers, entry
from torch_bridge.planning.chips import CHIPS, GIB, find_machine
from torch_bridge.planning.devices import absent_devices

LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16",
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "max_position_embeddings": 16, "tie_word_embeddings": True,
}  # fmt: skip
PARAMETERS = 64 * 32 + 4 * 32 * 32 + 3 * 32 * 64 + 3 * 32


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "model.safetensors").write_text("never read")
    return tmp_path


@pytest.fixture
def here(monkeypatch):
    """Requests are served in this process, for its CPU devices."""

    def serve(request):
        return child.measure(pickle.loads(request.packed()), jax.devices()[: request.machine.chips])

    monkeypatch.setattr(entry, "_ask_child", serve)


@pytest.fixture
def no_compilers(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(compilers.Compiler, "is_importable", lambda self: False)


def test_targets_count_chips_as_their_makers_do():
    names = "v5e", "V5E-8", "v6e-256", "v5p-8", "h100-16"
    assert [find_machine(name).chips for name in names] == [1, 8, 256, 4, 16]


@pytest.mark.parametrize("train", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_quantised_weight_counts_by_its_parts(here, train):
    found = tb.plan(quantised(nn.Linear(64, 32)), "v5e", inputs=torch.ones(2, 64), train=train)
    assert found.weights == 64 * 32 + 4 * 32 + 4 * 32 and "Steps, float32" in found.description
    assert found.optimizer == train * (2 * 4 * 32 + 4)


@pytest.mark.slow
def test_a_train_step_from_a_configuration_alone(here, folder):
    found = tb.plan(folder, "v5e-4", tokens=24, train=True)
    assert found.weights == pytest.approx(2 * PARAMETERS / 4, abs=32)  # And rotary frequencies.
    assert found.optimizer == 2 * 2 * PARAMETERS / 4 + 4
    assert found and found.scratch > 0 and found.left < found.memory - found.scratch
    assert "labels=int64[4, 24]" in str(found) and "only 16 positions" in found.notes[0]
    assert "gives no estimate" in str(found)


def test_a_module_keeps_its_ties_and_is_not_changed(here):
    model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    model[1].weight = model[0].weight
    found = tb.plan(model, "h100", tokens=8, batch=2, dtype="bfloat16")
    assert (found.weights, found.optimizer) == (512 * 64 * 2, 0)
    assert found.io == pytest.approx(2 * 8 * (8 + 512 * 2), abs=64)
    assert model.training and model[0].weight.dtype == torch.float32


def test_a_wrapper_brings_its_options_and_frozen_weights_have_no_state(here):
    model = mlp()
    model[0].requires_grad_(False)
    fast = tb.JittableModule(model, mesh=jax.make_mesh((1,), ("data",)), sharding="data")
    found = tb.plan(fast, "v5e-4", inputs=torch.ones(4, 4), train=True)
    assert (found.weights, found.optimizer) == (4 * (40 + 27), 2 * 4 * 27 + 4)


@pytest.mark.slow
def test_an_automatic_layout_is_printed_and_counted(here):
    def block():
        return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))

    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))
    fast = tb.JittableModule(nn.Sequential(block(), block()), mesh=mesh, sharding="auto")
    found = tb.plan(fast, "v5e-4", inputs=torch.ones(4, 8), train=True)
    assert found.layout["*.1.weight"] == "P('model', 'data'), by the graph"
    assert "  *.3.weight  P('data', 'model'), by the graph\n" in str(found)
    assert "4 chips as data=2 x model=2" in found.description and "host" not in str(found)
    assert found.weights == 2 * 4 * (2 * 8 * 32 // 4 + (32 + 3 * 8) // 2)
    assert found.optimizer == 2 * found.weights + 4
    assert "for each chip: 2.00 GiB" in str(dataclasses.replace(found, host_scratch=2 * GIB))


@pytest.mark.slow
def test_the_command_takes_a_model_axis(here, folder, capsys):
    assert main(["plan", str(folder), "--target", "v5e-8", "--model-axis", "2"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "target: v5e-8 (8 chips as data=4 x model=2, sharding='auto')" in lines
    assert "model.layers.0.mlp.up_proj.weight P('model', 'data'), by the model's plan" in lines


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_axis": 3}, "does not divide"),
        ({"model_axis": 0}, "positive"),
        ({"model_axis": 2, "sharding": "fsdp"}, "Set sharding to 'auto'"),
        ({"offload": True}, "needs train"),
    ],
)
def test_a_mesh_or_an_offload_that_cannot_be(options, words):
    with pytest.raises(tb.BridgeError, match=words):
        tb.plan(mlp(), "v5e-4", inputs=torch.ones(4, 4), **options)


def test_offload_reaches_the_step(here, monkeypatch):
    def train_step(self, *args, **options):
        raise tb.BridgeError(f"offload={options.get('offload')}")

    monkeypatch.setattr(tb.JittableModule, "train_step", train_step)
    with pytest.raises(tb.BridgeError, match="offload=True"):
        tb.plan(mlp(), "v5e", inputs=torch.ones(4, 4), train=True, offload=True)


def huge():
    return nn.Linear(2**16, 2**17, bias=False)


def test_the_command_says_by_how_much_it_does_not_fit(here, capsys):
    status = main(["plan", f"{__name__}:huge", "--target", "v5e", "--input", "1x65536"])
    assert status == 1 and "DOES NOT FIT, by 16.25 GiB" in capsys.readouterr().out


def test_a_refusal_is_an_answer(here, monkeypatch):
    def refuse(*args):
        raise RuntimeError("memory required for HLO temporaries (20.00G) exceeds available HBM")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    found = tb.plan(mlp(), "v5e", inputs=torch.ones(4))
    assert not found and "by at least 4.25 GiB\nthe compiler refused: memory" in str(found)
    assert not dataclasses.replace(found, scratch=0)


def test_a_gpu_that_jax_would_not_fill_gets_a_note(here):
    with torch.device("meta"):
        found = tb.plan(nn.Linear(2**16, 80_000), "l4", inputs=torch.ones(1, 2**16))
    assert found and 2 * GIB < found.left < 3 * GIB and "MEM_FRACTION" in found.notes[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp, {"target": "v9"}, "The chips are v4, v5e"),
        (mlp, {"target": "v5e-3"}, "Choose among v5e, v5e-1, v5e-4"),
        (mlp, {"tokens": 0}, "not a positive integer"),
        (mlp, {"batch": 2.5}, "not a positive integer"),
        (mlp, {"dtype": "int3"}, "is not one of"),
        (mlp, {"remat": True}, "needs train"),
        (mlp, {"inputs": 3}, "inputs takes a tensor"),
        (mlp, {}, "cannot infer inputs"),
        (mlp, {"inputs": torch.ones(4), "tokens": 8}, "has its own"),
        (mlp, {"sharding": "all"}, "is not 'data'"),
        (mlp, {"inputs": torch.ones(3, 4), "target": "v5e-4", "train": True}, "does not divide"),
        (lambda: 3, {}, "not int"),
        (lambda: __file__, {}, "is a file"),
        (lambda: Path(__file__).parent, {}, "has no config.json"),
        (lambda: nn.LazyLinear(2), {}, "lazy module"),
        (lambda: Lambda(abs, lock=threading.Lock()), {}, "cannot be copied"),
    ],
)
def test_bad_input(here, model, options, message):
    with pytest.raises(tb.BridgeError, match=message):
        tb.plan(model(), **{"target": "v5e"} | options)


@pytest.mark.parametrize(("target", "package"), [("v5e", "libtpu=="), ("h100", "jax-cuda13-pjrt")])
def test_a_missing_compiler_is_named(no_compilers, folder, capsys, target, package):
    assert main(["plan", str(folder), "--target", target]) == 2
    words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert f"--target={compilers.COMPILERS[CHIPS[target].platform].folder}" in words
    assert any(word.startswith(package) for word in words)


def test_no_compiler_is_loaded_without_the_safeguards(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    with pytest.raises(tb.BridgeError, match="only by plan"):
        absent_devices(find_machine("v5e"))


# In libtpu's place: it records the process that imports it, and ends that.
WITNESS = """
import json, os, sys
json.dump([dict(os.environ), os.readlink("/proc/self/ns/net")], open(__file__ + ".seen", "w"))
print("the witness was imported", file=sys.stderr, flush=True)
os._exit(9)
"""
CALLER = """
import os, sys, torch, torch_bridge

class Local(torch.nn.Linear): ...

before = dict(os.environ)
try:
    torch_bridge.plan(Local(2, 2), "v5e", inputs=torch.ones(2))
except torch_bridge.BridgeError as error:
    print(error)
assert dict(os.environ) == before and not {"jax", "libtpu"} & set(sys.modules)
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="the compilers need Linux")


@pytest.fixture
def witnessed(tmp_path):
    """Runs a command as on a TPU's host, and asserts that libtpu saw both safeguards."""
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu/__init__.py").write_text(WITNESS)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    host = {"PYTHONPATH": path, "JAX_PLATFORMS": "tpu", "TPU_WORKER_ID": "3", "COMPILERS": "tpu"}

    def run(*words):
        variables = os.environ | host | {"TPU_NAME": "mine"}
        variables.pop("TPU_SKIP_MDS_QUERY", None)
        done = subprocess.run(words, env=variables, capture_output=True, text=True)
        seen, network = json.loads((tmp_path / "libtpu/__init__.py.seen").read_text())
        assert (seen["TPU_SKIP_MDS_QUERY"], seen["JAX_PLATFORMS"]) == ("1", "cpu")
        assert seen["TPU_WORKER_ID"] == "0" and "TPU_NAME" not in seen
        assert (network != os.readlink("/proc/self/ns/net")) == bool(compilers.without_network())
        return done

    return run


@linux
def test_only_a_guarded_child_loads_libtpu_and_its_death_is_an_error(witnessed):
    done = witnessed(sys.executable, "-c", CALLER)
    assert done.returncode == 0, done.stderr
    assert "the status 9" in done.stdout and "the witness was imported" in done.stdout


SCRIPT = Path(__file__).parents[2] / "scripts/with_compilers"


@linux
def test_the_script_has_the_same_safeguards(witnessed):
    if not compilers.without_network():
        pytest.skip("this system lets no network namespace be made")
    assert witnessed(SCRIPT, sys.executable, "-c", "import libtpu").returncode == 9


@linux
def test_the_script_runs_nothing_without_a_namespace(tmp_path):
    (tmp_path / "unshare").symlink_to("/bin/false")
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = SCRIPT, sys.executable, "-c", "print('ran')"
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (77, "") and "network namespace" in done.stderr
