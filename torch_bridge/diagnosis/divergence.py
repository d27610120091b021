"""Finds the first node of a graph at which JAX and PyTorch part."""

import dataclasses
import operator
from typing import Any

import jax
import torch
from torch import fx

from torch_bridge.capture.values import Evaluator
from torch_bridge.diagnosis.compare import compare, named_leaves, tolerance_for
from torch_bridge.ir.graph import extract
from torch_bridge.ir.schemas import name_of
from torch_bridge.ops.lowering import Lowering
from torch_bridge.state.convert import copy_to_torch, host_copy
from torch_bridge.xla.status import Status


@dataclasses.dataclass(frozen=True)
class Divergence:
    """An operator whose result in JAX is not its result in PyTorch."""

    operator: str
    module: str
    """The path of the submodule that ran it. It is empty for the model itself."""
    source: str
    """The file and the line, as "path:number"."""
    difference: str
    on_equal_inputs: bool
    """True if it differs given PyTorch's own inputs; False if it magnifies earlier small errors."""


def first_divergence(
    graph: fx.Graph, evaluate: Evaluator, lowering: Lowering, tolerance: float
) -> Divergence | None:
    """The first operator that differs on equal inputs, or else the first in a whole run."""

    def in_torch(node: fx.Node) -> Any:
        return jax.tree.map(host_copy, evaluate(node, ""))

    nodes = [node for node in graph.nodes if node.op == "call_function" and node.meta["spec"]]
    for on_equal_inputs in (True, False):
        carried: dict[fx.Node, Any] = {}
        for node in nodes:
            if node.target is operator.getitem:
                if not on_equal_inputs:
                    carried[node] = carried[node.all_input_nodes[0]][node.args[1]]
                continue
            alone = extract(graph, [node], cut={given: given for given in node.all_input_nodes})
            sources = node.all_input_nodes
            inputs = {s: carried[s] if s in carried else in_torch(s) for s in sources}
            (result,) = lowering.run(alone, inputs, Status())
            if not on_equal_inputs:
                carried[node] = result
            name = name_of(node.target)
            if "empty" in name:  # Its values are arbitrary.
                continue
            got = named_leaves(jax.tree.leaves(jax.tree.map(copy_to_torch, result)), "result")
            want = named_leaves(jax.tree.leaves(evaluate(node, "")), "result")
            allowed = tolerance
            if on_equal_inputs:
                operands = jax.tree.leaves([evaluate(each, "") for each in (node, *sources)])
                allowed = tolerance_for(t.dtype for t in operands if isinstance(t, torch.Tensor))
            if difference := compare(got, want, allowed).difference:
                if len(want) == 1:
                    difference = difference.replace("result[0]", "result", 1)
                scope, where = node.meta.get("scope", ""), node.meta.get("where", "")
                return Divergence(name, scope, where, difference, on_equal_inputs)
    return None
