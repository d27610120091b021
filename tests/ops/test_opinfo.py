"""PyTorch's own operator database as a test suite.

The default tests run a seeded slice. `pytest -m sweep -k opinfo` runs every operator in
every mode, and reports the share that needed no fallback. OPINFO_SEED draws other samples.
"""

import collections
import os
import random
import tomllib
from pathlib import Path

import pytest
from opinfo_judge import MODES, judge, name_of, operators

SEED = int(os.environ.get("OPINFO_SEED", "0"))
SAMPLES = 3
SLICE = 12  # Operators for each mode.
LEAST_NATIVE_SHARE = 0.9

_FAILURES = tomllib.loads(Path(__file__).with_name("opinfo_known_failures.toml").read_text())
KNOWN = {case: group["reason"] for group in _FAILURES["failure"] for case in group["cases"]}


def _case(op, mode):
    case = f"{name_of(op)}-{mode}"
    # Another seed may not draw the sample that fails.
    marks = [pytest.mark.xfail(reason=KNOWN[case], strict=SEED == 0)] if case in KNOWN else []
    return pytest.param(op, mode, id=case, marks=marks)


EVERY = {mode: [_case(op, mode) for op in operators(mode)] for mode in MODES}
SOME = [
    case for mode in MODES for case in random.Random(f"{SEED}{mode}").sample(EVERY[mode], SLICE)
]


@pytest.fixture(scope="module")
def tally():
    """For each mode, whether each operator that was run passed without a fallback."""
    return collections.defaultdict(dict)


@pytest.mark.parametrize(("op", "mode"), SOME)
def test_slice(op, mode):
    judge(op, mode, SEED, SAMPLES)


@pytest.mark.sweep
@pytest.mark.parametrize(("op", "mode"), [case for mode in MODES for case in EVERY[mode]])
def test_sweep(op, mode, tally):
    tally[mode][name_of(op)] = False
    verdict = judge(op, mode, SEED, SAMPLES)
    tally[mode][name_of(op)] = not verdict.on_host


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
def test_share_without_fallback(mode, tally, capsys):
    results = tally[mode]
    if len(results) < len(EVERY[mode]):
        pytest.skip("needs the whole sweep of this mode to have run in this process")
    rest = sorted(name for name, native in results.items() if not native)
    share = 1 - len(rest) / len(results)
    with capsys.disabled():
        print(f"\n{mode}: {share:.1%} of {len(results)} need no fallback. The rest: {rest}")
    assert share >= LEAST_NATIVE_SHARE


def test_known_failures_name_real_cases():
    assert set(KNOWN) <= {case.id for cases in EVERY.values() for case in cases}
