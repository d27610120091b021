"""What the passes share: reading a node's form, and adding nodes before it."""

import math
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import Spec, add_node
from torch_bridge.ir.schemas import overloads, schema_of
from torch_bridge.ops.registry import REPLACED

aten = torch.ops.aten
_ORIGIN = ("where", "scope", "block", "repeats", "after")
_UNTAGGED_POINTWISE = [
    overload
    for name in ("_to_copy", "gelu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "mish")
    for overload in overloads(name)
]


def shape(node: Any) -> tuple[Any, ...]:
    """The shape of a node's one result."""
    return node.meta["spec"].shape


def dtype(node: Any) -> torch.dtype:
    """The dtype of a node's one result."""
    return node.meta["spec"].dtype


def size(node: fx.Node) -> int:
    """The bytes of a node's results."""
    spec = node.meta["spec"]
    specs = [spec] if isinstance(spec, Spec) else [item for item in spec or () if item]
    return sum(math.prod(item.shape) * item.dtype.itemsize for item in specs)


def named(node: Any) -> dict[str, Any]:
    """The arguments of an ATen node, by name."""
    return schema_of(node.target).bind(node.args, node.kwargs)


def calls(node: Any, *targets: Any) -> bool:
    """Whether this is a node of one of these operators, to be lowered by its built-in rule."""
    found = isinstance(node, fx.Node) and node.target in targets
    return found and not node.meta.get("host") and node.target not in REPLACED


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of a node's one result comes from that place in its broadcast inputs."""
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    known = calls(node, node.target) and (tagged or node.target in _UNTAGGED_POINTWISE)
    return known and isinstance(node.meta["spec"], Spec)


def first_result(node: fx.Node) -> list[fx.Node]:
    """The nodes that take a node's first result, or none if any other result is used."""
    takers = list(node.users)
    only_first = all(user.target is operator.getitem and user.args[1] == 0 for user in takers)
    return takers if only_first else []


def fixed_nodes(graph: fx.Graph, weights: Container[Any]) -> set[fx.Node]:
    """The nodes whose values depend on nothing but weights."""
    fixed: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            if node.meta["source"] in weights:
                fixed.add(node)
        elif node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            special = not node.meta.keys().isdisjoint(("stream", "host", "guess"))
            special = special or node.target in REPLACED
            plain = (
                node.target is operator.getitem or getattr(node.target, "namespace", "") == "aten"
            )
            if not special and (plain or node.target.__name__ == "constant"):  # type: ignore[union-attr]
                fixed.add(node)
    return fixed


class Editor:
    """Adds nodes before one that they are to replace, with its origin or that of `like`."""

    def __init__(self, node: fx.Node, like: fx.Node | None = None) -> None:
        self._node, meta = node, (like or node).meta
        self.origin: Any = {key: meta[key] for key in _ORIGIN if key in meta}

    def add(self, target: Any, spec: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A call of any operator, its defaults filled in."""
        if isinstance(target, torch_private.Overload):
            schema = schema_of(target)
            args, kwargs = schema.arrange(schema.bind(args, kwargs))  # type: ignore[assignment]
        graph = self._node.graph
        with graph.inserting_before(self._node):
            return add_node(graph, target, args, kwargs, spec=spec, **self.origin)

    def like(self, target: Any, first: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        """A call whose result has the form of its first argument."""
        return self.add(target, first.meta["spec"], first, *args, **kwargs)

    def reshape(self, node: fx.Node, sizes: Sequence[Any]) -> fx.Node:
        """The node in another shape."""
        if tuple(sizes) == shape(node):
            return node
        return self.add(aten.view.default, Spec(tuple(sizes), dtype(node)), node, list(sizes))

    def full(self, spec: Spec, value: Any) -> fx.Node:
        """A tensor that has one value everywhere."""
        return self.add(aten.full.default, spec, list(spec.shape), value, dtype=spec.dtype)

    def expand(self, node: fx.Node, sizes: Sequence[Any]) -> fx.Node:
        """The node broadcast to a shape."""
        if tuple(sizes) == shape(node):
            return node
        return self.add(aten.expand.default, Spec(tuple(sizes), dtype(node)), node, list(sizes))

    def sum(self, node: fx.Node, axes: Sequence[int]) -> fx.Node:
        """The node summed over some axes."""
        spec = Spec(tuple(n for at, n in enumerate(shape(node)) if at not in axes), dtype(node))
        return self.add(aten.sum.dim_IntList, spec, node, list(axes))

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        """The node with its axes in another order."""
        spec = Spec(tuple(shape(node)[axis] for axis in order), dtype(node))
        return self.add(aten.permute.default, spec, node, list(order))

    def transpose(self, node: fx.Node) -> fx.Node:
        """The node with its last two axes swapped."""
        *front, rows, columns = range(len(shape(node)))
        return self.permute(node, [*front, columns, rows])

    def cast(self, node: fx.Node, wanted: torch.dtype) -> fx.Node:
        """The node in another dtype."""
        if dtype(node) == wanted:
            return node
        return self.add(aten._to_copy.default, Spec(shape(node), wanted), node, dtype=wanted)

    def concatenate(self, nodes: Sequence[fx.Node], axis: int) -> fx.Node:
        """The nodes side by side."""
        sizes = list(shape(nodes[0]))
        sizes[axis] = sum(shape(node)[axis] for node in nodes)
        return self.add(aten.cat.default, Spec(tuple(sizes), dtype(nodes[0])), list(nodes), axis)

    def slice(self, node: fx.Node, axis: int, start: int, stop: int) -> fx.Node:
        """A range along an axis."""
        sizes = list(shape(node))
        sizes[axis] = stop - start
        spec = Spec(tuple(sizes), dtype(node))
        return self.add(aten.slice.Tensor, spec, node, axis, start, stop)
