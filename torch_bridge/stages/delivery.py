"""Builds what the caller gets from a program's outputs, and repeats the call's Python effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_bridge.capture.results import Result
from torch_bridge.capture.trace import Trace
from torch_bridge.signature import objects
from torch_bridge.signature.objects import MISSING
from torch_bridge.signature.template import Builder
from torch_bridge.stages.call import Call
from torch_bridge.stages.trimming import trimmed
from torch_bridge.state.convert import copy_to_torch, to_torch


def as_result(call: Call, outputs: Any, position: int, device: torch.device) -> torch.Tensor:
    """An output as a tensor of its true shape."""
    return trimmed(to_torch(outputs[position], device), call.true_shape(position))


def torch_results(
    call: Call, trace: Trace, outputs: Sequence[Any], made: dict[int, torch.Tensor]
) -> list[torch.Tensor]:
    """The results as tensors, aliased as in eager. `made` has those converted already."""

    def output(position: int, device: torch.device) -> torch.Tensor:
        if position not in made:
            made[position] = as_result(call, outputs, position, device)
        return made[position]

    def tensor(result: Result) -> torch.Tensor:
        if result.view_of_output is not None:
            base = output(result.view_of_output, result.device)
        elif result.same_as is None and result.view_of_input is None:
            return output(result.position, result.device)
        else:
            base = call.tensor(result.view_of_input or result.same_as or 0)
            if not isinstance(base, torch.Tensor):
                return output(result.position, result.device)
            if result.same_as is not None:
                return base
        if any(step.is_strided for step in result.steps) and result.view_of_output is not None:
            return output(result.position, result.device)
        view = base.detach()
        try:
            for step in result.steps:
                view = step.apply(view, call.point)
        except RuntimeError:  # The view needs strides that our contiguous output lacks.
            return output(result.position, result.device)
        return view

    return [tensor(result) for result in trace.results]


def deliver(call: Call, trace: Trace, results: Sequence[Any], stored: Any = None) -> Any:
    """The returned value. `stored` replaces `results` in what the model keeps."""
    given, around = call.arguments.objects, call.scan.surroundings.objects

    def known(number: int) -> Any:
        return given[number] if number < len(given) else around[number - len(given)]

    builder = Builder(results, trace.code, known, point=call.point)
    if not trace.effects:
        return builder.build(trace.template)
    other = builder if stored is None else Builder(stored, trace.code, known, point=call.point)
    for effect in trace.effects:
        value = effect.value
        if value is not MISSING:
            value = builder.build(effect.value)
            if other is not builder:
                for_model = other.build(effect.value)
                value = value if effect.number < len(given) else for_model
        effect.apply(known(effect.number), value)
    return builder.build(trace.template)


def deliver_arrays(call: Call, trace: Trace, outputs: Sequence[Any]) -> Any:
    """`deliver` for a caller with JAX arrays, which cannot be written to but can be replaced."""
    arrays = call.arguments.tensors
    replaced = {w.source: outputs[w.position] for w in trace.writes if w.source < call.given}
    if replaced:
        _replace_members(call.arguments.objects, {id(arrays[n]): a for n, a in replaced.items()})
    # A replaced array serves as the result too, so that the caller donates one buffer and not two.
    results = [
        replaced[r.same_as]
        if r.same_as in replaced
        else trimmed(outputs[r.position], call.true_shape(r.position))
        for r in trace.results
    ]
    stored = None
    if any(effect.number >= len(call.arguments.objects) for effect in trace.effects):
        stored = [
            call.tensor(result.same_as)
            if result.same_as is not None and call.is_state(result.same_as)
            else copy_to_torch(array, result.device)
            for result, array in zip(trace.results, results)
        ]
    return deliver(call, trace, results, stored)


def _replace_members(containers: Sequence[Any], replacements: Mapping[int, Any]) -> None:
    for container in containers:
        for name, member in objects.attributes(container).items():
            if id(member) in replacements:
                objects.set_attribute(container, name, replacements[id(member)])
        entries = objects.items(container)
        if isinstance(entries, dict):
            for key, member in entries.items():
                if id(member) in replacements:
                    objects.set_item(container, key, replacements[id(member)])
        elif entries and any(id(member) in replacements for member in entries):
            objects.set_items(container, [replacements.get(id(m), m) for m in entries])
