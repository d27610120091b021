"""Keeps a mixture of experts from sorting the tokens of the whole batch, which would gather them.

A model sorts its tokens by expert, works on each row alone, and puts the rows back. If that is all
that it does with the order, any order that groups each device's tokens gives the same.
"""

import contextlib
import operator
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, pruned, pullback
from torch_bridge.ops.grouped import grouped_mm_transposed
from torch_bridge.ops.registry import REPLACED
from torch_bridge.ops.routing import blocks, returned, routed, routed_product, taken
from torch_bridge.passes.constraints import batch_shards
from torch_bridge.passes.editing import Editor, dtype, is_pointwise, named, shape
from torch_bridge.passes.masks import Opaque, filled_with, kind, require
from torch_bridge.passes.splits import Split, carried, shape_of
from torch_bridge.targets import Target

aten = torch.ops.aten
_GROUPED = (aten._grouped_mm.default, grouped_mm_transposed)


def route_on_each_device(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Has each device sort only its own tokens for a mixture of experts."""
    copies = 1 if target.expert_axis is None else target.mesh.shape[target.expert_axis]
    shards, sorts = batch_shards(target), [node for node in graph.nodes if kind(node) == "sort"]
    if not sorts or shards * copies != target.mesh.size or target.mesh.size == 1:
        return graph
    for sort in sorts:
        _scatter_back(sort)
        with contextlib.suppress(Opaque):
            order = _Order(sort)
            require(order.experts % copies == 0)
            require(all(count % shards == 0 for count in order.places.values()))
            order.rewrite(target, copies)
    return pruned(graph)


def _scatter_back(sort: fx.Node) -> None:
    """Rows that are read by the inverse of the order are rows that are written by the order."""
    for perm in [user for user in sort.users if user.args[1] == 1]:
        for inverse in list(perm.users):
            _, index, rows = _subscript(inverse) or (None, None, None)
            counts = rows and kind(rows) == "arange" and rows.args == shape(perm) == shape(inverse)
            if not (counts and index is perm and not named(inverse).get("accumulate")):
                continue
            for node in list(inverse.users):
                x, by, written = _subscript(node) or (None, None, None)
                if by is inverse and written is None and shape(x) == shape(node):
                    zeros = Editor(node).full(node.meta["spec"], 0)
                    node.target, node.args = aten.index_copy.default, (zeros, 0, perm, x)
            if not inverse.users:
                sort.graph.erase_node(inverse)


def _is_blank(node: fx.Node) -> bool:
    return filled_with(node) is not None or "empty" in kind(node)


def _grouped(node: Any) -> tuple[Any, Any] | None:
    """The operator and the arguments of a grouped product, or of that whose gradient a node is."""
    target, args = node.args[:2] if node.target is pullback else (node.target, node.args)
    return (target, args) if target in _GROUPED and target not in REPLACED else None


def _subscript(node: Any) -> tuple[Any, Any, Any] | None:
    """The tensor, the index and any new rows of an operator that reads or writes whole rows."""
    if kind(node) in ("index", "index_put") and len(node.args[1]) == 1:
        return node.args[0], node.args[1][0], node.args[2] if kind(node) == "index_put" else None
    if kind(node) in ("index_select", "index_copy") and node.args[1] == 0:
        return node.args[0], node.args[2], node.args[3] if kind(node) == "index_copy" else None
    return None


class _Order:
    """All that depends on the order of one sort. It raises `Opaque` if the order could show."""

    def __init__(self, sort: Any) -> None:
        self._sort, ids, parts = sort, sort.args[0], {user.args[1]: user for user in sort.users}
        require(len(shape(ids)) == 1 and not dtype(ids).is_floating_point and len(parts) == 2)
        require(not named(sort)["descending"] and dtype(ids).itemsize >= 4)
        self._keys, self._perm, (self._rows,) = parts[0], parts[1], shape(ids)
        self._ends: list[fx.Node] = []
        self.places = {self._perm: self._rows}  # With the number of rows that each points into.
        self._sorted, self._exits = {self._keys}, set[fx.Node]()
        pending, seen = [self._keys, self._perm], set[fx.Node]()
        while pending:
            for user in sorted((source := pending.pop()).users.keys() - seen):
                if not _is_blank(user) and self._follow(user, source):
                    seen.add(user)
                    pending.append(user)
        require(len(self._ends) == 1 and self._sorted.issuperset(self._ends[0].users))
        require(all(map(_grouped, self._ends[0].users)))
        for node in (self._sorted | self._exits) - {self._keys}:
            self._require_whole(node)

    def _follow(self, node: Any, source: fx.Node) -> bool:
        """Note a node that reads the order, and say whether its result is in that order."""
        if source in self.places and kind(node) == "floor_divide":
            by = node.args[1]
            require(type(by) is int and by > 0 and self.places[source] % by == 0)
            self.places[node] = self.places[source] // by
        elif kind(node) == "histc":
            self._count(node)
            return False
        elif (subscript := _subscript(node)) and subscript[2] is not None:
            self._exits.add(node)
            return False
        elif node.target is operator.getitem and source.target is pullback:
            if source.args[4][node.args[1]]:  # type: ignore[index]
                return False  # The matrices' gradient is a sum over the rows.
            self._sorted.add(node)
        else:
            require(subscript or source in self._sorted)
            require(subscript or _grouped(node) or self._is_by_rows(node, source))
            self._sorted.add(node)
        return True

    def _count(self, node: Any) -> None:
        ids, self.experts, *limits = node.args
        require(ids is self._keys or (kind(ids) == "_to_copy" and ids.args[0] is self._keys))
        require(limits == [0, self.experts - 1] and self.experts > 1 and dtype(ids).itemsize >= 4)
        require([kind(user) for user in node.users] == ["cumsum"])
        self._ends += node.users

    def _is_by_rows(self, node: Any, source: fx.Node) -> bool:
        if node.target is operator.getitem:
            return True
        if not kind(node) or "stream" in node.meta or shape_of(node)[:1] != (self._rows,):
            return False
        dim = named(node).get("dim")
        if isinstance(dim, int) and dim % len(shape_of(source)) == 0:
            return False
        if kind(node) in ("view", "slice_backward"):  # `_grow` changes their sizes.
            return True
        is_plain = is_pointwise(node) or dim is not None
        return is_plain and carried(Split(0), source, node, 1) == Split(0)

    def _require_whole(self, node: Any) -> None:
        """No node may take rows in the sorted order together with rows in another."""
        if grouped := _grouped(node):
            x, matrices, ends = grouped[1][:3]
            require(ends in self._ends and matrices not in self._sorted)
            require(len(shape(x)) == 2 and shape(matrices)[:-2] == (self.experts,))
            require(
                self._sorted.issuperset([x, *(node.args[3] if node.target is pullback else ())])
            )
        elif subscript := _subscript(node):
            x, index, rows = subscript
            require(x not in self._sorted and x not in self.places)
            require(
                shape(x)[0] == self.places[index] if index in self.places else index is self._keys
            )
            adds = kind(node) == "index_put" and node.args[3]
            require(rows is None or (rows in self._sorted and (adds or index is self._perm)))
            require(
                rows is None or (shape(rows)[1:] == shape(x)[1:] and dtype(x).is_floating_point)
            )
        else:
            rank = len(shape_of(node))
            own = self._sorted.intersection(node.all_input_nodes)
            require(not is_pointwise(node) or all(len(shape(x)) == rank for x in own))
            for x in set(node.all_input_nodes) - self._sorted:
                is_broadcast = is_pointwise(node) and (len(shape(x)) < rank or shape(x)[0] == 1)
                require(x not in self.places and (is_broadcast or filled_with(x) is not None))

    def rewrite(self, target: Target, copies: int) -> None:
        """Give each array in the sorted order a block for each device."""
        edit, rows = Editor(self._sort), self._rows * copies
        specs = [Spec((rows,), of) for of in (dtype(self._keys), torch.int64, torch.bool)]
        specs.append(Spec((self.experts * batch_shards(target),), torch.int32))
        sort = edit.add(routed, specs, self._sort.args[0], self.experts)
        own, ends = (edit.add(operator.getitem, specs[n], sort, n) for n in (2, 3))
        members = sorted({*self._sorted, *self.places})
        for blank in {user for node in members for user in node.users if _is_blank(user)}:
            full = Editor(blank).full(blank.meta["spec"], filled_with(blank) or 0)
            blank.replace_all_uses_with(full)
        for node in members:
            self._grow(node, rows)
            if isinstance(node.meta["spec"], Spec):
                node.meta["layout"] = blocks(target)
            if node in (self._keys, self._perm):
                node.update_arg(0, sort)
            elif grouped := _grouped(node):
                args = (*grouped[1][:2], ends, grouped[0] is grouped_mm_transposed)
                is_gradient = node.target is pullback
                node.args = (routed_product, args, *node.args[2:]) if is_gradient else args
                node.target = pullback if is_gradient else routed_product
            elif (subscript := _subscript(node)) and subscript[1] in self.places:
                node.target, node.args = taken, subscript[:2]
        for node in self._exits:
            self._leave(node, own)

    def _grow(self, node: Any, rows: int) -> None:
        before, spec = list(shape_of(node)), node.meta["spec"]

        def grown(spec: Spec) -> Spec:
            return spec._replace(shape=(rows, *spec.shape[1:]))

        if isinstance(spec, Spec):
            node.meta["spec"] = grown(spec)
        else:
            are_rows = [not n for n in node.args[4]] if _grouped(node) else [True] * len(spec)
            node.meta["spec"] = [grown(x) if grows else x for x, grows in zip(spec, are_rows)]
        if kind(node) in ("view", "slice_backward"):
            node.update_arg(1, [rows, *before[1:]])
        for x in [] if _subscript(node) or _grouped(node) else node.all_input_nodes:
            if filled_with(x) is not None and len(shape(x)) == len(before) and shape(x)[0] > 1:
                node.replace_input_with(x, Editor(node).full(grown(x.meta["spec"]), filled_with(x)))

    def _leave(self, node: Any, own: fx.Node) -> None:
        """Only the device whose expert a row went to gives it back."""
        base, index, rows = _subscript(node)  # type: ignore[misc]
        edit = Editor(node)
        mask = edit.reshape(own, (shape(own)[0], *[1] * (len(shape(rows)) - 1)))
        masked = edit.add(
            aten.where.self, rows.meta["spec"], mask, rows, edit.full(Spec((), dtype(rows)), 0)
        )
        if index is self._keys:
            node.update_arg(2, masked)
            return
        sums = edit.add(returned, node.meta["spec"], masked, index)
        sums.meta["batch"] = Split(0)
        adds = kind(node) == "index_put" and node.args[3]
        node.replace_all_uses_with(edit.like(aten.add.Tensor, sums, base) if adds else sums)
        node.graph.erase_node(node)
