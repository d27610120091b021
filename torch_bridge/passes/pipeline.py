"""The order of the passes, and which of them run where."""

from collections.abc import Container
from typing import Any

from torch import fx

from torch_bridge.graph import pruned
from torch_bridge.ops.context import Target


def optimize(
    graph: fx.Graph, target: Target, weights: Container[Any] = (), precision: str | None = None
) -> fx.Graph:
    """A faster graph with the same outputs. `weights` are the sources that seldom change.

    Work on them alone may be replaced by a placeholder whose source is a `Derived`.
    """
    return pruned(graph)
