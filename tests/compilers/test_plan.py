"""`plan` from end to end, through its child process."""

import json
import re
from pathlib import Path

import jax
import pytest
import torch
import transformers
from quantised import FORMS, quantised

import torch_bridge as tb
from benchmarks.layers import LLAMA_3_8B
from torch_bridge.__main__ import main
from torch_bridge.planning.account import account_of
from torch_bridge.planning.chips import CHIPS, GIB, find_machine

pytestmark = pytest.mark.compilers


def test_the_example_in_the_docs(target):
    page = (Path(__file__).parents[2] / "docs/plan.md").read_text()
    (example,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    namespace = {}
    exec(example.replace('"h100-8"', f'"{target}-8"'), namespace)
    found = namespace["found"]
    assert found.weights == pytest.approx(2 * 2 * 4096 * 16384 / 8, rel=0.01)
    # No chip here is faster than 1,000 TFLOP/s, or slower than 10.
    products = 5 * 2 * 1024 * 4096 * 16384
    assert products / 1e15 < found.seconds < products / 1e13


@pytest.mark.sweep
def test_a_configuration_that_fits_only_with_short_texts(target, tmp_path, capsys):
    settings = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | settings))
    words = ["plan", str(tmp_path), "--target", target, "--batch", "128", "--tokens"]
    assert main([*words, "16"]) == 0 and "by the compiler's estimate" in capsys.readouterr().out
    assert main([*words, "4096"]) == 1 and "DOES NOT FIT, by" in capsys.readouterr().out


@pytest.mark.sweep
def test_eight_billion_weights_of_four_bits_fit_in_16_gib(target):
    config = transformers.LlamaConfig(**LLAMA_3_8B | {"num_hidden_layers": 32})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        found = tb.plan(quantised(model, "nf4"), target)
    assert found.weights < 5 * GIB and found.memory - found.left < CHIPS["v5e"].memory / 2


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_each_quantised_form_compiles(form, target, device):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    fast = tb.JittableModule(quantised(layers.bfloat16(), form), device=device, strict=True)
    account = account_of(fast.lower(torch.ones(8, 256).bfloat16()), find_machine(target).chip, {})
    assert account.arguments < 1.3 * 2 * 256 * 256


@pytest.mark.sweep
def test_a_models_error_comes_back(target):
    with pytest.raises(tb.BridgeError, match="reduction dim"):
        tb.plan(torch.nn.Linear(4, 4), target, inputs=torch.ones(2, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("target", [*CHIPS, *(f"{kind}-16" for kind in CHIPS)], indirect=True)
def test_the_compiler_knows_each_chip(target, devices_of):
    machine, devices = find_machine(target), devices_of(target)
    place = jax.sharding.make_single_device_sharding(devices[0])
    x = jax.ShapeDtypeStruct((2**15, 2**14), "bfloat16", sharding=place)
    account = account_of(jax.jit(lambda x: x.T @ x).lower(x), machine.chip, {})
    assert len(devices) == machine.chips and account.arguments == GIB
