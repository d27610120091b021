"""PyTorch's operator database under each accelerator's passes, rules and types."""

import random

import pytest
from opinfo_judge import MODES, judge, name_of, operators
from other_targets import ACCELERATORS, running_as


def _cases(modes, count, *marks):
    for name in ACCELERATORS:
        for mode in modes:
            for op in random.Random(f"{name}{mode}{count}").sample(operators(mode), count):
                yield pytest.param(name, op, mode, id=f"{name}-{name_of(op)}-{mode}", marks=marks)


CASES = [*_cases(["int64", "gradient"], 1), *_cases(MODES, 60, pytest.mark.sweep)]


@pytest.mark.parametrize(("name", "op", "mode"), CASES)
def test_agrees_with_eager(name, op, mode):
    with running_as(name):
        judge(op, mode, seed=0, samples=2)
