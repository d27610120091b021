"""PyTorch's operator database under each accelerator's passes, rules and types."""

import random

import pytest
from opinfo_judge import MODES, judge, name_of, operators
from other_targets import ACCELERATORS, running_as


def _cases(count, *marks):
    for name in ACCELERATORS:
        for mode in MODES:
            for op in random.Random(f"{name}{mode}{count}").sample(operators(mode), count):
                yield pytest.param(name, op, mode, id=f"{name}-{name_of(op)}-{mode}", marks=marks)


@pytest.mark.parametrize(("name", "op", "mode"), [*_cases(1), *_cases(100, pytest.mark.sweep)])
def test_agrees_with_eager(name, op, mode):
    with running_as(name):
        judge(op, mode, seed=0, samples=2)
