"""The fuzzer's programs with one size made variable, and NaN and infinities in its padding."""

import re

import optax
import pytest
import torch
from fuzz import judge
from fuzz.generate import generate
from fuzz.program import loss_of, results

import torch_bridge as tb

SIZE, ROOM = 13, 20  # No line draws a multiple of 13 by itself.
QUICK, IN_CI, ALL = 4, 30, 1000


def _at(program, size):
    """The program with `size` for 13, which it reads from an argument and cuts its weights to."""

    def scaled(name, shape):
        return tuple(
            n if n % SIZE else n // SIZE * (ROOM if name[0] == "w" else size) for n in shape
        )

    def symbolic(number):
        return number[0] if int(number[0]) % SIZE else f"({int(number[0]) // SIZE} * n)"

    cuts = [
        f"{w} = {w}[{''.join(f':{n}, ' for n in program.inputs[w])}...]" for w in program.weights
    ]
    lines = [re.sub(r"(?<![\w.])[1-9]\d*(?![\w.])", symbolic, x) for x in (*cuts, *program.lines)]
    inputs = {"x99": (size,)} | {
        name: scaled(name, shape) for name, shape in program.inputs.items()
    }
    return program.but(inputs=inputs, lines=("n = x99.shape[0]", *lines))


def _check(seed):
    """Whether the program was padded. Raises if a result, a gradient or an argument differs."""
    drawn = generate(seed, SIZE)
    first = _at(drawn, SIZE)
    module, _ = first.build(first.values())
    axes = {
        x: {a: "n" for a, n in enumerate(first.inputs[x]) if n == SIZE} for x in first.arguments
    }
    fast = tb.JittableModule(module, buckets={x: a for x, a in axes.items() if a} | {"n": [ROOM]})
    step = None
    if drawn.driver == "step":
        step = fast.train_step(
            lambda model, x: (loss_of(outputs := model(**x)), outputs),
            optax.chain(optax.trace(0.0), optax.scale(0.0)),
        )
    for size in (SIZE, 2 + seed % 11, ROOM):
        program = _at(drawn, size)
        if not judge.is_valid(program):
            continue
        args, traces = program.build(program.values())[1], fast.stats.traces
        module.zero_grad()
        if step is None:
            got = results(program, module, args, fast)
        else:
            got = dict(zip(program.outputs, step(dict(zip(program.arguments, args)))[1]))
            got |= {
                f"{n}.grad": torch.tensor(g.tolist(), dtype=program.dtype)
                for n, g in step.opt_state[0].trace.items()
            }
        assert (found := judge.difference_of(program, got)) is None, f"{found}\n{program}"
        if size == SIZE and fast.stats.traces > traces + 1:
            return False
    return True


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n < QUICK else pytest.mark.slow) for n in range(IN_CI)]
)
def test_a_random_program(seed):
    _check(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(IN_CI, ALL, 10))
def test_ten_more(first):
    assert sum(map(_check, range(first, first + 10)))
