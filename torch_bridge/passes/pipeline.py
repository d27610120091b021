"""The passes by name and in order, and which of them run where."""

from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.capture.backward import Backward
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import Spec, pruned
from torch_bridge.ops.branching import HOLDERS
from torch_bridge.ops.scanning import scan
from torch_bridge.options import Options
from torch_bridge.passes.attention import fuse_attention, long_attentions
from torch_bridge.passes.batch_norm import fold_batch_norm
from torch_bridge.passes.channels_last import channels_last
from torch_bridge.passes.chunked_loss import chunk_losses
from torch_bridge.passes.constraints import constrain_activations
from torch_bridge.passes.dump import dumper
from torch_bridge.passes.editing import calls, shape
from torch_bridge.passes.epilogues import fuse_epilogues
from torch_bridge.passes.gates import finish_blocks, offload_block_inputs, split_block_inputs
from torch_bridge.passes.hoist import hoist
from torch_bridge.passes.live_rows import skip_dead_rows
from torch_bridge.passes.partition import rewritten
from torch_bridge.passes.precision import multiply_in_bfloat16, quantize_weights
from torch_bridge.passes.products import prepare_products
from torch_bridge.passes.rejoin import rejoin_pieces
from torch_bridge.passes.remat import rematerialize
from torch_bridge.passes.residuals import remake_cheap_values
from torch_bridge.passes.rounding import keep_rounding
from torch_bridge.passes.routing import route_on_each_device
from torch_bridge.passes.scan import scan_layers
from torch_bridge.passes.shared_heads import share_heads
from torch_bridge.passes.simplify import simplify
from torch_bridge.passes.used_rows import keep_used_rows
from torch_bridge.passes.widening import widen_late, widened_factors
from torch_bridge.targets import Kernel, Target


class Pass(NamedTuple):
    """`run(graph, weights)` gives a graph with the same outputs, and may change the one it gets."""

    run: Callable[..., fx.Graph]
    on_mesh: bool = False
    symbolic: bool = False  # Whether it takes symbolic sizes.
    targeted: bool = False  # Whether `run` takes the target as well.
    alone: bool = True  # Whether it runs on one device.
    in_steps: bool = False  # Whether a driver has to add it, as for a graph with gradients.


PASSES = {
    "simplify": Pass(simplify, on_mesh=True),
    "shared_heads": Pass(share_heads),
    "chunked_loss": Pass(chunk_losses, on_mesh=True, targeted=True, in_steps=True),
    "used_rows": Pass(keep_used_rows),
    "attention": Pass(fuse_attention, on_mesh=True, targeted=True),
    "batch_norm": Pass(fold_batch_norm),
    "channels_last": Pass(channels_last, targeted=True),
    "products": Pass(prepare_products, targeted=True),
    "int8": Pass(quantize_weights),
    "bfloat16": Pass(multiply_in_bfloat16, on_mesh=True, symbolic=True),
    "hoist": Pass(hoist),
    "live_rows": Pass(skip_dead_rows, in_steps=True),
    "epilogues": Pass(fuse_epilogues),
    "rounding": Pass(keep_rounding, on_mesh=True, symbolic=True),
    "rejoin": Pass(rejoin_pieces, on_mesh=True, alone=False),
    "routing": Pass(route_on_each_device, on_mesh=True, targeted=True, alone=False),
    "constraints": Pass(constrain_activations, on_mesh=True, targeted=True, alone=False),
    "widening": Pass(widen_late, on_mesh=True, symbolic=True),
    "remat": Pass(rematerialize, on_mesh=True, in_steps=True),
    "split_inputs": Pass(
        split_block_inputs, on_mesh=True, targeted=True, alone=False, in_steps=True
    ),
    "offload": Pass(offload_block_inputs, on_mesh=True, in_steps=True),
    "scan": Pass(scan_layers, on_mesh=True, targeted=True, in_steps=True),
    "block_order": Pass(finish_blocks, on_mesh=True, in_steps=True),
}
IN_STEPS = [name for name, one in PASSES.items() if one.in_steps and name != "offload"]
IN_FORWARD = ["live_rows"]  # Not in a pure function, whose graphs JAX may have to transpose.
IN_BACKWARD = ["live_rows", "remat", "block_order"]
# Each is called with a name and a graph: "captured" before the first pass, then each pass's.
observers: list[Callable[[str, fx.Graph], None]] = []


def require_known(options: Options) -> None:
    """Refuse a name in `skip_passes` that no pass has."""
    if unknown := [name for name in options.skip_passes if name not in list(PASSES)]:
        raise BridgeError(f"skip_passes names {unknown[0]!r}. The passes are {', '.join(PASSES)}")


def chosen(
    target: Target, options: Options, has_weights: bool = True, added: Collection[str] = ()
) -> list[str]:
    """The names of the passes that run, in order. Those for gradients have to be `added`."""
    names = {*target.passes, *([options.precision, "hoist"] if options.precision else [])}
    names = {name for name in names if not PASSES[name].in_steps} | {*added}
    if Kernel.PALLAS in target.kernels:  # Its kernels take products as they were captured.
        names = names - {"products"} | {"epilogues"}
    if Kernel.LIVE_ROWS not in target.kernels:
        names -= {"live_rows"}
    if not has_weights:
        names -= {"int8", "hoist"}
    if "int8" in names:
        names.add("products")
    names -= set(options.skip_passes)
    alone = target.mesh is None
    return [n for n, one in PASSES.items() if n in names and (one.alone if alone else one.on_mesh)]


def optimize(
    graph: fx.Graph, target: Target, options: Options, weights: Container[Any] = (),
    added: Collection[str] = (),
) -> fx.Graph:  # fmt: skip
    """A faster graph with the same outputs. `added` is as for `chosen`.

    `weights` are the sources that seldom change. Work on them alone may be replaced by a
    placeholder whose source is a `Derived`.
    """
    watchers = observers + ([dumper(options.dump_passes)] if options.dump_passes else [])

    def after(name: str, graph: fx.Graph) -> fx.Graph:
        for watch in watchers:
            watch(name, graph)
        return graph

    fixed = _has_fixed_sizes(graph)
    graph = after("captured", pruned(graph))
    for name in chosen(target, options, bool(weights), added):
        if fixed or PASSES[name].symbolic:
            graph = after(name, _throughout(PASSES[name], graph, weights, target))
    return graph


def _has_fixed_sizes(graph: fx.Graph) -> bool:
    specs = (node.meta.get("spec") for node in graph.nodes)
    return all(type(n) is int for spec in specs if isinstance(spec, Spec) for n in spec.shape)


def _can_turn_images(backward: Backward) -> bool:
    """The graph may be cut at a total, so no other layout of one may lead round it."""
    convolves = any(calls(x, torch.ops.aten.convolution.default) for x in backward.graph.nodes)
    are_flat = all(len(shape(total)) < 3 for total in backward.totals.values())
    return convolves and are_flat and _has_fixed_sizes(backward.graph)


def before_partition(backward: Backward, target: Target, options: Options) -> Backward:
    """Both passes with their attention fused, their batch marked, and cheap values made again.

    Once cut, they would hand the squares over, and the second would not know its inputs' axes.
    Images too get their layout here, so that they are handed over in it.
    """
    names = chosen(target, options)
    if "attention" in names and long_attentions(backward.graph, target):
        backward = rewritten(backward, lambda graph: fuse_attention(graph, (), target))
    if "channels_last" in names and _can_turn_images(backward):
        backward = rewritten(backward, lambda graph: channels_last(graph, (), target))
    if "constraints" in names:
        constrain_activations(backward.graph, (), target)
    if "widening" in names and widened_factors(backward.graph):
        backward = rewritten(backward, widen_late)
    return rewritten(backward, _remade)


def _remade(graph: fx.Graph) -> fx.Graph:
    remake_cheap_values(graph, set())
    return pruned(graph)


def _throughout(one: Pass, graph: fx.Graph, weights: Container[Any], target: Target) -> fx.Graph:
    """The graph after a pass over it and its branches and loops, which take weights as inputs."""

    def inner(argument: Any) -> Any:
        is_graph = isinstance(argument, fx.Graph)
        return _throughout(one, pruned(argument), (), target) if is_graph else argument

    for node in () if one.in_steps or one.run is hoist else graph.nodes:
        if node.target in (*HOLDERS, scan):
            node.args = fx.node.map_aggregate(node.args, inner)
    return one.run(graph, weights, *[target] * one.targeted)
