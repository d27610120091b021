"""`python -m torch_bridge`: check and demo, on folders and factories made here."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from architectures import ARCHITECTURES
from torch import nn

from torch_bridge import register_rule
from torch_bridge.__main__ import main
from torch_bridge.diagnosis import commands, pretrained
from torch_bridge.diagnosis.examples import example_inputs

hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

FACTORIES = """
import torch
from torch import nn

def alone(): return nn.Linear(4, 2)
def with_tensor(): return alone(), torch.ones(3, 4)
def with_args(): return nn.BatchNorm1d(4), (torch.randn(3, 4),)
def with_kwargs(): return alone(), {"input": torch.ones(4)}
def with_both(): return nn.Bilinear(4, 4, 1), [torch.ones(4)], {"input2": torch.ones(4)}
def number(): return 3

class Calls(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
    def forward(self, x):
        return getattr(torch.ops.command_tests, self.name)(x)

def wrong(): return nn.Sequential(alone(), Calls("wrong")), torch.ones(4)
def missing(): return Calls("missing"), torch.ones(4)
"""
for name in ("wrong", "missing"):
    torch.library.custom_op(
        f"command_tests::{name}", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    ).register_fake(torch.empty_like)
register_rule("command_tests::wrong", lambda x: -x)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command offline, with an empty cache, and returns its status and what it printed."""
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(commands, "_SECONDS_A_ROUND", 0.01)
    monkeypatch.setattr(commands, "_SETTLE", 0)
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled a file"))
    return lambda *argv: (main(list(map(str, argv))), "".join(capsys.readouterr()))


@pytest.fixture
def folder(tmp_path):
    model, *_ = ARCHITECTURES["transformers.GPT2LMHeadModel"]()
    model.save_pretrained(tmp_path / "my model", max_shard_size="40KB")
    return tmp_path / "my model"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_check_a_folder(run, folder):
    status, printed = run("check", folder)
    assert status == 0 and "equal to eager PyTorch" in printed, printed
    assert "GPT2LMHeadModel" in printed and "transformer.wte.weight = lm_head.weight" in printed
    assert "missing operators: none" in printed and "donated: none" in printed


def test_loads_the_weights_that_were_saved_and_no_kernel_that_the_folder_names(folder):
    import transformers

    want = transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()
    edit(folder / "config.json", attn_implementation="someone/kernel")
    model = pretrained.load_pretrained(str(folder))
    torch.testing.assert_close(model.state_dict(), want)
    assert not model.training and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("factory", ["with_tensor", "with_args", "with_kwargs", "with_both"])
def test_check_a_factory(run, factory):
    status, printed = run("check", f"factories:{factory}")
    assert status == 0, printed
    assert ("running_mean" in printed) == (factory == "with_args")


def test_check_fails_on_a_difference_and_if_strict_on_a_slow_path(run):
    status, printed = run("check", "factories:wrong")
    assert status == 1 and "command_tests.wrong.default" in printed and "module 1" in printed
    status, printed = run("check", "factories:missing")
    assert status == 0 and "missing operators:\n  command_tests.missing.default at" in printed
    assert run("check", "factories:missing", "--strict")[0] == 1
    assert run("demo", "factories:wrong")[0] == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["factories:alone"], "cannot infer inputs for Linear"),
        (["factories:alone", "--input", "2,4"], "is not of the form"),
        (["factories:with_args", "--device", "abacus"], "JAX has no device"),
        (["factories:number"], "gives int"),
        (["factories:absent"], "cannot import factories:absent"),
        (["someone/some-model"], "hub cannot be reached"),
        (["./no/such/folder"], "neither a folder nor"),
        ([__file__], "is a file"),
        ([os.path.dirname(__file__)], "has no config.json"),
    ],
)
def test_bad_models(run, argv, message):
    status, printed = run("check", *argv)
    assert status == 2 and message in printed and "Traceback" not in printed, printed


def test_refuses_pickles_remote_code_and_damaged_files(run, folder):
    def refused(message):
        status, printed = run("check", folder)
        assert status == 2 and message in printed, printed

    max(folder.glob("*.safetensors")).write_bytes(b"cut short")
    refused("is damaged")
    torch.save({}, folder / "pytorch_model.bin")
    edit(folder / "model.safetensors.index.json", weight_map={"a": "pytorch_model.bin"})
    refused("never loaded")
    (folder / "model.safetensors.index.json").unlink()
    refused("never loaded")
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    refused("never run")
    (folder / "config.json").write_text("{")
    refused("does not hold a JSON object")


@pytest.mark.parametrize(
    "name",
    [
        "ASTModel", "BertModel", "CLIPModel", "DacModel", "DetrForObjectDetection",
        "LlavaForConditionalGeneration", "ResNetModel", "Speech2TextModel",
        "T5ForConditionalGeneration", "VideoMAEModel", "Wav2Vec2ForCTC", "WhisperModel",
    ],
)  # fmt: skip
@torch.no_grad()
def test_inferred_inputs_fit(name):
    model, _, kwargs = ARCHITECTURES[f"transformers.{name}"]()
    inputs = example_inputs(model)
    assert inputs.keys() <= kwargs.keys() and model(**inputs)[0].isfinite().all()


def test_demo_with_given_inputs(run):
    status, printed = run("demo", "factories:alone", "--input", "input=5x4")
    assert status == 0 and "input=float32[5, 4]" in printed, printed
    assert float(printed.split("against eager: ")[1].split()[0]) < 1e-5 and "speed-up: " in printed


@pytest.fixture
def small_built_in(monkeypatch):
    subject = commands.Subject("stand-in", nn.Linear(2, 2), (torch.ones(2),), {})
    monkeypatch.setattr(commands, "_built_in", lambda: subject)


def test_demo_without_transformers(run, monkeypatch, small_built_in):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, printed = run("demo")
    assert status == 0 and "torch-bridge[hf]" in printed and "built-in model instead" in printed
    assert run("check", "someone/some-model")[0] == 2


def test_demo_does_not_wait_for_a_silent_hub(run, monkeypatch, small_built_in):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "hf_hub_url", lambda name, file: f"{address}/{file}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(pretrained, "_PATIENCE", 0.5)
        status, printed = run("demo")
    assert status == 0 and "cannot be reached" in printed and "stand-in" in printed, printed


def shell(*argv, **environment):
    command = [sys.executable, "-m", "torch_bridge", *argv]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_main_job_offline(tmp_path):
    printed = shell("demo", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert "cannot be reached" in printed and "built-in text encoder" in printed
    assert "speed-up: " in printed


@pytest.mark.hub
def test_the_main_job():
    printed = shell("demo")
    assert "BertModel" in printed and "speed-up: " in printed


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "microsoft/resnet-50", "openai/whisper-tiny"]
)
def test_check_pretrained_models(name):
    assert "equal to eager PyTorch" in shell("check", name)
