"""What differs between platforms is data, and only that data decides."""

import ast
import dataclasses
import types
from pathlib import Path

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, agree, mlp, pair

import torch_bridge
from torch_bridge import JittableModule
from torch_bridge.options import Options
from torch_bridge.passes.pipeline import PASSES
from torch_bridge.targets import PORTABLE, TARGETS, Kernel, target_of
from torch_bridge.targets.target import Tuning


def device(platform, version=""):
    client = types.SimpleNamespace(platform_version=version)
    return types.SimpleNamespace(platform=platform, client=client)


def test_devices_find_their_targets():
    devices = jax.devices()[0], device("gpu", "cuda 13000"), device("gpu", "rocm 7"), device("tpu")
    assert [target_of(each).name for each in devices] == ["cpu", "cuda", "rocm", "tpu"]
    assert target_of(device("abacus")) == dataclasses.replace(PORTABLE, name="abacus")


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_target_names_known_passes_and_every_precision(target):
    assert set(target.passes) <= set(PASSES)
    assert set(target.precisions) == {"highest", "high", "medium"}


def test_options_order_the_kernels_and_have_the_last_word():
    own = {"xla_cpu_experimental_ynn_fusion_type": ""}
    options = Options({"compiler_options": own}, kernels="pallas")
    target = TARGETS["cpu"].under(options, "high")
    assert target.kernels[:2] == (Kernel.PALLAS, Kernel.TILED_ATTENTION)
    assert target.xla_options == own
    assert Kernel.PALLAS not in TARGETS["cpu"].under(options, "high", mesh=object()).kernels
    assert PORTABLE.under(options, "high").kernels == ()


def _many_operators(m, x):
    y = F.max_pool2d(m.convolution(x), 2).flatten(2)
    y = F.scaled_dot_product_attention(y, y[:, :1], y[:, :1]) + y.sort(-1).values
    return y.half() @ y.half().mT, x.as_strided((3, 3), (2, 1), 1)


@pytest.mark.parametrize("name", ["cuda", "tpu"])
def test_the_rules_of_another_platform_give_eagers_results_here(name, monkeypatch):
    here = dataclasses.replace(TARGETS[name], name="cpu", torch_device="cpu")
    monkeypatch.setitem(TARGETS, "cpu", here)
    fast, reference = pair(Lambda(_many_operators, convolution=torch.nn.Conv2d(2, 2, 3, groups=2)))
    x = torch.randn(2, 2, 8, 8)
    with torch.no_grad():
        agree(fast, reference, x)
        text = fast.lower(x).as_text()
    assert "stablehlo.convolution" in text and "reduce_window" in text


def test_nothing_else_compares_a_platforms_name():
    found = []
    for file in Path(torch_bridge.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Compare) and file.parent.name != "targets":
                names = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                text = ast.unparse(node)
                if names & {*TARGETS, "gpu"} and ("platform" in text or "target.name" in text):
                    found.append(f"{file.name}: {text}")
    assert not found


def test_a_card_before_ampere_gets_no_kernel_that_it_cannot_run():
    old, new = device("gpu", "cuda 13000"), device("gpu", "cuda 13000")
    old.compute_capability, new.compute_capability = "7.5", "10.0"
    assert target_of(old).kernels == (Kernel.BLOCKED_ATTENTION, Kernel.SPLIT_GROUPS)
    assert target_of(new) is TARGETS["cuda"]


def test_a_chip_gets_the_tunings_of_its_kind():
    def names(kind):
        return {name for group in TARGETS["tpu"].tunings_for(kind) for name in group}

    assert names("TPU v5p") < names("TPU v5 lite") < names("TPU v6 lite")
    assert not any("collective_fusion" in name or "vmem" in name for name in names("TPU v5p"))


def test_a_step_has_the_tunings_that_its_compiler_takes(monkeypatch, tmp_path):
    """A dump shows that an option has reached XLA."""
    known = Tuning({"xla_dump_to": str(tmp_path / "tuned")})
    tunings = *TARGETS["tpu"].tunings, known
    monkeypatch.setitem(TARGETS, "cpu", dataclasses.replace(TARGETS["cpu"], tunings=tunings))
    own = {"compiler_options": {"xla_dump_to": str(tmp_path / "own")}}
    for folder, jit in (("own", own), ("tuned", None)):
        step = JittableModule(mlp(), jit).train_step(lambda m, x: m(x).sum(), optax.sgd(0.1))
        step.compile(torch.ones(4)) if jit else step.lower(torch.ones(4)).compile()
        assert {path.parent.name for path in tmp_path.glob("*/*train_step*")} == {"own", folder}
