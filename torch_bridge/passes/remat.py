"""Rematerialisation: the backward pass computes a block's activations again.

The blocks are those that `remat=` chose, and those that the model's own backward pass repeats.
"""

import operator
from collections.abc import Container, Iterator
from typing import Any

from torch import fx

from torch_bridge.ir.graph import Spec, add_node, ancestors, gate, pruned, pullback
from torch_bridge.passes.editing import Editor
from torch_bridge.passes.partition import forward_nodes, gradient_nodes


def _block_of(node: fx.Node) -> Any:
    return next(((key, node.meta[key]) for key in ("block", "repeats") if key in node.meta), None)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("spec"), Spec)


def rematerialize(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Keeps only what enters a checkpointed block, and computes the rest again for its gradient."""
    gradients = gradient_nodes(graph)
    nodes = [*forward_nodes(graph), *_own_repeats(graph, gradients)]
    early = {node: _block_of(node) for node in nodes}
    blocks: dict[Any, set[fx.Node]] = {}
    for node, block in early.items():
        if block is not None:
            blocks.setdefault(block, set()).add(node)
    if not blocks:
        return graph
    _part_views(early)
    for (origin, number), members in reversed(blocks.items()):
        dropped = {node for node in members if not _is_kept(node, early)}
        users = {user for node in dropped for user in node.users if user not in early}
        # What came before the model's own recomputation had the value from elsewhere.
        first = number if origin == "repeats" else 0
        users = {u for u in users if u.op != "output" and u.meta.get("after", first) >= first}
        if users:
            span = _span(min(users), max(users), gradients)
            _recompute(span, dropped | _met_results(span, members, dropped), gradients)
    return pruned(graph)


def _own_repeats(graph: fx.Graph, gradients: set[fx.Node]) -> Iterator[fx.Node]:
    """What the model repeats and no earlier node has, as in a backward pass without its forward."""
    reached = 0  # The last repeat whose gradients have begun.
    for node in graph.nodes:
        if node in gradients:
            reached = node.meta.get("after", reached)
        elif node.meta.get("repeats") == node.meta.get("after", 0) > reached:
            yield node


def _part_views(early: dict[fx.Node, Any]) -> None:
    """A view of a block's input may be the same node as one that another block's gradient takes."""
    for node, block in reversed(early.items()):
        if block is not None and getattr(node.target, "is_view", False) and _is_tensor(node):
            base = _viewed(node, ())[-1]
            is_input = base in early and early[base] != block and not _is_kept(node, early)
            for user in [user for user in node.users if user not in early] * is_input:
                if user.target is not pullback and user.op != "output":
                    copy = Editor(user).add(
                        node.target, node.meta["spec"], *node.args, **node.kwargs
                    )
                    user.replace_input_with(node, copy)


def _viewed(node: fx.Node, ends: Container[fx.Node]) -> list[fx.Node]:
    """A node and those that it is a view of, up to one of `ends`."""
    chain = [node]
    while chain[-1] not in ends and getattr(chain[-1].target, "is_view", False):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _is_kept(node: fx.Node, early: dict[fx.Node, Any]) -> bool:
    """A checkpoint stops repeating once it has all that was saved, so its end has no mark."""
    others = {early[user] for user in node.users if user in early} - {early[node]}
    return _is_tensor(node) and bool(others if "block" in node.meta else others - {None})


def _span(first: fx.Node, last: fx.Node, gradients: set[fx.Node]) -> list[fx.Node]:
    """A block's part of the backward pass."""
    span = [first]
    while (span[-1] < last or span[-1] not in gradients) and span[-1].next.op != "output":
        span.append(span[-1].next)
    return span


def _met_results(span: list[fx.Node], members: set[fx.Node], dropped: set[fx.Node]) -> set[fx.Node]:
    """The block's results that meet a recomputed value, with their views.

    They are made again too. The gradient of a maximum compares the two, and a value may be rounded
    in another way the second time.
    """
    found: set[fx.Node] = set()
    results = members - dropped
    for user in span:
        chains = [_viewed(node, members) for node in user.all_input_nodes]
        if user.target is not gate and any(chain[-1] in dropped for chain in chains):
            found.update(*(chain for chain in chains if chain[-1] in results))
    return found


def _recompute(span: list[fx.Node], dropped: set[fx.Node], gradients: set[fx.Node]) -> None:
    graph, read = span[0].graph, dict.fromkeys(x for user in span for x in user.all_input_nodes)
    needed = ancestors(dropped & read.keys(), lambda node: node not in dropped)
    # The recomputation waits for the gradients that arrive at the block, or XLA would merge it
    # with the forward pass. It would do the same to the casts and the gathered copies of weights.
    arriving = [node for node in read if node in gradients and node < span[0]]
    inside = sorted(needed & dropped)
    kept = [x for node in inside for x in node.all_input_nodes if x not in dropped]
    held = list(dict.fromkeys(filter(_is_tensor, [*kept, *arriving])))
    with graph.inserting_before(span[0]):
        wait = add_node(graph, gate, [held], spec=[node.meta["spec"] for node in held])
        copies = {
            node: add_node(graph, operator.getitem, (wait, n), spec=node.meta["spec"])
            for n, node in enumerate(held)
        }
        for node in inside:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))
            copies[node] = add_node(graph, node.target, args, kwargs, **node.meta)
            if "guess" not in node.meta:  # The copy has its check, if nothing else needs it.
                node.meta["nested"] = True
    gradients.update(copies[node] for node in arriving if node in copies)
    for user in span:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: copies.get(n, n))
