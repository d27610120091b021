"""Gives the graph of one part the whole batch's totals and sizes.

Afterwards the sum of the parts' gradients, each from a cotangent of 1 / parts, is the whole batch's
gradient. The call's results, its writes and its guards keep reading the part's own totals.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.capture.backward import Backward
from torch_bridge.drivers.training.accumulation import operators
from torch_bridge.drivers.training.accumulation.comparison import Loss
from torch_bridge.drivers.training.accumulation.operators import (
    MEAN,
    SUM,
    Indivisible,
    name,
    numbers,
    result,
)
from torch_bridge.ir.graph import SYMBOLIC, Spec, add_input, add_node, constant, describe
from torch_bridge.passes.editing import Editor

aten = torch.ops.aten
_TOTAL = "over the batch"


class Total(NamedTuple):
    """An input of the graph, which is the combination of `node` over all parts."""

    source: Any
    node: fx.Node
    combination: str


@dataclasses.dataclass
class Whole:
    """The loss that a step reports, as a node that reads `totals` and no examples."""

    loss: fx.Node
    totals: list[Total]


def as_mean(loss: fx.Node) -> Whole:
    """The mean of the parts' own losses."""
    total = Total((_TOTAL, 0), loss, MEAN)
    with loss.graph.inserting_after(loss):
        return Whole(add_input(loss.graph, total.source, loss.meta["spec"]), [total])


def as_whole(
    backward: Backward, loss: Loss, gradients: Mapping[fx.Node, list[fx.Node]], parts: int
) -> Whole:
    """Edit the graph."""
    late = {node for node in backward.graph.nodes if not node < backward.boundary}
    resized = {node for node, twin in loss.twins.items() if _is_resized(loss, node, twin)}
    factors = _factors(backward, loss, resized, gradients, parts)
    repeated = _repeated(backward.graph, loss, late)
    whole: dict[fx.Node, Any] = {}
    totals: list[Total] = []

    def total(node: fx.Node, combination: str) -> fx.Node:
        totals.append(Total((_TOTAL, len(totals)), node, combination))
        with node.graph.inserting_after(node):
            return add_input(node.graph, totals[-1].source, node.meta["spec"])

    for node in list(backward.graph.nodes):
        if node.target is operator.getitem and isinstance(whole.get(node.args[0]), list):  # type: ignore[arg-type]
            whole[node] = whole[node.args[0]][node.args[1]]  # type: ignore[index]
        elif node in late:
            _rewire(node, whole)
            if repeated.get(node) in whole or repeated.get(node) in resized:
                whole[node] = whole.get(repeated[node], repeated[node])
        elif node in loss.nodes or (node.target is operator.getitem and node.args[0] in whole):
            changed = node in resized or any(given in whole for given in node.all_input_nodes)
            own = node
            if changed and node not in loss.local and node not in loss.reductions:
                with node.graph.inserting_after(node):
                    own = add_node(node.graph, node.target, node.args, node.kwargs, **node.meta)
            _rewire(own, whole)
            if node in resized:
                _renumber(own, loss.twins[node])
            if node in loss.reductions:
                whole[node] = _reduced(node, loss.reductions[node], total)
            elif own is not node:
                whole[node] = own
    for node, factor in factors.items():
        for copy in late.intersection(gradients.get(node, ())) if factor != 1 else ():
            copy.target, copy.args, copy.kwargs = aten.mul.Tensor, (copy.args[0], factor), {}
    return Whole(whole.get(loss.node, loss.node), totals)


def _is_resized(loss: Loss, node: fx.Node, twin: fx.Node) -> bool:
    """Whether it computes with the batch's size. An example's integers are places in its part."""
    if "batch_norm" in node.meta or repr(numbers(node)) == repr(numbers(twin)):
        return False
    return node not in loss.local or result(node).dtype.is_floating_point


def _factors(
    backward: Backward, loss: Loss, resized: set[fx.Node],
    gradients: Mapping[fx.Node, list[fx.Node]], parts: int,
) -> dict[fx.Node, float]:  # fmt: skip
    """What the gradient of each node that changes has to be multiplied by."""
    factors: dict[fx.Node, float] = {}
    trained: set[fx.Node] = set()  # What may have a gradient.
    shared: dict[fx.Node, fx.Node] = {}  # What is computed from a total that has one, with that.
    changed: set[fx.Node] = set()
    for node in loss.nodes:
        inputs = operators.values(node)
        follows = node.meta.get("source") in backward.inputs or not trained.isdisjoint(inputs)
        if follows and result(node).dtype is not torch.bool and gradients.get(node) != []:
            trained.add(node)
        if inputs and not changed.isdisjoint(set(node.all_input_nodes) - set(inputs)):
            raise Indivisible.at(node, "takes a total over the batch as an index")
        if source := next((shared[given] for given in inputs if given in shared), None):
            if node in loss.local:
                raise Indivisible.at(source, "has a gradient, and each example uses its result")
            shared[node] = source
        if "has hook" in node.meta and node not in loss.local:
            raise Indivisible.at(node, "has a gradient hook, which would see a part's gradient")
        is_edited = node in loss.reductions or node in resized
        if node not in loss.local and (is_edited or not changed.isdisjoint(inputs)):
            changed.add(node)
        if is_edited and node in trained:
            if node not in gradients:
                raise Indivisible.at(node, "is inside an operator with a backward pass of its own")
            factors[node] = _factor(loss, node, parts)
            if node in loss.reductions:
                shared[node] = node
        elif node in resized and (node in loss.local and node.target is constant):
            raise Indivisible.at(node, "depends on the batch's size")
    return factors


def _factor(loss: Loss, node: Any, parts: int) -> float:
    twin = loss.twins[node]
    if node in loss.reductions:
        if loss.reductions[node] not in (SUM, MEAN):
            raise Indivisible.at(node)
        return parts if loss.reductions[node] == SUM else 1
    if node.kwargs == twin.kwargs and not node.kwargs.get("rounding_mode"):
        mine, theirs = (numbers(x)[0] if numbers(x) else 0 for x in (node, twin))
        if name(node) in ("add", "sub", "rsub"):
            return 1
        if name(node) in ("mul", "div") and node.args[1] is mine and mine and theirs:
            return theirs / mine if name(node) == "mul" else mine / theirs
    raise Indivisible.at(node, "depends on the batch's size")


def _rewire(node: fx.Node, whole: Mapping[fx.Node, Any]) -> None:
    for given in node.all_input_nodes:
        if isinstance(whole.get(given), fx.Node):
            node.replace_input_with(given, whole[given])


def _renumber(node: fx.Node, twin: fx.Node) -> None:
    def pick(mine: Any, theirs: Any) -> Any:
        return theirs if isinstance(mine, (int, float, torch.Tensor, *SYMBOLIC)) else mine

    node.args = tuple(map(pick, node.args, twin.args))
    node.kwargs = {key: pick(value, twin.kwargs[key]) for key, value in node.kwargs.items()}


def _reduced(node: fx.Node, combination: str, total: Any) -> Any:
    """What stands for a reduction over the whole batch."""
    if name(node) not in operators.WEIGHTED:
        return total(node, combination)
    editor, spec = Editor(node), result(node)
    x, target, weight, _, ignored = node.args
    wide = Spec((), torch.promote_types(spec.dtype, torch.float32))
    x, weight = editor.cast(x, wide.dtype), weight and editor.cast(weight, wide.dtype)  # type: ignore[arg-type]
    # The labels' weight is found without the model.
    zeros = editor.add(aten.full.default, result(x), list(result(x).shape), 0, dtype=wide.dtype)
    sums = [
        editor.add(node.target, [wide, wide], at, target, weight, 2, ignored) for at in (x, zeros)
    ]
    loss, count = (
        total(editor.add(operator.getitem, wide, pair, item), combination)
        for item, pair in enumerate(sums)
    )
    loss = editor.like(aten.div.Tensor, loss, count) if combination == MEAN else loss
    # The backward pass of a sum takes the count, and does not read it.
    count = count if combination == MEAN else editor.add(aten.full.default, wide, [], 0)
    return [editor.cast(loss, spec.dtype), editor.cast(count, spec.dtype)]


def _repeated(graph: fx.Graph, loss: Loss, late: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The nodes of the loss that checkpointed code computes again, by their repetitions."""
    first: dict[Any, fx.Node] = {}
    equal: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        form = describe((node.args, node.kwargs), equal.__getitem__), node.meta.get("stream")
        equal[node] = first.setdefault((node.target, node.meta.get("source"), form), node)
    originals = {equal[node]: node for node in loss.nodes}
    return {node: originals[equal[node]] for node in late if equal[node] in originals}
