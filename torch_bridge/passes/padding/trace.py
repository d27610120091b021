"""Pads a whole trace: its inputs, both passes, its results, and the guards of all that."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from torch_bridge.capture.containment import shape_errors_unlogged
from torch_bridge.capture.symbols import Symbols
from torch_bridge.capture.trace import Trace
from torch_bridge.capture.values import really
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import (
    ancestors,
    expect,
    extract,
    has_condition,
    inputs_of,
    named,
    outputs_of,
)
from torch_bridge.ir.schemas import name_of
from torch_bridge.ir.sizes import SIZE, Sizes
from torch_bridge.ops.padding import assume
from torch_bridge.passes.padding.bounds import Bounds, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.values import Padded
from torch_bridge.passes.padding.walk import Walk


def pad_trace(
    trace: Trace, symbols: Symbols, tops: Mapping[str, int], misses: int | None,
    skips_rows: bool = False,
) -> tuple[Trace, dict[str, str]]:  # fmt: skip
    """The trace at fixed sizes, and why it is exact in each symbol that it is exact in.

    `tops` and `misses` are as for `Bounds`, and `skips_rows` as for `Builder`.
    """
    exact = symbols.specialised()
    while True:
        padder = _Padder(trace, Bounds(symbols, tops, exact, misses), exact)
        builder = padder.builder
        builder.skips_rows = skips_rows
        try:
            with really(), shape_errors_unlogged(), builder.recorder.fake_mode, builder.tracer:
                return padder.run(tops), exact
        except Exception as error:  # A rule fails on what it does not foresee, such as a symbol.
            node, names = builder.node, builder.bounds.names
            blamed = names(error.args if isinstance(error, Unmaskable) else ())
            if not (blamed := blamed or names(padder.walk.sizes_of(node) if node else ())):
                raise Untraceable(f"its graph cannot be padded ({error!r})") from error
            what = name_of(node.target) if node.op == "call_function" else "an input"
            reason = f"{what} at {node.meta.get('where', 'the start')} cannot be masked"
            exact = exact | dict.fromkeys(blamed, reason)


class _Padder:
    """One attempt, with some symbols pinned."""

    def __init__(self, trace: Trace, bounds: Bounds, exact: Mapping[str, str]) -> None:
        self._trace, self._bounds, self._symbols = trace, bounds, bounds.symbols
        self.builder = Builder(bounds)
        self.walk, self._recorder = Walk(self.builder), self.builder.recorder
        self._sizes = Sizes(exact=frozenset(exact))
        self._defined: dict[str, tuple[fx.Node, dict[str, Any]]] = {}  # Each's node and origin.
        self._guesses: list[str] = []

    def run(self, tops: Mapping[str, int]) -> Trace:
        trace, backward, graph = self._trace, self._trace.backward, self._recorder.graph
        source = backward.graph if backward else trace.graph
        forward = backward.forward if backward else outputs_of(trace.graph)
        ends = [*backward.gradients.values(), *backward.totals.values()] if backward else []
        cotangents = [x for x in inputs_of(source) if isinstance(x.meta["source"], tuple)]
        more = backward.more if backward else []
        roots = [*forward, *more, *ends, *cotangents, *filter(has_condition, source.nodes)]
        nodes = sorted(node for node in ancestors(roots, lambda _: False) if node.op != "output")
        computed = {node.args[1] for node in source.nodes if node.target is named}
        for name, value in self._symbols.point.items():
            if name not in computed:
                wide = torch.float64 if isinstance(value, float) else torch.int64
                self.builder.add_symbol(name, (SIZE, name), torch.int32 if name in tops else wide)
        early = [node for node in nodes if not backward or node < backward.boundary]
        self._visit(early)
        outputs = self._outputs(forward)
        more = list(map(self._in_order, more))
        last = next(iter(reversed(graph.nodes)))
        self._visit(nodes[len(early) :])
        gradients = (
            {n: self._in_order(x) for n, x in backward.gradients.items()} if backward else {}
        )
        boundary = last.next
        if len(self._defined) != len(self._sizes.found):
            raise Untraceable("a size in the backward pass depends on values")
        self._add_guards()
        self.builder.end()
        checks = filter(
            has_condition, itertools.takewhile(lambda x: x is not boundary, graph.nodes)
        )
        if backward:
            totals = {position: self._in_order(x) for position, x in backward.totals.items()}
            backward = dataclasses.replace(
                backward, graph=graph, forward=outputs, boundary=boundary, gradients=gradients,
                totals=totals, more=more,
            )  # fmt: skip
        # A patch is applied before the symbols that the graph computes are read.
        writes = [w._replace(patches=()) for w in trace.writes] if self._defined else trace.writes
        return dataclasses.replace(
            trace, graph=extract(graph, outputs, checks), backward=backward, sizes=self._sizes,
            guesses=trace.guesses + self._guesses, writes=writes,
        )  # fmt: skip

    def _visit(self, nodes: list[fx.Node]) -> None:
        backward, p, values = self._trace.backward, self.builder, self.walk.values
        totals = set(backward.totals.values()) if backward else set()
        for node in nodes:
            if node.op == "placeholder":
                values[node] = self._input(node)
            elif node.target is named:
                self._define(node)
            else:
                self.walk.step(node)
            if node in totals:  # The caller may give it, in the form of an output's gradient.
                total = p.in_order(values[node])
                values[node] = Padded(total.tensor.clone(), total.axes)
                marks: Any = {
                    mark: node.meta[mark] for mark in ("leaf", "hooked") if mark in node.meta
                }
                self._in_order(node).meta.update(marks)

    def _input(self, node: fx.Node) -> Padded:
        p, source = self.builder, node.meta["source"]
        p.begin(node)
        spec = self.walk.true_spec(node.meta["spec"])
        sizes = list(filter(is_symbolic, spec.shape))
        is_written = any(write.source == source for write in self._trace.writes)
        is_argument = type(source) is int and bool(sizes)
        if is_argument and (is_written or self._bounds.names(sizes) - p.given):
            raise Unmaskable
        blank = p.blank(p.padded_spec(spec))
        if is_argument:
            self._sizes.inputs[source] = tuple(blank.shape)
        made = self._recorder.placeholder(source, blank)
        made.meta.update({key: value for key, value in node.meta.items() if key != "spec"})
        return Padded(self._recorder.bind(blank, made), p.axes_for(spec.shape))

    def _define(self, node: fx.Node) -> None:
        p, (given, name, most) = self.builder, node.args
        assert isinstance(name, str)
        p.begin(node)
        self._sizes.found_at = self._sizes.found_at or node.meta["where"]
        number, value = self.walk.values[given].tensor.reshape(()), self._symbols.point[name]  # type: ignore[index]
        if most is not None:
            self._bounds.most[name] = self._bounds.size(most)
        if name in self._sizes.exact:
            with really():
                expected = torch.tensor(value, dtype=number.dtype)
            self._guard(expect, number, expected)
        p.symbols[name] = number.to(torch.float64 if isinstance(value, float) else torch.int64)
        self._defined[name] = next(iter(reversed(self._recorder.graph.nodes))), self._recorder.here

    def _guard(self, target: Any, value: torch.Tensor, *more: Any) -> None:
        self._recorder.emit(target, (self._recorder.node(value), *more), {}, None, guess=True)
        self._guesses.append(self._recorder.here["where"])

    def _in_order(self, node: fx.Node) -> fx.Node:
        return self._recorder.node(self.builder.in_order(self.walk.values[node]).tensor)

    def _outputs(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """The outputs, and after them the symbols that the graph computes."""
        for position, node in enumerate(nodes):
            if any(map(is_symbolic, shape := self.walk.values[node].shape)):
                convert = self._symbols.convert
                self._sizes.outputs[position] = [convert(sympy.sympify(size)) for size in shape]
        self._sizes.found = {name: at for at, name in enumerate(self._defined, len(nodes))}
        found = [self._recorder.node(self.builder.symbols[name]) for name in self._defined]
        return [*map(self._in_order, nodes), *found]

    def _add_guards(self) -> None:
        """A guard on what the graph computes comes first, before any check that it could spoil."""
        p, point, order = self.builder, self._symbols.point, list(self._defined)
        self._sizes.guards += [["==", n, point[n]] for n in sorted(self._sizes.exact & p.given)]
        for guard in list(self._bounds.guards):
            if not (computed := self._bounds.names([guard]) - p.given):
                self._sizes.guards.append(self._symbols.convert(guard))
                continue
            node, self._recorder.here = self._defined[max(computed, key=order.index)]
            with self._recorder.graph.inserting_before(node.next):
                self._guard(assume, p.computed(guard))
