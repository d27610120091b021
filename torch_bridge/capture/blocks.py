"""Traces the function of a branch or a loop in line, and copies its nodes to a graph."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from torch_bridge.capture.backward import leaves_under
from torch_bridge.capture.containment import saved_tensor_hooks_lifted
from torch_bridge.capture.picks import Picks
from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.transforms import innermost
from torch_bridge.compat import torch_private, torch_transforms
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import add_input, add_node, ancestors, has_condition, named, spec_of
from torch_bridge.ir.schemas import map_tensors
from torch_bridge.ops.branching import slot

_open: contextvars.ContextVar["Cut | None"] = contextvars.ContextVar("cut", default=None)


@dataclasses.dataclass
class Block:
    """The nodes that a branch or a loop's body added."""

    recorder: Recorder
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    checks: list[fx.Node] = dataclasses.field(default_factory=list)
    guesses: bool = False  # Whether Python has read a value in it.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """What is recorded inside belongs to the block."""
        recorder = self.recorder
        last, known = next(iter(reversed(recorder.graph.nodes))), len(recorder.guesses)
        torch.clear_autocast_cache()
        yield
        torch.clear_autocast_cache()
        del recorder.guesses[known:]  # Such a block is given up.
        node = last.next
        while node.op != "root":
            if node.target is named:
                raise Untraceable("a size in a branch or a loop depends on values")
            if node.op != "placeholder":
                self.nodes.append(node)
                self.checks += [node] if has_condition(node) else []
                self.guesses |= "guess" in node.meta
                node.meta["nested"] = True
            node = node.next

    def continued(self) -> "Block":
        """A block for the backward pass, which computes again what it needs of this one."""
        return Block(self.recorder, list(self.nodes))

    def has(self, mark: str) -> bool:
        """Whether a node has this mark."""
        return any(node.meta.get(mark) is not None for node in self.nodes)

    def graph(
        self, outputs: list[fx.Node], state: Sequence[fx.Node] = ()
    ) -> tuple[fx.Graph, list[fx.Node]]:
        """A graph from `state` and the outer nodes that the block reads, and those outer nodes."""
        inner = set(self.nodes) - set(state)
        needed = ancestors([*outputs, *self.checks], lambda node: node not in inner)
        outer = sorted(needed - inner - set(state))
        graph = fx.Graph()
        inputs = enumerate([*state, *outer])
        copies = {node: add_input(graph, at, node.meta["spec"]) for at, node in inputs}
        for node in sorted(needed & inner):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            meta = {name: value for name, value in node.meta.items() if name != "nested"}
            copies[node] = add_node(graph, node.target, args, kwargs, **meta)
        graph.output([copies[node] for node in outputs])
        return graph, outer


class Cut(TorchFunctionMode):
    """Gives blocks new leaves for the outer tensors, so that autograd stops at their edge."""

    def __init__(self, interceptor: Any) -> None:
        super().__init__()
        self._interceptor, self.tracer = interceptor, interceptor.tracer
        self._first, self._around = torch_private.next_node_number(), _open.get()
        self.outer: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self._swaps: dict[int, Tensor] = {}
        self._picks = Picks(self.tracer.recorder)

    def slots(self, tensors: Sequence[Tensor], differentiable: Sequence[bool]) -> list[Tensor]:
        """Leaves for what changes from turn to turn. These tensors are their first values."""
        made = [slot_for(self.tracer.recorder, tensor) for tensor in tensors]
        for tensor, wanted in zip(made, differentiable):
            self._swaps[id(tensor)] = tensor.requires_grad_(wanted)
        return made

    def swap(self, tensor: Tensor) -> Tensor:
        """The tensor that the block uses in the place of this one."""
        if id(tensor) in self._swaps:
            return self._swaps[id(tensor)]
        with torch_private.no_function_modes():
            tensor = (self._around.swap if self._around else self.tracer.inputs.stand_in)(tensor)
            self._picks.note_use(innermost(tensor))
            node = tensor.grad_fn
            inner = node is not None and torch_private.node_number(node)() >= self._first
            if inner or not tensor.requires_grad or torch_transforms.is_wrapper(tensor):
                return tensor
            if id(tensor) not in self._swaps:
                with torch_transforms.no_transforms():
                    leaf = tensor.detach().requires_grad_()
                self._swaps[id(tensor)] = self._swaps[id(leaf)] = leaf
                self.outer.append(tensor)
                self.leaves.append(leaf)
            return self._swaps[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self.swap, (args, kwargs or {}))
        return self._picks.call(func, args, kwargs)

    def trace(self, block: Block, function: Any, *args: Any) -> tuple[list[Any], Any]:
        """Record a call into a block. Gives the leaves of its result, and their layout."""
        token = _open.set(self)
        try:
            with block.recording(), _without_writes(self.tracer), saved_tensor_hooks_lifted():
                with resumed(self._interceptor):
                    returned = function(*map_tensors(self.swap, args))
                leaves, layout = torch_private.pytree.tree_flatten(returned)
                leaves = map_tensors(self.swap, leaves)
                self.tracer.recorder.nodes(leaves)  # A view of what was written is read anew.
        finally:
            _open.reset(token)
        return leaves, layout

    def serves(self, blocks: Sequence[Block], outputs: Sequence[Tensor]) -> bool:
        """Whether the blocks hold for all values, and their gradients stop at our leaves.

        They do not stop there if an autograd.Function, which is no torch function, took an outer
        tensor.
        """
        if self._picks.differ() or any(block.guesses or block.has("host") for block in blocks):
            return False
        found, own = leaves_under(outputs, self._first), set(map(id, self._swaps.values()))
        return found is not None and all(id(leaf.variable) in own for leaf in found)


@contextlib.contextmanager
def resumed(interceptor: Any) -> Iterator[None]:
    """For the model's code, inside a function that the modes have seen and so are off in."""
    with interceptor, _open.get() or contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _without_writes(tracer: Tracer) -> Iterator[None]:
    """Refuse a write to a tensor from before the block, which would happen just once."""
    alive = (tensor for made in tracer.recorder.made if (tensor := made()) is not None)
    writes = {(cell := alias_of(tensor).cell): len(cell.regions) for tensor in alive}
    yield
    cells = {*writes, *tracer.inputs.cells.values()}
    if any(len(cell.regions) != writes.get(cell, 0) for cell in cells):
        raise Untraceable(
            f"the function of the branch or loop at {tracer.recorder.origin()['where']} changes a "
            "tensor in place that it did not make. Return the new value instead"
        )


def slot_for(recorder: Recorder, first: Tensor) -> Tensor:
    """A tensor that stands for an input of a loop's body."""
    recorder.here = recorder.origin()
    node = recorder.emit(slot, (recorder.node(first),), {}, spec_of(first))
    node.meta["varies"] = True
    return recorder.bind(recorder.blank(first.shape, None, first.dtype, first.device), node)


def emit(recorder: Recorder, operator: Any, args: Any, blanks: Any, blocks: list[Block]) -> Any:
    """Record an operator that holds the graphs of these blocks, and bind the blanks to it."""
    recorder.here = recorder.origin()
    meta: dict[str, Any] = {"checks": True} if any(block.checks for block in blocks) else {}
    if any(block.has("stream") for block in blocks):
        # Inner nodes keep their own streams. This one tells the program that it needs a key.
        with torch_private.no_function_modes():
            meta["stream"] = recorder.stream()
    return recorder.bind(tuple(blanks), recorder.emit(operator, args, {}, spec_of(blanks), **meta))


def blank_for(recorder: Recorder, like: Tensor, *front: Any) -> Tensor:
    """An unbound tensor like this one, with more axes in front."""
    return recorder.blank((*front, *like.shape), None, like.dtype, like.device)


def zeros_for(like: Tensor) -> Tensor:
    """Zeros whose node does not read the tensor, which may be inside a block."""
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def gradients(
    block: Block, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor]
) -> list[Tensor]:
    """Record autograd's backward pass into a block. What it does not reach gets zeros."""
    pairs = [pair for pair in zip(outputs, cotangents) if pair[0].requires_grad]
    found: Any = [None] * len(leaves)
    with block.recording():
        if pairs and leaves:
            found = torch_private.run_backward(
                *zip(*pairs), True, torch.is_grad_enabled(), tuple(leaves),
                allow_unreachable=True, accumulate_grad=False,
            )  # fmt: skip
        found = [zeros_for(leaf) if one is None else one for leaf, one in zip(leaves, found)]
        block.recorder.nodes(found)
    if block.guesses:
        raise Untraceable("the backward pass of a branch or a loop depends on a tensor's value")
    block.checks.clear()  # The forward pass has had these indices.
    return found
