"""The order of the passes, and which of them run where."""

from collections.abc import Container
from typing import Any

from torch import fx

from torch_bridge.ir.graph import Spec, pruned
from torch_bridge.passes.batch_norm import fold_batch_norm
from torch_bridge.passes.channels_last import channels_last
from torch_bridge.passes.epilogues import fuse_epilogues
from torch_bridge.passes.hoist import hoist
from torch_bridge.passes.precision import multiply_in_bfloat16, quantize_weights
from torch_bridge.passes.products import prepare_products
from torch_bridge.passes.rounding import keep_rounding
from torch_bridge.passes.shared_heads import share_heads
from torch_bridge.passes.simplify import simplify
from torch_bridge.passes.used_rows import keep_used_rows
from torch_bridge.targets import Kernel, Target


def optimize(
    graph: fx.Graph, target: Target, weights: Container[Any] = (), precision: str | None = None
) -> fx.Graph:
    """A faster graph with the same outputs. `weights` are the sources that seldom change.

    Work on them alone may be replaced by a placeholder whose source is a `Derived`.
    """
    if _has_symbolic_sizes(graph):
        graph = keep_rounding(pruned(graph))
        return multiply_in_bfloat16(graph) if precision == "bfloat16" else graph
    graph = simplify(graph)
    if target.mesh is None:
        graph = keep_used_rows(pruned(share_heads(graph)))
    on_cpu = "hoist" in target.passes and target.mesh is None
    if on_cpu:
        graph = channels_last(fold_batch_norm(graph, weights), weights)
    if weights and precision == "int8":
        graph = quantize_weights(prepare_products(graph, weights), weights)
    elif on_cpu and Kernel.PALLAS not in target.kernels:
        graph = prepare_products(graph, weights)
    if precision == "bfloat16":
        graph = multiply_in_bfloat16(graph)
    if weights and (on_cpu or (precision and target.mesh is None)):
        graph = hoist(graph, weights)
    return keep_rounding(fuse_epilogues(graph) if Kernel.PALLAS in target.kernels else graph)


def _has_symbolic_sizes(graph: fx.Graph) -> bool:
    specs = (node.meta.get("spec") for node in graph.nodes)
    return any(type(n) is not int for spec in specs if isinstance(spec, Spec) for n in spec.shape)
