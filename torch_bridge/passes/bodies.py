"""Builds a scan: its body, and the node that holds it."""

import operator
from collections.abc import Callable

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, add_input, extract, has_condition, is_random
from torch_bridge.ops.scanning import scan
from torch_bridge.passes.editing import Editor, dtype, shape

Later = Callable[[], fx.Node]  # A node of the outer graph, which is there after `finish`.


class Body:
    """The body of a scan of `count` rounds. `position` is its input that counts them."""

    def __init__(self, count: int) -> None:
        self.count, self.graph = count, fx.Graph()
        self.position = add_input(self.graph, 0, Spec((), torch.int32))
        self.end = self.graph.output([])
        self._starts: dict[fx.Node, fx.Node] = {}  # By the input that has the state.
        self._next: dict[fx.Node, fx.Node] = {}
        self._constants: dict[fx.Node, fx.Node] = {}
        self._stacked: dict[fx.Node, None] = {}
        self._results: dict[tuple[fx.Node, bool], fx.Node] = {}

    def editor(self, like: fx.Node) -> Editor:
        """One that appends to the body, under another node's source line."""
        return Editor(self.end, like)

    def _input(self, like: fx.Node) -> fx.Node:
        with self.graph.inserting_after(self.position):
            return add_input(self.graph, None, like.meta["spec"])

    def constant(self, outer: fx.Node) -> fx.Node:
        """The input that has an outer node's value in every round."""
        if outer not in self._constants:
            self._constants[outer] = self._input(outer)
        return self._constants[outer]

    def state(self, start: fx.Node) -> fx.Node:
        """A new input that has an outer node's value in the first round."""
        inner = self._input(start)
        self._starts[inner] = start
        return inner

    def advance(self, state: fx.Node, value: fx.Node) -> Later:
        """Say what a state is in the next round. It gives the value after the last."""
        self._next[state] = value
        return lambda: self._results[state, False]

    def stack(self, value: fx.Node) -> Later:
        """The values of all rounds, along a new first axis."""
        self._stacked[value] = None
        return lambda: self._results[value, True]

    def finish(self, edit: Editor) -> fx.Node:
        """Add the scan to the outer graph."""
        for source, node in enumerate([*self._starts, *self._constants.values()], 1):
            node.meta["source"] = source
        conditions = list(filter(has_condition, self.graph.nodes))
        body = extract(self.graph, [*map(self._next.get, self._starts), *self._stacked], conditions)  # type: ignore[list-item]
        specs = [node.meta["spec"] for node in self._starts]
        specs += [Spec((self.count, *shape(node)), dtype(node)) for node in self._stacked]
        loop = edit.add(scan, specs, self.count, body, [*self._starts.values()], [*self._constants])
        loop.meta.update({"checks": True} if conditions else {})
        loop.meta.update({"stream": None} if is_random(body) else {})
        keys = [(node, False) for node in self._starts] + [(node, True) for node in self._stacked]
        for number, (key, spec) in enumerate(zip(keys, specs)):
            self._results[key] = edit.add(operator.getitem, spec, loop, number)
        return loop
