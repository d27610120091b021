"""Follows the batch's axis through a graph, and holds each activation to the batch's layout.

XLA meets a batch and a weight that are split over the same devices, and has to gather one. Left to
itself it often takes the batch. A wrong guess here costs time, and changes no result.
"""

import math
import operator
from typing import Any

import torch
from jax.sharding import PartitionSpec
from torch import fx

from torch_bridge.ir.graph import Spec, pullback
from torch_bridge.ops.layouts import laid_out
from torch_bridge.passes.editing import Editor, calls, dtype, named, shape
from torch_bridge.passes.masks import kind, known_value, reshapes
from torch_bridge.passes.splits import Split, carried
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
    free: Any = None if shards == target.mesh.size else PartitionSpec.UNCONSTRAINED
    for node in list(graph.nodes):
        if node.op == "placeholder":
            _gather_vector(node, target)
        if node.op != "call_function" or not isinstance(node.meta["spec"], Spec):
            continue
        if calls(node, torch.ops.aten.index.Tensor):
            _drop_own_rows(node)
        if split := _split_of(node, shards):
            node.meta["batch"] = split
            if split.runs == 1 and not getattr(node.target, "is_view", False):
                entries = [free] * len(shape(node))
                entries[split.axis] = target.batch_axes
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


def _drop_own_rows(node: Any) -> None:
    """`x[arange(len(x)), more]` is `x[:, more]`, for which XLA need not gather x. Masks do that."""
    source, (rows, *others) = node.args
    if source.meta.get("batch") != Split(0) or not others or None in (rows, *others):
        return
    rank, count = len(shape(rows)), shape(source)[0]
    is_apart = all(len(shape(x)) == rank and shape(x)[0] == 1 for x in others)
    if shape(rows) != (count, *[1] * (rank - 1)) or not is_apart or dtype(rows) == torch.bool:
        return
    if (value := known_value(rows)) is not None and value.flatten().tolist() == [*range(count)]:
        edit = Editor(node)
        for index in (others := [edit.reshape(x, shape(x)[1:]) for x in others]):
            index.meta["varies"] = True
        node.args = source, [None, *others]


def _split_of(node: Any, shards: int) -> Split | None:
    """How the examples lie in a node's result, if it has them apart."""
    maker = node.args[0] if node.target is operator.getitem else node
    inputs = [x for x in maker.all_input_nodes if "batch" in x.meta]
    if maker.target is pullback:  # A gradient has its array's axes.
        return next((x.meta["batch"] for x in inputs if shape(x) == shape(node)), None)
    if maker is not node and node.args[1] and "backward" in kind(maker):
        return None  # After the input's gradient come those of the weights.
    splits = filter(None, (_carried(maker, x, shape(node), shards) for x in inputs))
    return min(
        (s for s in splits if s.axis < len(shape(node)) and _divides(node, s, shards)), default=None
    )


def _divides(node: fx.Node, split: Split, shards: int) -> bool:
    return shape(node)[split.axis] > 0 and shape(node)[split.axis] % (split.runs * shards) == 0


def _carried(node: Any, source: fx.Node, sizes: tuple[int, ...], shards: int) -> Split | None:
    """What `carried` knows for sure; else, of an operator that names no axis, the likely one."""
    split, name = source.meta["batch"], kind(node)
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        left, right = node.args[-2:]
        place = split.axis - len(shape(source))
        is_summed = (source is left and place == -1) or (source is right and place == -2)
        return None if is_summed else split._replace(axis=place + len(sizes))
    if found := carried(split, source, node, shards):
        return found
    given = named(node) if name else {}
    picks = name.startswith("index") and "indices" in given and given["indices"][0] is not None
    is_mixed = "dim" in given or picks or name == "embedding_dense_backward" or reshapes(node)
    is_alike = sizes[: split.axis + 1] == shape(source)[: split.axis + 1]
    return split if is_alike and not is_mixed else None
