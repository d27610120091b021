"""Pads a branch or a loop. Its graphs are rewritten in line, and cut out again as at capture.

All that enters or leaves them is in order, so a state lies alike on every turn. The sizes and
masks that they need become further constants.
"""

from typing import Any

from torch import fx

from torch_bridge.capture.blocks import Block
from torch_bridge.ir.graph import inputs_of, outputs_of
from torch_bridge.ops.branching import branch, fold, loop, slot
from torch_bridge.passes.padding.values import Padded


def with_padded_bodies(walk: Any, node: fx.Node) -> list[Any]:
    """The arguments of a node of `HOLDERS`, for the `Walk` that has come to it."""
    p = walk.builder
    p.begin(node)
    args: Any = fx.map_arg(node.args, lambda given: p.in_order(walk.values[given]))
    if node.target is branch:
        return [args[0], *_each(walk, args[1], args[2])]
    if node.target is loop:
        body, constants = _rewritten(walk, args[1], args[3])
        return [args[0], body, args[2], constants]
    if node.target is fold:
        body, state, rows, constants, reverse, _ = args
        live = ~p.padding(rows[0].axes[0]) if rows[0].varies(0) else None
        body, constants = _rewritten(walk, body, constants)
        return [body, state, rows, constants, reverse, live]
    graphs, constants = _each(walk, args[1], args[3])
    return [args[0], graphs, args[2], constants]


def _each(walk: Any, graphs: Any, constants: Any) -> list[Any]:
    pairs = [_rewritten(walk, *pair) for pair in zip(graphs, constants)]
    return [list(column) for column in zip(*pairs)]


def _rewritten(walk: Any, graph: fx.Graph, constants: Any) -> tuple[fx.Graph, list[Any]]:
    p, values = walk.builder, walk.values
    block, inputs = Block(p.recorder), inputs_of(graph)
    for node in inputs:
        p.begin(node)
        spec = walk.true_spec(node.meta["spec"])
        values[node] = Padded(p.emit(slot, p.padded_spec(spec)), p.axes_for(spec.shape))
    with block.recording():
        for node in graph.nodes:
            if node.op == "call_function":
                walk.step(node)
        outputs = [p.recorder.node(p.in_order(values[node]).tensor) for node in outputs_of(graph)]
    graph, outer = block.graph(outputs, [p.recorder.node(values[node].tensor) for node in inputs])
    return graph, [*constants, *outer]
