"""What `sharding="auto"` has chosen, with layers that are alike in one line."""

import collections
from collections.abc import Iterator, Mapping

import torch

from torch_bridge.signature.subclasses import taken_apart
from torch_bridge.state.automatic import AutoPlacement


def layout_of(model: torch.nn.Module, placement: AutoPlacement) -> dict[str, str]:
    """By a pattern of parameters' names, their spec and where that came from."""
    choices = {}
    for name, tensor in taken_apart(model.named_parameters()):
        spec = placement.spec(name, tuple(tensor.shape))
        entries = (axes[0] if isinstance(axes, tuple) and len(axes) == 1 else axes for axes in spec)
        origin = "the graph" if name in placement.derived else "FSDP alone"
        origin = "the model's plan" if name in placement.planned else origin
        choices[name] = f"P({', '.join(map(repr, entries))}), by {origin}"
    return dict(_collapsed(choices, max((name.count(".") + 1 for name in choices), default=0)))


def _collapsed(choices: Mapping[str, str], depth: int) -> Iterator[tuple[str, str]]:
    """Numbers among the first `depth` parts of names become *, unless that joins unlike choices."""
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, choice in choices.items():
        parts = enumerate(name.split("."))
        pattern = ".".join("*" if part.isdigit() and at < depth else part for at, part in parts)
        groups[pattern][name] = choice
    for pattern, members in groups.items():
        if len(members) == 1:
            yield from members.items()
        elif len(alike := set(members.values())) == 1:
            yield pattern, alike.pop()
        else:
            yield from _collapsed(members, depth - 1)
