"""Finds in a graph the weights that tensor and expert parallelism split, by dataflow alone.

A product is a column if its result, split by features, reaches other products without an exchange.
Those are its rows: they sum over the features, and so each device needs only its part of them.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from torch_bridge.passes.splits import ATTENTION, Split, carried, name_of, shape_of

_FACTORS = {
    **dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm"], (1, 2)),
}
_GROUPED = ("_grouped_mm", "grouped_mm_transposed")
_MOST_PACKED = 3  # Queries, keys and values.

Choice = tuple[str, int]  # A weight's name, and its axis.


class _Product(NamedTuple):
    """An activation times a weight."""

    activation: fx.Node
    weight: fx.Node
    summed: int  # The weight's axis that is summed over, -2 or -1. The activation's is the other.
    kept: int


class _Pair(NamedTuple):
    """What one column needs, and the biases and scales that lie on the way to its rows."""

    column: Choice
    rows: list[Choice]
    followers: list[Choice]


def split_axes(
    graph: fx.Graph, arguments: Collection[fx.Node], names: Mapping[fx.Node, str],
    planned: Mapping[str, int | None], shards: int,
) -> dict[str, int]:  # fmt: skip
    """The axis to split of each weight that `planned` lacks. `names` has the weights' nodes.

    It goes by the graph's order, so every process finds the same.
    """
    flow, chosen = _Flow(graph, arguments, names, shards), dict(planned)
    for name, axis in flow.experts():
        chosen.setdefault(name, axis)
    # A residual stream without norms looks like a column with many rows. It comes last.
    for pair in sorted(flow.pairs(), key=lambda pair: len(pair.rows)):
        needs = [pair.column, *pair.rows]
        if all((dict(needs) | chosen).get(name) == axis for name, axis in needs):
            chosen = dict([*pair.followers, *needs]) | chosen
    for name, axis in flow.vocabulary():
        chosen.setdefault(name, axis)
    return {n: axis for n, axis in chosen.items() if n not in planned and axis is not None}


class _Flow:
    """A graph, with the nodes that are a weight in another form."""

    def __init__(
        self,
        graph: fx.Graph,
        arguments: Collection[fx.Node],
        names: Mapping[fx.Node, str],
        shards: int,
    ) -> None:
        self._nodes, self._shards = list(graph.nodes), shards
        self._varying = set(arguments)  # With all that depends on them.
        # For each form of a weight, by its own axes that can be split, the weight's.
        self._forms: dict[fx.Node, dict[int, Choice]] = {}
        for node in self._nodes:
            if node in names:
                sizes = enumerate(shape_of(node))
                self._forms[node] = {a: (names[node], a) for a, n in sizes if n % shards == 0}
            elif not self._varying.isdisjoint(node.all_input_nodes):
                self._varying.add(node)
            elif sources := [x for x in node.all_input_nodes if x in self._forms]:
                self._forms[node] = self._form(node, sources)
        self._products = {node: found for node in self._nodes if (found := self._product(node))}

    def _form(self, node: fx.Node, sources: list[fx.Node]) -> dict[int, Choice]:
        """Of several operands, as in a weight plus its update, that with most axes counts."""
        source = max(sources, key=lambda x: len(self._forms[x]))
        return {
            split.axis: choice
            for axis, choice in self._forms[source].items()
            if (split := carried(Split(axis), source, node, self._shards)) and split.runs == 1
        }

    def _choice(self, node: Any, axis: int) -> Choice | None:
        rank = len(shape_of(node)) if node in self._forms else 0
        return self._forms[node].get(axis % rank) if -rank <= axis < rank else None

    def _product(self, node: fx.Node) -> _Product | None:
        if name_of(node) not in _FACTORS:
            return None
        left, right = (node.args[place] for place in _FACTORS[name_of(node)])
        assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
        if right in self._forms and left in self._varying:
            return _Product(left, right, -2, -1)
        is_first = left in self._forms and right in self._varying
        return _Product(right, left, -1, -2) if is_first else None

    def experts(self) -> Iterator[Choice]:
        """Stacks of matrices, each of which has its own rows to multiply."""
        for node in self._nodes:
            stacks: Any = node.args[:2] if name_of(node) in _GROUPED else ()
            if node in self._products:
                stacks = [self._products[node].weight]
            yield from filter(None, (self._choice(stack, -3) for stack in stacks))

    def pairs(self) -> Iterator[_Pair]:
        """Each product that could be a column."""
        for node, product in self._products.items():
            if column := self._choice(product.weight, product.kept):
                axis, runs = len(shape_of(node)) + product.kept, range(1, _MOST_PACKED + 1)
                even = (n for n in runs if shape_of(node)[axis] % (n * self._shards) == 0)
                walks = (self._walk(node, Split(axis, n), column) for n in even)
                if pair := next(filter(None, walks), None):
                    yield pair

    def _walk(self, start: fx.Node, split: Split, column: Choice) -> _Pair | None:
        """None if the result has to be gathered on some way, or if splitting it gains nothing."""
        pair, splits, pending = _Pair(column, [], []), {start: split}, [start]
        pair.followers.extend(self._beside(start, split, start.args[: _FACTORS[name_of(start)][0]]))
        gains = False
        while pending:
            source = pending.pop()
            for node in source.users:
                if not _takes_values(node):
                    continue
                if product := self._products.get(node):
                    is_summed = splits[source].axis == len(shape_of(source)) + product.kept
                    row = self._choice(product.weight, product.summed)
                    if source is not product.activation or not is_summed or row is None:
                        return None
                    pair.rows.extend({row} - set(pair.rows))
                    gains |= not _is_bottleneck(self._products[start], product)
                    continue
                onward = carried(splits[source], source, node, self._shards)
                if onward is None or splits.get(node, onward) != onward:
                    return None
                if node not in splits:
                    gains |= name_of(node) in ATTENTION
                    splits[node] = onward
                    pending.append(node)
                    pair.followers.extend(self._beside(node, onward, node.all_input_nodes))
        return pair if gains and pair.rows else None

    def _beside(self, node: fx.Node, split: Split, operands: Any) -> Iterator[Choice]:
        """The weights among these operands that are broadcast to a node, along its split axis."""
        shape = shape_of(node)
        axis = split.axis - len(shape)
        for operand in operands:
            if (choice := self._choice(operand, axis)) and shape_of(operand)[axis] == shape[axis]:
                yield choice

    def vocabulary(self) -> Iterator[Choice]:
        """The longest table that the inputs look up, and the products that score its entries."""
        lookups = (node.args[:2] for node in self._nodes if name_of(node) == "embedding")
        tables: list[Any] = [table for table, ids in lookups if ids in self._varying]
        size = max((shape_of(table)[0] for table in tables), default=None)
        found = [self._choice(table, 0) for table in tables if shape_of(table)[0] == size]
        for node, product in self._products.items():
            sizes = shape_of(product.weight)
            if sizes[product.kept] == size and size > sizes[product.summed]:
                found.append(self._choice(product.weight, product.kept))
                if name_of(node) == "addmm":
                    found.append(self._choice(node.args[0], product.kept))
        return filter(None, found)


def _takes_values(node: fx.Node) -> bool:
    """False for the output and for guards too, which may have a tensor in any layout."""
    is_empty = not node.meta.get("spec") or 0 in shape_of(node)
    return not is_empty and not name_of(node).startswith("new_")


def _is_bottleneck(column: _Product, row: _Product) -> bool:
    """As in a low-rank adapter, whose work is too little to pay for an exchange."""
    first, second = shape_of(column.weight), shape_of(row.weight)
    width = second[row.summed]
    return 2 * width <= first[column.summed] and width <= second[row.kept]
