"""The blocks that the option `remat` selects."""

import fnmatch
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from torch_bridge.errors import BridgeError
from torch_bridge.passes.partition import forward_nodes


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


def mark_blocks(graph: fx.Graph, chosen: Collection[str]) -> None:
    """Number each run of a chosen block, in the forward pass of a joint graph."""
    last, count = None, 0
    for node in forward_nodes(graph):
        if node.meta.get("scope") is not None:
            block = _outermost(node.meta["scope"], chosen)
            last, count = block, count + (block != last)
        if last is not None:
            node.meta["block"] = count


def require_blocks(graph: fx.Graph) -> None:
    """Refuse to offload where nothing is computed again."""
    if not any(node.meta.keys() & {"block", "repeats"} for node in graph.nodes):
        raise BridgeError(
            "offload=True keeps the inputs of recomputed blocks on the host, and this step has no "
            "such block. Pass remat=, or turn on the model's activation checkpointing and train()"
        )
