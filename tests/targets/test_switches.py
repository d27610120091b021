"""torch's switches of precision mean on each platform what torch says."""

import re

import pytest
import torch
from helpers import Lambda
from other_targets import running_as, wrapped
from torch import nn

from torch_bridge import JittableModule

backends = torch.backends
SWITCHES = {
    "none": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "matmul in TF32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "no TF32 in cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "convolutions in full": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "all in TF32": lambda: setattr(backends, "fp32_precision", "tf32"),
}
# Of a product, a convolution and a recurrent layer. On a GPU, DEFAULT is TF32.
EXPECTED = {
    ("tpu", "none"): "HIGHEST HIGHEST HIGHEST",
    ("tpu", "high"): "HIGH HIGHEST HIGHEST",
    ("tpu", "medium"): "DEFAULT HIGHEST HIGHEST",
    ("tpu", "matmul in TF32"): "HIGH HIGHEST HIGHEST",
    ("tpu", "all in TF32"): "HIGH HIGH HIGH",
    ("cuda", "none"): "HIGHEST DEFAULT DEFAULT",
    ("cuda", "high"): "DEFAULT DEFAULT DEFAULT",
    ("cuda", "no TF32 in cuDNN"): "HIGHEST HIGHEST HIGHEST",
    ("cuda", "convolutions in full"): "HIGHEST HIGHEST DEFAULT",
}


@pytest.fixture(autouse=True)
def _restored(no_grad, monkeypatch):
    # Importing the operator database forbids setting these.
    monkeypatch.setitem(
        backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True
    )
    yield
    backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


def _precisions(text):
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return [(re.findall(r"HIGHEST|HIGH", line) or ["DEFAULT"])[0] for line in lines]


def _layers(m, x):
    return m.rnn(m.convolution(x @ x))[0]


@pytest.mark.parametrize(("name", "switch"), EXPECTED)
def test_each_switch_reaches_its_own_operators(name, switch):
    with running_as(name):
        fast = JittableModule(Lambda(_layers, convolution=nn.Conv1d(4, 4, 2), rnn=nn.GRU(3, 3)))
    SWITCHES[switch]()
    product, convolution, *recurrent = _precisions(fast.lower(torch.ones(2, 4, 4)).as_text())
    assert " ".join([product, convolution, *set(recurrent)]) == EXPECTED[name, switch]


def test_a_switch_is_part_of_the_key():
    fast = wrapped(torch.neg)
    for count, switch in enumerate(["none", "convolutions in full", "high", "medium"], 1):
        SWITCHES[switch]()
        fast(torch.ones(1))
        assert fast.stats.traces == count


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "result"),
    [
        ("tpu", torch.bfloat16, "DEFAULT", "bf16"),
        ("tpu", torch.float16, "HIGH", "f16"),  # One pass in bfloat16 would drop three bits.
        ("cuda", torch.bfloat16, "DEFAULT", "bf16"),
        ("cuda", torch.float16, "DEFAULT", "f16"),
    ],
)
def test_16_bit_factors_ask_for_no_more_than_they_have(name, dtype, precision, result):
    x = torch.ones(4, 4, dtype=dtype)
    with running_as(name):
        text = wrapped(lambda x: torch.addmm(x, x, x)).lower(x).as_text()
    assert _precisions(text) == [precision]
    assert re.search(rf"dot_general.*-> tensor<4x4x{result}>", text)
