"""Rematerialisation: the backward pass computes a block's activations again."""

import fnmatch
import operator
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import Spec, add_node, ancestors, barrier, outputs_of, pruned
from torch_bridge.passes.partition import fed_by


def blocks(model: nn.Module, remat: Any) -> set[str]:
    """The names of the submodules that the option `remat` selects."""
    if remat is None or remat is False:
        return set()
    modules = {name: module for name, module in model.named_modules() if name}
    chosen: set[str] = set()
    for choice in remat if isinstance(remat, (list, tuple, set)) else [remat]:
        if choice is True:
            lists = (nn.ModuleList, nn.Sequential)
            found = [n for n in modules if isinstance(model.get_submodule(_parent(n)), lists)]
        elif isinstance(choice, type):
            found = [name for name, module in modules.items() if isinstance(module, choice)]
        elif isinstance(choice, str):
            found = [name for name in modules if fnmatch.fnmatchcase(name, choice)]
        else:
            found = []
        if not found:
            raise BridgeError(
                f"remat={choice!r} selects no submodule. It takes True, for the members of each "
                "ModuleList and Sequential, or the blocks' classes or name patterns"
            )
        chosen.update(found)
    return chosen


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _outermost(scope: str, chosen: Collection[str]) -> str | None:
    block = None
    while scope:
        block = scope if scope in chosen else block
        scope = _parent(scope)
    return block


def rematerialize(forward: int, loss: int, chosen: Collection[str], graph: fx.Graph) -> fx.Graph:
    """A joint graph that keeps only what enters and leaves the chosen blocks.

    Its first `forward` outputs are those of the forward pass, and `loss` is one of them.
    """
    graph = pruned(graph)
    early = ancestors(outputs_of(graph)[:forward], lambda node: False)
    runs: list[tuple[str | None, list[fx.Node]]] = [(None, [])]
    for node in graph.nodes:
        if node in early and node.op == "call_function":
            block = _outermost(node.meta.get("scope") or "", chosen)
            if block != runs[-1][0] and node.meta.get("scope") is not None:
                runs.append((block, []))
            runs[-1][1].append(node)
    gradients = fed_by(graph, [loss])
    # Views of activations, made for the backward pass, are as much a part of it as their users.
    late = ancestors(gradients, early.__contains__) - early
    for block, members in reversed(runs):
        if block is not None:
            _recompute(graph, members, early, late, gradients)
    return pruned(graph)


def _recompute(
    graph: fx.Graph, members: list[fx.Node], early: set[fx.Node], late: set[fx.Node],
    gradients: set[fx.Node],
) -> None:  # fmt: skip
    inside = set(members)
    dropped = {
        node
        for node in members
        if not isinstance(node.meta["spec"], Spec)
        or not any(user in early and user not in inside for user in node.users)
    }
    users = sorted({u for node in dropped for u in node.users if u in late and u.op != "output"})
    if not users:
        return
    wanted = [node for user in users for node in user.all_input_nodes if node in dropped]
    needed = ancestors(wanted, lambda node: node not in dropped)
    first = users[0]
    # The recomputation waits for the gradients that arrive at the block, or XLA would merge it
    # with the forward pass. Weights need not wait.
    arriving = [
        node
        for node in sorted(gradients)
        if node < first and isinstance(node.meta.get("spec"), Spec)
        if any(not user < first and user.op != "output" for user in node.users)
    ]
    kept = [node for node in sorted(needed - dropped) if isinstance(node.meta["spec"], Spec)]
    held = [node for node in kept if node.op != "placeholder"] or kept
    with graph.inserting_before(first):
        specs = [node.meta["spec"] for node in held + arriving]
        gate = add_node(graph, barrier, [held + arriving], spec=specs)
        copies = {
            node: add_node(graph, operator.getitem, (gate, n), spec=node.meta["spec"])
            for n, node in enumerate(held + arriving)
        }
        for node in sorted(needed & dropped):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))
            copies[node] = add_node(graph, node.target, args, kwargs, **node.meta)
    gradients.update(copies[node] for node in arriving)
    for node, copy in copies.items():
        for user in list(node.users) if node in dropped or node in arriving else ():
            if user in late and user.op != "output" and not user < first:
                user.replace_input_with(node, copy)
    late.add(gate)
