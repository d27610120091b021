"""A stretch of steps as a module of its own, which is traced and run like any other."""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge.drivers.calling.steps import Step, members
from torch_bridge.errors import Untraceable
from torch_bridge.stages import Core
from torch_bridge.stages.scan import Scanner
from torch_bridge.stages.varying.option import Buckets

MOST_SEGMENTS = 256  # Of one wrapper.


class Entry(NamedTuple):
    """A step in a queue. Its results take the next places, and input `n` has the place `~n`."""

    step: Step
    tensors: tuple[int, ...]
    numbers: tuple[int, ...]


class Plan(NamedTuple):
    """All that tells two segments apart. Sizes and numbers are arguments, so they may vary."""

    entries: tuple[Entry, ...]
    names: tuple[str | None, ...]  # For each input, its name in the model's state.
    outputs: tuple[int, ...]


def _line(step: Step, tensors: Any, numbers: Any) -> Any: return step(tensors, numbers)  # fmt: skip


class _Steps:
    """Each runs under the model's line that queued it, for errors to name."""

    def __init__(self, plan: Plan, lines: Sequence[tuple[str, int]]) -> None:
        self._plan, self._lines = plan, lines

    def __call__(self, weights: Sequence[Any], tensors: Sequence[Any], numbers: Any) -> list[Any]:
        sources = iter(weights), iter(tensors)
        inputs = [next(sources[name is None]) for name in self._plan.names]
        values: list[Any] = []
        for (step, places, which), line in zip(self._plan.entries, self._lines):
            given = [values[place] if place >= 0 else inputs[~place] for place in places]
            values += members(_at(*line)(step, given, [numbers[n] for n in which]))
        return [values[place] for place in self._plan.outputs]


@functools.lru_cache(maxsize=4096)
def _at(file: str, line: int) -> Callable[..., Any]:
    return types.FunctionType(_line.__code__.replace(co_filename=file, co_firstlineno=line), {})


class Segment(torch.nn.Module):
    """It reaches nothing of the model but the weights that it reads."""

    def __init__(self, steps: _Steps) -> None:
        super().__init__()
        self.steps = steps
        self.weights: list[torch.Tensor] = []


def run_steps(segment: Segment, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """The method of every segment."""
    return segment.steps(segment.weights, tensors, numbers)


def core_for(
    core: Core, plan: Plan, lines: Sequence[tuple[str, int]], weights: list[torch.Tensor]
) -> tuple[Core, Untraceable | None]:
    """A core for a segment, with the model's state and compiler, and why it may not compile."""
    known = core.variants.setdefault(Segment, {})
    if (own := known.get(plan)) is None:
        own = copy.copy(core)
        own.model, own.variants, own.is_part = Segment(_Steps(plan, lines)), {}, True
        own.options = dataclasses.replace(core.options, write_back=True)
        own.buckets = Buckets(None, own.model, core.placement)
        own.scanner = Scanner(core.store, own.model)
        if len(known) < MOST_SEGMENTS:
            known[plan] = own
    if list(map(id, weights)) != list(map(id, own.model.weights)):
        own.model.weights = weights
    own.model.training = core.model.training
    if len(known) < MOST_SEGMENTS or plan in known:
        return own, None
    return own, Untraceable(f"its breaks have cut it into over {MOST_SEGMENTS} different programs")
