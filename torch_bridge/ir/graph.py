"""The graph that the stages hand to each other: a torch.fx graph of functional operators.

A node's `meta` holds:

- "spec": the `Spec` of its result, or a list of them.
- "where", "scope": the user's source line, and the path of the module that ran it.
- "source", on a placeholder: what the caller has to put there.
- "stream", on a node that draws random numbers: which stream of the call's key it uses. In the
  body of a scan it is a tuple, with one for each round.
- "checks": a node in its subgraph has a condition.
- "nested": a copy of it has its condition, as in the subgraph of a branch or a loop.
- "layout": its result's PartitionSpec on a mesh. "batch": its `Split` by the examples.
- "repeats": which of the model's own recomputations has it. "after": how many of those the backward
  pass has begun. "offloads": `save_on_cpu` made it.
- "block": which run of a block that `remat=` chose has it.
- "fills": it only sets padding. Before a softmax it says which: the "rows" or the "columns".
- "host": it runs in PyTorch. "guess": its result's shape was read from this call's values.
"""

import hashlib
import heapq
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.errors import Untraceable

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Spec(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: tuple[Any, ...]
    dtype: torch.dtype


def spec_of(value: Any) -> Any:
    """The Spec of a tensor, a list of them for a sequence, and None for anything else."""
    if isinstance(value, torch.Tensor):
        return Spec(tuple(value.shape), value.dtype)
    return [spec_of(item) for item in value] if isinstance(value, (list, tuple)) else None


# Operators of our own. Called, they compute in PyTorch what their rules compute in JAX.


def constant(value: torch.Tensor) -> torch.Tensor:
    """A few numbers written out in the model's code."""
    return value


def expect(value: torch.Tensor, expected: torch.Tensor) -> None:
    """A guard: the graph is valid only while `value` is what Python read during capture."""


def named(value: torch.Tensor, name: str, most: Any) -> None:
    """From here on a symbol stands for this number, which is at most `most` if that is given."""


def strided_read(base: torch.Tensor, layout: Sequence[int], *view: Any) -> torch.Tensor:
    """`as_strided(*view)` of a dense tensor whose strides are `layout`."""
    laid_out = torch.empty_strided(base.shape, layout, dtype=base.dtype, device=base.device)
    return laid_out.copy_(base).as_strided(*view)


def strided_write(
    base: torch.Tensor, value: torch.Tensor, layout: Sequence[int], *view: Any
) -> torch.Tensor:
    """`base` after `value` is written to the view that `strided_read` reads."""
    laid_out = torch.empty_strided(base.shape, layout, dtype=base.dtype, device=base.device)
    laid_out.copy_(base).as_strided(*view).copy_(value)
    return laid_out


def region_of(tensor: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor:
    """`tensor[indices]`, where None is a whole axis, with indices out of range clamped."""
    return tensor[clamped(indices, tensor.shape)]


def clamped(indices: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
    """The subscript that `region_of` uses."""
    return tuple(
        slice(None) if index is None else index.clamp(-size, size - 1)
        for index, size in zip(indices, shape)
    )


def barrier(values: list[Any]) -> list[Any]:
    """The same values, none of which is available before all are. XLA moves nothing across."""
    return values


def gate(values: list[Any]) -> list[Any]:
    """A `barrier` that also holds when XLA merges equal work and orders it."""
    return values


def moved(value: torch.Tensor, to_host: bool) -> torch.Tensor:
    """The same value, in the host's memory or back in the device's."""
    return value


def pullback(operator: Any, args: Any, kwargs: Any, cotangents: Any, wanted: Any) -> Any:
    """The gradients of the `wanted` tensors among an operator's arguments, from its JAX rule."""
    raise Untraceable(f"Python reads a value that depends on the gradient of {operator}")


def add_node(graph: fx.Graph, target: Any, args: Any, kwargs: Any = None, **meta: Any) -> fx.Node:
    """Append a call at the graph's insertion point."""
    name = getattr(target, "__name__", "call").partition(".")[0]
    node = graph.create_node("call_function", target, name=name)
    node.args = tuple(args)  # Set afterwards, they skip a search that takes longer than the rest.
    if kwargs:
        node.kwargs = kwargs
    node.meta.update(meta)
    return node


def add_input(graph: fx.Graph, source: Any, spec: Spec) -> fx.Node:
    """Append a placeholder at the graph's insertion point."""
    node = graph.create_node("placeholder", "input")
    node.meta.update(source=source, spec=spec)
    return node


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    """The placeholders, in the order in which the lowered function takes them."""
    return [node for node in graph.nodes if node.op == "placeholder"]


def output_node(graph: fx.Graph) -> fx.Node:
    """The last node, whose one argument is the list of results."""
    return next(iter(reversed(graph.nodes)))


def outputs_of(graph: fx.Graph) -> list[fx.Node]:
    """The results."""
    return list(output_node(graph).args[0])  # type: ignore[arg-type]


def subgraphs(node: fx.Node) -> list[fx.Graph]:
    """The graphs that a branch, a loop or a fused product holds. Their sources are positions."""
    lists = (arg if isinstance(arg, (list, tuple)) else [arg] for arg in node.args)
    return [item for items in lists for item in items if isinstance(item, fx.Graph)]


def interpret(graph: fx.Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of such a graph, computed in PyTorch."""
    given = {node: inputs[node.meta["source"]] for node in inputs_of(graph)}
    return list(fx.Interpreter(torch.nn.Module(), graph=graph).run(initial_env=given))


def is_random(graph: fx.Graph) -> bool:
    """Whether the graph needs a key."""
    return any("stream" in node.meta for node in graph.nodes)


_CHECKED = ("index", "embedding", "gather", "scatter", "nll_loss", "take")


def has_condition(node: fx.Node) -> bool:
    """Whether a node may stop the call at run time, and so counts even if nothing uses it."""
    if node.op != "call_function" or "nested" in node.meta:
        return False
    name = getattr(node.target, "__name__", "")
    checked = any(word in name for word in _CHECKED) and any(
        isinstance(spec := given.meta["spec"], Spec) and spec.dtype in (torch.int64, torch.int32)
        for given in node.all_input_nodes
    )
    checked = checked or "guess" in node.meta or "checks" in node.meta
    return checked or (not node.meta["spec"] and name != "getitem")


def ancestors(roots: Iterable[fx.Node], stop: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The roots and all that they are computed from, without looking behind `stop` nodes."""
    found: set[fx.Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if not stop(node):
                pending.extend(node.all_input_nodes)
    return found


def extract(
    graph: fx.Graph,
    outputs: Sequence[fx.Node],
    keep: Iterable[fx.Node] = (),
    cut: dict[fx.Node, Any] | None = None,
) -> fx.Graph:
    """A new graph that computes `outputs` and `keep`. `cut` gives sources to replace nodes.

    Its cost depends on the size of the result alone.
    """
    cut = cut or {}
    needed = sorted(ancestors([*outputs, *keep], cut.__contains__))
    assert all(node.graph is graph for node in needed)
    result = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    inputs: dict[Any, fx.Node] = {}  # Nodes that are cut for one source become one placeholder.
    for node in needed:
        if node in cut or node.op == "placeholder":
            source = cut[node] if node in cut else node.meta["source"]
            inputs[source] = inputs.get(source) or add_input(result, source, node.meta["spec"])
            copies[node] = inputs[source]
            copies[node].meta.update(
                {k: node.meta[k] for k in ("layout", "batch") if k in node.meta}
            )
    for node in needed:
        if node not in copies:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add_node(result, node.target, args, kwargs, **node.meta)
    result.output([copies[node] for node in outputs])
    return result


def pruned(graph: fx.Graph) -> fx.Graph:
    """A copy without the nodes and inputs that nothing needs."""
    return extract(graph, outputs_of(graph), filter(has_condition, graph.nodes))


def reordered(graph: fx.Graph, urgent: Container[fx.Node] = ()) -> fx.Graph:
    """A pruned copy in which a node waits for its inputs, and an `urgent` one for nothing else."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    ranks = {node: (node not in urgent, at, node) for at, node in enumerate(nodes)}
    waits = {node: len(node.all_input_nodes) for node in nodes}
    ready, last = sorted(ranks[node] for node in nodes if not waits[node]), output_node(graph)
    while ready:
        *_, node = heapq.heappop(ready)
        last.prepend(node)
        for user in node.users.keys() - {last}:
            waits[user] -= 1
            if not waits[user]:
                heapq.heappush(ready, ranks[user])
    return pruned(graph)


def describe(value: Any, number: Callable[[fx.Node], Any]) -> Any:
    """A hashable form of a node's arguments, equal only where they mean the same."""
    if isinstance(value, fx.Node):
        return "node", number(value)
    if isinstance(value, (list, tuple)):
        return tuple([describe(item, number) for item in value])
    if isinstance(value, dict):
        return tuple([(key, describe(item, number)) for key, item in value.items()])
    if isinstance(value, torch.Tensor):
        return repr((value.dtype, value.shape, value.tolist()))
    if isinstance(value, fx.Graph):
        return fingerprint(value)
    return repr(value)


def fingerprint(graph: fx.Graph) -> str:
    """A digest that two graphs of this process share only if they compute the same."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    lines = [
        (
            id(node.target) if node.op == "call_function" else node.op,
            describe((node.args, node.kwargs), numbers.__getitem__),
            [node.meta.get(name) for name in ("spec", "source", "stream", "host", "layout")],
        )
        for node in graph.nodes
    ]
    return hashlib.sha256(repr(lines).encode()).hexdigest()
