"""PyTorch's operator database with the numbers among the arguments as inputs of the program."""

import random
import warnings

import pytest
import torch
from opinfo_judge import compare, evaluator, name_of, operators, samples_of

import torch_bridge as tb

SEED, SAMPLES, SLICE = 0, 2, 15
_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AssertionError, ZeroDivisionError)


class _WithNumbers(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, tensors, numbers):
        return self.run(iter(tensors), numbers)


def _judge(op, mode):
    """The floats change, and then the ints. Only what eager takes is compared."""
    evaluate = evaluator(mode)
    for sample, module in samples_of(op, mode, SEED, SAMPLES, lambda x: True):
        own, fast = module.numbers, tb.JittableModule(_WithNumbers(module.run))
        floats = [[x * scale if type(x) is float else x for x in own] for scale in (1, 0.7, 0.4)]
        ints = [[x + step if type(x) is int else x for x in own] for step in (1, 0, -1)]
        ints = [] if op.name.startswith("grid_sampler") else ints  # Unchecked modes.
        for numbers in [*floats, *ints] if own else ():
            module.numbers = numbers
            try:
                want = evaluate(module, module.fresh())
            except _FAILURES:
                continue
            got = evaluate(lambda *tensors: fast(tensors, numbers), module.fresh())  # noqa: B023
            compare(op, sample, module, evaluate, got, want)


CASES = [
    pytest.param(op, mode, id=f"{name_of(op)}-{mode}")
    for mode in ("float32", "gradient", "int64")
    for op in operators(mode)
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "mode"), random.Random(SEED).sample(CASES, SLICE))
def test_slice(op, mode):
    with warnings.catch_warnings(action="ignore"):
        _judge(op, mode)


@pytest.mark.sweep
@pytest.mark.parametrize(("op", "mode"), CASES)
def test_sweep(op, mode):
    with warnings.catch_warnings(action="ignore"):
        _judge(op, mode)
