"""Settles what the backward pass reads from the forward pass, before both become loops.

XLA would make a view or a cheap value again where it is used. Between two loops it cannot, and
would store each one for every layer.
"""

import operator
from typing import Any

import jax
from torch import fx

from torch_bridge.ir.dtypes import jax_dtype, torch_dtype
from torch_bridge.ir.graph import Spec, add_node
from torch_bridge.ops.linearized import differentiated, keeping, pullback_with
from torch_bridge.ops.lowering import Lowering
from torch_bridge.ops.registry import Context
from torch_bridge.passes.editing import Editor, dtype, is_pointwise, shape, size
from torch_bridge.passes.masks import kind
from torch_bridge.passes.partition import forward_nodes
from torch_bridge.passes.repeats import form_of
from torch_bridge.targets import Target
from torch_bridge.xla.status import Status

_DEEPEST = 6  # Elementwise steps in a row.
_SMALL = 8  # A value that takes so many times less room may be kept in another's place.
# A value that is made again may be rounded in another way, which does not matter to these.
_FORGIVING = ("addmm", "bmm", "convolution_backward", "linear", "mm", "mul")


def _is_view(node: fx.Node) -> bool:
    """Whether a node has only values that its first input has."""
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    if kind(node) == "_to_copy":
        source = node.all_input_nodes[0]
        return source.op == "placeholder" or size(source) < size(node)
    return bool(kind(node)) and getattr(node.target, "is_view", False)


def _late_readers(node: fx.Node, early: set[fx.Node]) -> list[fx.Node]:
    views = [user for user in node.users if _is_view(user)]
    own = [user for user in node.users if user not in early and user not in views]
    return own + [reader for view in views for reader in _late_readers(view, early)]


def hand_over_kernel_results(graph: fx.Graph, target: Target) -> None:
    """Make what a fused attention's kernel leaves for its gradient into arrays of the graph."""
    early, known = set(forward_nodes(graph)), {}
    for node, twin in differentiated(graph).items():
        if node in early:
            edit, wanted = Editor(node), twin.args[4]
            if (form := (form_of(node), tuple(wanted))) not in known:
                known[form] = _kept_specs(node, wanted, target)
            made = edit.add(keeping, known[form], node.target, node.args, wanted)
            made.meta.update({"stream": node.meta["stream"]} if "stream" in node.meta else {})
            result, *kept = (
                edit.add(operator.getitem, x, made, n) for n, x in enumerate(known[form])
            )
            twin.target, twin.args = (
                pullback_with,
                (node.target, node.args, kept, *twin.args[3], wanted),
            )
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _kept_specs(node: fx.Node, wanted: Any, target: Target) -> list[Spec]:
    """Only the kernel's own trace shows what it keeps."""
    inputs = node.all_input_nodes
    out, *structs = (jax.ShapeDtypeStruct(shape(x), jax_dtype(dtype(x))) for x in (node, *inputs))

    def run(*arrays: Any) -> Any:
        args: Any = fx.map_arg(node.args, dict(zip(inputs, arrays)).__getitem__)
        ctx = Context(target, [out], "", Status(), lambda: jax.random.key(0), Lowering(target).run)
        return keeping(ctx, node.target, [*args[:3], list(args[3]), args[4]], wanted)

    return [Spec(x.shape, torch_dtype(x.dtype)) for x in jax.eval_shape(run, *structs)]


def remake_cheap_values(graph: fx.Graph, kept: set[fx.Node]) -> None:
    """Copy views, and elementwise work on values that are `kept` anyway, to their later users."""
    forward = forward_nodes(graph)
    early = set(forward)
    depths: dict[fx.Node, int] = {}  # How many steps it takes to have a value again.
    cheap: set[fx.Node] = set()
    for node in forward:
        inputs = [x for x in node.all_input_nodes if x in early]
        if node in kept:
            depths[node] = 0
            continue
        if _is_view(node):
            cheap.add(node)
            depths[node] = max((depths[x] for x in inputs), default=0)
        elif is_pointwise(node) and "stream" not in node.meta and dtype(node).is_floating_point:
            large = [x for x in inputs if size(x) * _SMALL > size(node)]
            depths[node] = 1 + max((depths[x] for x in large), default=0)
        else:
            depths[node] = _DEEPEST + 1
        if node not in cheap and isinstance(node.meta["spec"], Spec):
            readers = _late_readers(node, early)
            names = (kind(reader) or getattr(reader.target, "__name__", "") for reader in readers)
            if depths[node] <= _DEEPEST and all(name in _FORGIVING for name in names):
                cheap.add(node)
            elif readers:
                depths[node] = 0
    copies: dict[fx.Node, fx.Node] = {}

    def again(node: fx.Node) -> fx.Node:
        if node in cheap and node not in copies:
            args, kwargs = fx.map_arg((node.args, node.kwargs), again)
            copies[node] = add_node(graph, node.target, args, kwargs, **node.meta)
        return copies.get(node, node)

    for node in [node for node in graph.nodes if node.op == "call_function" and node not in early]:
        if not cheap.isdisjoint(node.all_input_nodes):
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), again)
