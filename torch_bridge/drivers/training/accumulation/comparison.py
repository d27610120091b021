"""Finds where the loss of one part differs from that of the whole batch, by their graphs."""

import collections
import math
from collections.abc import Collection, Iterable
from typing import Any

from torch import fx

from torch_bridge.drivers.training.accumulation import operators, owners
from torch_bridge.drivers.training.accumulation.operators import (
    Indivisible,
    is_transparent,
    numbers,
    result,
)
from torch_bridge.ir.graph import SYMBOLIC
from torch_bridge.passes.editing import is_pointwise


class Loss:
    """The nodes that a loss is computed from, in order, without those that only give indices."""

    def __init__(self, node: fx.Node) -> None:
        found, pending = set(), [node]
        while pending:
            if (one := pending.pop()) not in found:
                found.add(one)
                pending += operators.values(one)
        self.node, self.nodes = node, dict.fromkeys(sorted(found))
        self.twins: dict[fx.Node, fx.Node] = {}  # The same operation in the other graph.
        self.reductions: dict[fx.Node, str] = {}  # Over the examples, each with its combination.
        self.local: set[fx.Node] = set()  # What belongs to the examples that the graph has.

    def by_origin(self) -> dict[Any, list[fx.Node]]:
        """The nodes that compute something, by operator, line and module."""
        groups = collections.defaultdict(list)
        for node in self.nodes:
            if not is_transparent(node):
                groups[node.target, node.meta.get("where"), node.meta.get("scope")].append(node)
        return groups

    def classify(self, split: Collection[int]) -> None:
        """Fill `reductions` and `local`, once the twins are known."""
        examples: set[fx.Node] = set()  # Indices lead to examples too.
        for node in self.node.graph.nodes:
            if node.meta.get("source") in split or not examples.isdisjoint(node.all_input_nodes):
                examples.add(node)
        reduced: set[fx.Node] = set()
        for node in self.nodes:
            twin, inputs = self.twins.get(node), operators.values(node)
            indices = [x for x in node.all_input_nodes if inputs and x not in self.nodes]
            if twin is not None and _is_reduction(node, twin):
                self.reductions[node] = operators.combination(node)  # type: ignore[assignment]
                reduced.add(node)
            elif (
                node.meta.get("source") in split
                or (twin is not None and _size(node) != _size(twin))
                or not (self.local.isdisjoint(inputs) and examples.isdisjoint(indices))
            ):
                self.local.add(node)
            elif not reduced.isdisjoint(inputs):
                reduced.add(node)
                if twin is None and not is_transparent(node):
                    raise Indivisible.at(node, "runs more or less often for another batch size")

    def batch_norm(self) -> fx.Node | None:
        """A node that normalises by the statistics of the examples that the graph has."""
        marked = (pair for pair in self.twins.items() if "batch_norm" in pair[0].meta)
        wide = (pair for pair in marked if len(result(pair[0]).shape) > 1)
        return next((pair[0] for pair in wide if 0 in operators.batch_axes(*pair)), None)

    def unpaired_numbers(self) -> dict[Any, fx.Node]:
        """The numbers of the nodes without a twin, as those in a loop over the examples are."""
        alone = (n for n in self.nodes if n not in self.twins and result(n).dtype.is_floating_point)
        found = ((number, node) for node in alone for number in numbers(node))
        return {repr(n) if isinstance(n, SYMBOLIC) else n: x for n, x in found if n not in (0, 1)}


def _size(node: Any) -> int:
    return math.prod(result(node).shape)


def _is_reduction(node: fx.Node, twin: fx.Node) -> bool:
    if not operators.combination(node) or "batch_norm" in (*node.meta, *twin.meta):
        return False
    return result(node) == result(twin) and _size(node.args[0]) != _size(twin.args[0])


def compare(part: fx.Node, whole: fx.Node, split: Collection[int], parts: int) -> Loss:
    """The part's loss, with its twins. Raises unless examples meet only in known reductions."""
    small, large = Loss(part), Loss(whole)
    theirs = large.by_origin()
    for origin, nodes in small.by_origin().items():
        if len(nodes) == len(theirs[origin]):
            small.twins.update(zip(nodes, theirs[origin]))
            large.twins.update(zip(theirs[origin], nodes))
    small.classify(split)
    large.classify(split)
    for node, twin in small.twins.items():
        if node in small.local and "batch_norm" not in node.meta:
            _require_per_example(node, twin, parts)
    if part in small.local or whole in large.local:
        raise Indivisible.at(
            _last(small.nodes), "is not computed from sums or means over the batch"
        )
    mine, others = small.unpaired_numbers(), large.unpaired_numbers()
    for number in mine.keys() ^ others.keys():
        raise Indivisible.at((mine | others)[number], "uses the batch's size in a loop or a branch")
    _require_no_positions(large)
    owners.require_apart(large.nodes, large.twins, large.reductions, split, parts)
    return small


def _require_no_positions(loss: Loss) -> None:
    """`arange(len(x))` begins again in each part, which suits an index but no factor."""
    counting: dict[fx.Node, fx.Node] = {}
    for node in loss.nodes:
        if node in loss.local and operators.name(node) in ("arange", "linspace", "logspace"):
            counting[node] = node
        elif is_transparent(node) or is_pointwise(node):
            counting.update((node, counting[x]) for x in node.all_input_nodes if x in counting)
        if node in counting and result(node).dtype.is_floating_point:
            raise Indivisible.at(counting[node], "numbers the examples")


def _require_per_example(node: fx.Node, twin: fx.Node, parts: int) -> None:
    if _size(twin) != parts * _size(node):
        raise Indivisible.at(node)
    for position, axes in operators.mixed_axes(node).items():
        if not axes.isdisjoint(operators.batch_axes(node.args[position], twin.args[position])):
            raise Indivisible.at(node)
    if operators.name(node).endswith("backward") and operators.combination(node) == operators.MEAN:
        raise Indivisible.at(node, "differentiates a mean over the batch")


def _last(nodes: Iterable[fx.Node]) -> fx.Node:
    return max(nodes, key=lambda node: (not is_transparent(node), node))
