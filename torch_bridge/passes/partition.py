"""Cuts a joint forward and backward graph into the programs that autograd calls."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

from torch import fx

from torch_bridge.capture.backward import COTANGENT, Backward
from torch_bridge.ir.graph import Spec, ancestors, extract, has_condition, inputs_of, outputs_of
from torch_bridge.passes.editing import Editor

RESIDUAL = "residual"
TOTAL = "total"  # With an output's position, it stands among the numbers of wanted inputs.


def _is_free(node: fx.Node) -> bool:
    """Whether computing a node again costs less than keeping it."""
    if node.target is operator.getitem:
        return _is_free(node.args[0])  # type: ignore[arg-type]
    return not node.meta["varies"] or getattr(node.target, "is_view", False)


def rewritten(backward: Backward, run: Callable[[fx.Graph], fx.Graph]) -> Backward:
    """Both passes after `run`, which keeps the order of the nodes that it leaves."""
    for node in backward.graph.nodes:
        node.meta["late"] = not node < backward.boundary
    ends = [*backward.forward, *backward.gradients.values(), *backward.totals.values()]
    graph = run(extract(backward.graph, ends, filter(has_condition, backward.graph.nodes)))
    for node in graph.nodes:
        varies = "stream" in node.meta or any(x.meta["varies"] for x in node.all_input_nodes)
        node.meta.setdefault("varies", varies or node.op == "placeholder")
    fed = fed_by(graph, backward.outputs)
    calls = (node for node in graph.nodes if node.op != "placeholder")
    results = iter(outputs_of(graph))
    return dataclasses.replace(
        backward,
        graph=graph,
        boundary=next(n for n in calls if n in fed or n.meta.get("late") or n.op == "output"),
        forward=[next(results) for _ in backward.forward],
        gradients=dict(zip(backward.gradients, results)),
        totals=dict(zip(backward.totals, results)),
    )


def residuals(backward: Backward, written: Container[int]) -> list[fx.Node]:
    """The forward values that the backward pass needs and cannot read from the inputs."""

    def is_kept(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node.meta["source"] in written
        return (
            node < backward.boundary and isinstance(node.meta["spec"], Spec) and not _is_free(node)
        )

    return sorted(filter(is_kept, ancestors(backward.gradients.values(), is_kept)))


def forward_graph(backward: Backward, kept: Sequence[fx.Node]) -> fx.Graph:
    """The forward pass, with `kept` after its usual outputs."""
    return extract(backward.graph, [*backward.forward, *kept], _forward_conditions(backward))


def backward_graph(
    backward: Backward, kept: Sequence[fx.Node], given: Collection[int], wanted: Container[Any],
    whole: Collection[int] = (),
) -> tuple[fx.Graph, list[Any]]:  # fmt: skip
    """The backward pass from the outputs that are `given` a gradient, and the inputs it reaches.

    What only the other outputs feed is left out, as it is in eager PyTorch: a parameter that they
    alone use gets no gradient, rather than one of zeros. Nothing is added to the gradients that
    are given `whole`.
    """
    gradients, guards = _reached(backward, given, wanted)
    cut = {node: (RESIDUAL, position) for position, node in enumerate(kept)}
    cut |= {backward.totals[position]: (COTANGENT, position) for position in whole}
    graph = extract(backward.graph, list(gradients.values()), guards, cut)
    return _without_absent(graph, given), list(gradients)


def joint_graph(
    backward: Backward, given: Collection[int], wanted: Container[Any]
) -> tuple[fx.Graph, list[Any]]:
    """Both passes in one graph: the forward outputs, then the gradients of `backward_graph`."""
    gradients, guards = _reached(backward, given, wanted)
    outputs = [*backward.forward, *gradients.values()]
    graph = extract(backward.graph, outputs, [*_forward_conditions(backward), *guards])
    return _without_absent(graph, given), list(gradients)


def _forward_conditions(backward: Backward) -> list[fx.Node]:
    return [n for n in backward.graph.nodes if n < backward.boundary and has_condition(n)]


def fed_by(graph: fx.Graph, given: Collection[int]) -> set[fx.Node]:
    """The nodes that depend on the gradients of these outputs."""
    sources = [(COTANGENT, position) for position in given]
    reached = {node for node in inputs_of(graph) if node.meta["source"] in sources}
    for node in graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def gradient_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of a joint graph that depend on the gradient of any output."""
    sources = (node.meta["source"] for node in inputs_of(graph))
    return fed_by(graph, [s[1] for s in sources if isinstance(s, tuple) and s[0] == COTANGENT])


def forward_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The calls of a joint graph that come before the first gradient."""
    fed = gradient_nodes(graph)
    steps = (node for node in graph.nodes if node.op == "call_function")
    return list(itertools.takewhile(lambda node: node not in fed, steps))


def _reached(
    backward: Backward, given: Collection[int], wanted: Container[Any]
) -> tuple[dict[Any, fx.Node], list[fx.Node]]:
    reached = fed_by(backward.graph, given)
    whole = len(given) == len(backward.outputs)
    totals = {(TOTAL, position): node for position, node in backward.totals.items()}
    gradients = {
        number: node
        for number, node in [*backward.gradients.items(), *totals.items()]
        if number in wanted and (whole or node in reached)
    }
    return gradients, [node for node in reached if "guess" in node.meta]


def _without_absent(graph: fx.Graph, given: Collection[int]) -> fx.Graph:
    sources = {node: node.meta["source"] for node in inputs_of(graph)}
    cotangents = {n: s[1] for n, s in sources.items() if isinstance(s, tuple) and s[0] == COTANGENT}
    absent = {node for node, position in cotangents.items() if position not in given}
    if not absent:
        return graph
    present = cotangents.keys() - absent
    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if present.isdisjoint(inputs) and node.op != "output":
            if not absent.isdisjoint(inputs):
                absent.add(node)
            continue
        present.add(node)
        for missing in absent.intersection(inputs):
            node.replace_input_with(missing, Editor(node).full(missing.meta["spec"], 0))
    conditions = [node for node in graph.nodes if node not in absent and has_condition(node)]
    return extract(graph, outputs_of(graph), conditions)
