"""PyTorch's operator database on padded inputs, whose padding holds NaN and infinities.

Each sample is traced at its own sizes, and then called at smaller ones in the same bucket.
"""

import functools
import os
import random
import warnings

import pytest
import torch
from opinfo_judge import MODES, compare, evaluator, name_of, operators, samples_of

import torch_bridge as tb

SEED = int(os.environ.get("OPINFO_SEED", "0"))
SAMPLES, SLICE = 2, 10
_MODES = ("float32", "gradient", "int64")
_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, ZeroDivisionError)


class _ByName(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, **tensors):
        return self.run(iter(tensors.values()))


def _cut(tensors, axes, sizes):
    def cut(x, own):
        part = x.detach()[tuple(slice(sizes.get(own.get(axis))) for axis in range(x.ndim))]
        return part.clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)

    return list(map(cut, tensors, axes))


def _judge(op, mode, seed):
    """For each sample, whether its first trace served a smaller size too.

    The axes of one size get one of two names, so that a call can also give them sizes that differ.
    """
    evaluate, rng, padded = evaluator(mode), random.Random(f"{seed}{op.name}"), []
    for sample, module in samples_of(op, mode, seed, SAMPLES, lambda x: max((0, *x.shape)) > 1):
        whole = module.fresh()
        size = rng.choice([n for x in whole for n in x.shape if n > 1])
        axes = [{a: rng.choice("nm") for a, n in enumerate(x.shape) if n == size} for x in whole]
        buckets = {f"x{at}": own for at, own in enumerate(axes) if own}
        buckets |= {name: [size + 3] for own in axes for name in own.values()}
        fast = tb.JittableModule(_ByName(module.run), buckets=buckets)

        def call(*tensors, fast=fast):
            return fast(**{f"x{at}": x for at, x in enumerate(tensors)})

        less = rng.randint(min(2, size - 1), size - 1)
        for n, m in dict.fromkeys([(size, size), (less, less), (less, size), (size, less), (1, 1)]):
            if name_of(op).endswith("pad.circular") and min(n, m) + min(sample.args[0]) < 1:
                continue  # The whole axis is cut off, and eager returns uninitialised memory.
            module.fresh = functools.partial(_cut, whole, axes, {"n": n, "m": m})
            try:
                want = evaluate(module, module.fresh())
            except _FAILURES:
                if n == m == size:
                    break
                if not _is_refused(evaluate, call, module):
                    assert not _is_refused(evaluate, tb.JittableModule(module), module), (n, m)
                continue
            compare(op, sample, module, evaluate, evaluate(call, module.fresh()), want)
            if n == m == size:
                padded.append(fast.stats.traces == 1 and not fast.stats.eager_calls)
                if not padded[-1]:
                    break
            elif n == m == less > 1:
                padded[-1] = fast.stats.traces == 1
    return padded


def _is_refused(evaluate, call, module):
    """Some kernels check what no shape function does, and then an exact program does not either."""
    try:
        evaluate(call, module.fresh())
    except _FAILURES:
        return True
    return False


def _cases(mode):
    return [pytest.param(op, mode, id=f"{name_of(op)}-{mode}") for op in operators(mode)]


SOME = [
    case for mode in _MODES for case in random.Random(f"{SEED}{mode}").sample(_cases(mode), SLICE)
]


@pytest.fixture(scope="module")
def tally():
    return {mode: {} for mode in MODES}


@pytest.mark.slow
@pytest.mark.parametrize(("op", "mode"), SOME)
def test_slice(op, mode):
    with warnings.catch_warnings(action="ignore"):
        _judge(op, mode, SEED)


@pytest.mark.sweep
@pytest.mark.parametrize(("op", "mode"), [case for mode in _MODES for case in _cases(mode)])
def test_sweep(op, mode, tally):
    with warnings.catch_warnings(action="ignore"):
        if padded := _judge(op, mode, SEED):
            tally[mode][name_of(op)] = any(padded)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", _MODES)
def test_share_that_is_padded(mode, tally, capsys):
    if len(results := tally[mode]) < len(operators(mode)) / 2:
        pytest.skip("needs the whole sweep of this mode to have run in this process")
    with capsys.disabled():
        print(f"\n{mode}: {sum(results.values())} of {len(results)} are padded in some sample")
    assert sum(results.values()) >= 0.7 * len(results)
