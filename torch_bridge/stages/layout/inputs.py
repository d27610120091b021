"""Tells the passes how the inputs of a trace lie on the mesh."""

from typing import Any

from torch_bridge.capture.trace import Trace
from torch_bridge.ir.graph import inputs_of
from torch_bridge.passes.splits import Split
from torch_bridge.stages.call import Call


def note_layouts(call: Call, trace: Trace) -> None:
    """Give state its "layout", and "batch" to the arguments that are as long as the first."""
    graphs = [trace.graph, *([trace.backward.graph] if trace.backward else [])]
    shapes = (call.form(number).shape for number in range(call.given))
    examples = next((shape[0] for shape in shapes if shape), None)
    for node in (node for graph in graphs for node in inputs_of(graph)):
        source: Any = node.meta["source"]
        if type(source) is not int:
            continue
        if source >= call.given:
            node.meta["layout"] = call.slot(source).sharding.spec
        elif tuple(call.form(source).shape[:1]) == (examples,):
            node.meta["batch"] = Split(0)
