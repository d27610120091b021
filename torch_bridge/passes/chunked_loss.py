"""Computes a loss over a large vocabulary, and its gradients, on a few of the rows at a time."""

import contextlib
from typing import Any

from torch import fx

from torch_bridge.ir.graph import Spec, reordered
from torch_bridge.ops.losses import total_weight
from torch_bridge.passes.chunk_loop import NONE, ChunkLoop, wide
from torch_bridge.passes.chunks import Chunks
from torch_bridge.passes.editing import Editor, named
from torch_bridge.passes.logits import NORMALIZERS, Logits, Role, head_of
from torch_bridge.passes.masks import Opaque, filled_with, kind
from torch_bridge.targets import Target


def chunk_losses(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Takes a head's product, its loss and their gradients in chunks, and keeps no logits."""
    heads = dict.fromkeys(head_of(node) for node in graph.nodes if kind(node) in NORMALIZERS)
    for head in filter(None, heads):
        if (chunks := Chunks.of(head, target)).count > 1:
            with contextlib.suppress(Opaque):
                return chunk_losses(_chunked(graph, Logits(head), chunks), weights, target)
    return graph


def _chunked(graph: fx.Graph, logits: Logits, chunks: Chunks) -> fx.Graph:
    for node in list(graph.nodes):
        reads = not logits.frames.keys().isdisjoint(node.all_input_nodes)
        if reads and (value := filled_with(node)) is not None:
            node.replace_all_uses_with(Editor(node).full(node.meta["spec"], value))
    exits = [node for node in sorted(logits.roles) if node not in logits.frames]
    for node in exits:
        if logits.roles[node][0] is Role.PICK:
            _part_total(node)
    for members in _loops(graph, logits, exits):
        ChunkLoop(logits, chunks, members)
    for node in logits.roles:  # The loops have taken their conditions over.
        node.meta["nested"] = True
    return reordered(graph)


def _part_total(node: Any) -> None:
    """The count of labels needs no logits. Known before them, it lets both passes share a loop."""
    given, edit, (_, spec) = named(node), Editor(node), node.meta["spec"]
    labels = given["target"], given["weight"], given["ignore_index"]
    node.meta["total"] = total = edit.add(total_weight, Spec((), wide(spec.dtype)), *labels)
    for user in [user for user in node.users if user.args[1] == 1]:
        unused = given["reduction"] == NONE
        user.replace_all_uses_with(edit.full(spec, 0) if unused else edit.cast(total, spec.dtype))
        node.graph.erase_node(user)


def _loops(graph: fx.Graph, logits: Logits, exits: list[fx.Node]) -> list[list[fx.Node]]:
    """The exits, in groups. One that depends on another's result has the logits made again."""
    waits: dict[fx.Node, int] = {}  # For how many loops.
    loops: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        waits[node] = max((waits[x] for x in node.all_input_nodes), default=0)
        if waits[node] and "guess" in node.meta:  # Later checks could fail ahead of this guard.
            raise Opaque
        # The gradient of `amax` would compare logits that were made twice, and may differ.
        if waits[node] and kind(node) == "eq" and node in logits.frames:
            raise Opaque
        if node in exits:
            loops.setdefault(waits[node], []).append(node)
            waits[node] += 1
    return [loops[number] for number in sorted(loops)]
