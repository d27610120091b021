"""Records a gradient of a gradient, to any order, in the place of a call's backward pass."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.capture.backward import nodes_under, real_leaves
from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import extract

# The keys of the outputs that get a vector, then those of the inputs of each gradient in turn.
Slots = tuple[tuple[Any, ...], ...]


@dataclasses.dataclass(frozen=True)
class Vector:
    """The source of an input: the cotangent for one of a slot's keys."""

    slot: int
    key: Any


def record(
    tracer: Tracer, outputs: Mapping[Any, Tensor], slots: Slots, sources: Mapping[int, int]
) -> tuple[fx.Graph, list[Any]]:
    """The graph of the last gradient, and the keys that it reaches.

    A key is the number of an input, or an earlier `Vector`. `sources` gives the input of each leaf
    that is tied to another. Complex vectors and gradients are JAX's, the conjugates of PyTorch's.
    """
    recorder, inputs = tracer.recorder, tracer.inputs
    leaves: list[tuple[Any, Tensor]] = []
    for slot, (given, wanted) in enumerate(itertools.pairwise(slots)):
        roots, cotangents = [], []
        for key in given:
            if (output := outputs.get(key)) is not None and output.requires_grad:
                source = Vector(slot, key)
                blank = recorder.blank(output.shape, None, output.dtype, output.device)
                vector = recorder.bind(blank, recorder.placeholder(source, blank)).requires_grad_()
                leaves.append((source, vector))
                roots.append(output)
                cotangents.append(vector.conj_physical())
        real = [leaf.variable for leaf in real_leaves(tracer, roots, 0)]
        numbered = [*((inputs.number(leaf), leaf) for leaf in real), *inputs.leaves.items()]
        named = [*leaves, *((sources.get(n, n), leaf) for n, leaf in numbered)]  # type: ignore[arg-type]
        chosen = [(key, leaf) for key, leaf in named if key in wanted]
        outputs = _gradients(roots, cotangents, chosen, has_history=slot < len(slots) - 2)
    return extract(recorder.graph, recorder.nodes(list(outputs.values()))), list(outputs)


def _gradients(
    roots: list[Tensor], cotangents: list[Tensor], leaves: Sequence[tuple[Any, Tensor]],
    has_history: bool,
) -> dict[Any, Tensor]:  # fmt: skip
    if not (roots and leaves):
        return {}
    # Autograd would pass such a node by, since it leads to none of the leaves.
    if any(node.name() == "torch::autograd::Error" for node in nodes_under(roots)):
        raise Untraceable("it passes torch.cond, or a backward that is marked once_differentiable")
    with torch.autograd.set_multithreading_enabled(False), torch_private.no_autocast():
        found = torch_private.run_backward(
            tuple(roots), tuple(cotangents), True, has_history, tuple(x for _, x in leaves),
            allow_unreachable=True, accumulate_grad=False,
        )  # fmt: skip
    gradients: dict[Any, Tensor] = {}
    for (key, _), gradient in zip(leaves, found):
        if gradient is not None:
            gradient = gradient.conj_physical()
            gradients[key] = gradients[key] + gradient if key in gradients else gradient
    return gradients
