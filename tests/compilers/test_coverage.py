"""Operators and architectures compile, with no host callback, and for a TPU with no float64."""

import copy
import random
import re

import pytest
import torch
from architectures import ARCHITECTURES
from models.test_architectures import FALLBACKS
from opinfo_judge import _Call, name_of, operators
from torch.utils import _pytree as pytree

from torch_bridge import JittableModule

pytestmark = [pytest.mark.compilers, pytest.mark.filterwarnings("ignore")]
QUICK = {
    "transformers.T5ForConditionalGeneration", "transformers.ResNetModel", "cumsum", "index_put",
    "nn.functional.cross_entropy", "sort", "where",
}  # fmt: skip
OPERATORS = {name_of(op): op for op in operators("float32")}


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in names]


@torch.no_grad()
def assert_compiles(device, model, args, kwargs):
    lowered = JittableModule(model, device=device).lower(*args, **kwargs)
    text = lowered.as_text()
    assert "callback" not in text and "stablehlo.send" not in text
    if device.platform == "tpu":  # It would emulate float64.
        args, kwargs = copy.deepcopy((args, kwargs))
        seen = pytree.tree_leaves((args, kwargs, model(*args, **kwargs), model.state_dict()))
        if not any(getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in seen):
            assert not re.findall(r".*[<x]f64>.*", text)[:3]
    assert lowered.compile().memory_analysis() is not None


@pytest.mark.parametrize("name", cases(OPERATORS))
def test_operator(name, device):
    samples = list(OPERATORS[name].sample_inputs("cpu", torch.float32))
    calls = (_Call(OPERATORS[name], s) for s in random.Random(0).sample(samples, len(samples)))
    call = next((c for c in calls if c.dense and all(x.numel() for x in c.fresh())), None)
    if call is None:
        pytest.skip("the database has no dense sample with elements for it")
    assert_compiles(device, call, call.fresh(), {})


@pytest.mark.parametrize("name", cases(ARCHITECTURES))
def test_architecture(name, device):
    if name in FALLBACKS:
        pytest.xfail("no program can stand for its call on any device")
    assert_compiles(device, *ARCHITECTURES[name]())
