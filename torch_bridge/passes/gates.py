"""What waits at the gates of recomputed blocks, and where it is kept until then."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from jax.sharding import PartitionSpec
from torch import fx

from torch_bridge.ir.graph import gate, moved, output_node
from torch_bridge.ops.layouts import laid_out
from torch_bridge.ops.scanning import unstacked
from torch_bridge.passes.constraints import batch_shards
from torch_bridge.passes.editing import Editor, shape
from torch_bridge.passes.partition import forward_nodes
from torch_bridge.passes.splits import Split
from torch_bridge.targets import Target


def _block_inputs(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each gate, with each value of the forward pass that is kept for it alone."""
    waits = graph.find_nodes(op="call_function", target=gate)
    early = set(forward_nodes(graph) if waits else ())
    for wait in waits:
        for node in [x for x in wait.all_input_nodes if x in early]:
            if sum(user.target is gate for user in node.users) == 1:
                yield wait, node


def split_block_inputs(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Keeps what enters a recomputed block split over the devices that would each have a copy."""
    others = tuple(axis for axis in target.mesh.axis_names if axis not in target.batch_axes)
    copies = target.mesh.size // batch_shards(target)

    def held(edit: Editor, node: fx.Node, last: Any) -> fx.Node:
        made, middle = edit.like(laid_out, node), [None] * (len(shape(node)) - 2)
        made.meta["layout"] = PartitionSpec(target.batch_axes or None, *middle, last)
        return made

    for wait, node in _block_inputs(graph) if copies > 1 else ():
        by_examples = node.meta.get("batch") == Split(0) or batch_shards(target) == 1
        if by_examples and len(shape(node)) > 1 and shape(node)[-1] % copies == 0:
            (after,) = (x for x in wait.users if wait.args[0][x.args[1]] is node)  # type: ignore[index]
            edit, whole = Editor(min(node.users)), held(Editor(after.next, after), after, None)
            wait.replace_input_with(node, held(edit, held(edit, node, None), others))
            after.replace_all_uses_with(whole, lambda user: user.target is not laid_out)
    return graph


def offload_block_inputs(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Keeps what enters one recomputed block in the host's memory, until that block needs it."""
    for wait, node in _block_inputs(graph):
        away = Editor(node.next if node.target is laid_out else min(node.users))
        wait.replace_input_with(node, Editor(wait).like(moved, away.like(moved, node, True), False))
    return graph


def finish_blocks(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Has a recomputed block wait until the one before has given its weights their gradients."""
    waits, last = graph.find_nodes(op="call_function", target=gate), output_node(graph)
    # Those of scanned layers are rows of a stack, which is there already.
    results = [
        node
        for node in last.all_input_nodes
        if len(node.users) == 1 and node.target is not unstacked
    ]
    for earlier, wait in itertools.pairwise(sorted(waits)):
        done = [node for node in results if earlier < node < wait]
        first = len(wait.args[0])
        wait.args = ([*wait.args[0], *done],)
        wait.meta["spec"] = [node.meta["spec"] for node in wait.args[0]]
        for position, node in enumerate(done, first):
            given = Editor(wait.next).add(operator.getitem, node.meta["spec"], wait, position)
            last.replace_input_with(node, given)
    return graph
