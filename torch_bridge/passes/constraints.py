"""Follows the batch's axis through a graph, and holds each activation to the batch's layout.

XLA meets a batch and a weight that are split over the same devices, and has to gather one. Left to
itself it often takes the batch. A wrong guess here costs time, and changes no result.
"""

import math
import operator
from typing import Any

from jax.sharding import PartitionSpec
from torch import fx

from torch_bridge.ir.graph import Spec, pullback
from torch_bridge.ir.schemas import schema_of
from torch_bridge.ops.layouts import laid_out
from torch_bridge.passes.editing import Editor, is_pointwise, shape
from torch_bridge.passes.masks import axis_order, kind, reshapes
from torch_bridge.targets import Target

# A table with more rows than this for each token stays split: the rows that are read cost less.
_MOST_ROWS = 32
_LONGEST_VECTOR = 2**16


def batch_shards(target: Target) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(target.mesh.shape[axis] for axis in target.batch_axes)


def constrain_activations(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Keeps activations split by their examples, so that XLA gathers weights and not the batch."""
    if (shards := batch_shards(target)) == 1:
        return graph
    free = None if shards == target.mesh.size else PartitionSpec.UNCONSTRAINED
    for node in list(graph.nodes):
        if node.op == "placeholder":
            _gather_vector(node, target)
        if node.op != "call_function" or not isinstance(node.meta["spec"], Spec):
            continue
        axis = _batch_axis(node)
        if axis is not None and shape(node)[axis] and shape(node)[axis] % shards == 0:
            node.meta["batch"] = axis
            if not getattr(node.target, "is_view", False):
                entries = [
                    target.batch_axes if n == axis else free for n in range(len(shape(node)))
                ]
                node.meta["layout"] = PartitionSpec(*entries)
        if kind(node) in ("embedding", "embedding_dense_backward"):
            _gather_table(node, target)
    return graph


def _gathered(weight: fx.Node, user: fx.Node, target: Target) -> fx.Node:
    """A weight that is no longer split over the batch's devices."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in weight.meta["layout"])
    whole = (tuple(a for a in axes if a and a not in target.batch_axes) or None for axes in entries)
    made = Editor(user).like(laid_out, weight)
    made.meta.update(layout=PartitionSpec(*whole), varies=True)
    return made


def _gather_vector(node: fx.Node, target: Target) -> None:
    """Its split would spread to what has no batch, such as the rotary angles of all positions."""
    users = [user for user in node.users if user.op != "output" and user.target is not laid_out]
    is_small = len(shape(node)) == 1 and shape(node)[0] <= _LONGEST_VECTOR
    if users and is_small and any(node.meta.get("layout", ())) and "batch" not in node.meta:
        made = _gathered(node, min(users), target)
        for user in users:
            user.replace_input_with(node, made)


def _gather_table(node: Any, target: Target) -> None:
    """XLA would look the whole batch up in each device's rows, and add the results."""
    table, index = node.args[0] if kind(node) == "embedding" else node, node.args[1]
    if "batch" not in index.meta or shape(table)[0] > _MOST_ROWS * math.prod(shape(index)):
        return
    if table is node:
        readers = (user for user in index.users if kind(user) == "embedding")
        tables = (user.args[0] for user in readers if shape(user.args[0]) == shape(node))
        if gathered := next((table for table in tables if table.target is laid_out), None):
            node.meta["layout"] = gathered.meta["layout"]
    elif table.op == "placeholder" and "layout" in table.meta:
        node.update_arg(0, _gathered(table, node, target))


def _batch_axis(node: Any) -> int | None:
    """The axis of a node's result whose leading part counts the examples, if it has one."""
    maker = node.args[0] if node.target is operator.getitem else node
    inputs = maker.all_input_nodes
    if maker is not node and maker.target is pullback:  # A gradient has its array's axes.
        inputs = [x for x in inputs if x.meta["spec"] == node.meta["spec"]]
    elif maker is not node and node.args[1] and "backward" in kind(maker):
        return None  # After the input's gradient come those of the weights.
    axes = (_carried(maker, x, shape(node)) for x in inputs if "batch" in x.meta)
    return min((axis for axis in axes if axis is not None), default=None)


def _carried(node: Any, source: fx.Node, sizes: tuple[int, ...]) -> int | None:
    """Where the batch's axis of one input is in a result of these sizes."""
    name, axis, before = kind(node), source.meta["batch"], shape(source)
    from_end = axis + len(sizes) - len(before)
    if order := axis_order(node):
        return order.index(axis)
    if reshapes(node):
        starts = (n for n in range(len(sizes)) if math.prod(sizes[:n]) == math.prod(before[:axis]))
        return max(starts, default=None)
    if is_pointwise(node) or name == "expand":
        return from_end
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        left, right = node.args[-2:]
        summed = (
            source is left and axis == len(before) - 1,
            source is right and axis == len(before) - 2,
        )
        return None if any(summed) else from_end
    if name == "embedding_dense_backward" or _works_along(node, axis, len(before)):
        return None
    if sizes[: axis + 1] == before[: axis + 1]:
        return axis
    return from_end if from_end >= 0 and sizes[from_end:] == before[axis:] else None


def _works_along(node: Any, axis: int, rank: int) -> bool:
    """Whether an operator sums, sorts, joins or cuts along an axis."""
    if not kind(node) or kind(node) == "stack":
        return False
    dims = schema_of(node.target).bind(node.args, node.kwargs).get("dim", ())
    dims = [dims] if isinstance(dims, int) else range(rank) if dims is None else dims
    return axis in [dim % rank for dim in dims]
