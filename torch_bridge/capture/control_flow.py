"""Records torch.cond and torch.while_loop as nodes that hold graphs.

Their functions are traced in line, like any code, and the nodes that they add are then copied to a
graph of their own. Where one program cannot serve every value, the predicate is read in Python
instead, under a guard, as it is for a plain `if` or `while`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from torch_bridge.capture.backward import leaves_under
from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.compat import torch_private
from torch_bridge.compat.torch_private import pytree
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import add_input, add_node, ancestors, has_condition, spec_of
from torch_bridge.ir.schemas import map_tensors
from torch_bridge.ops.branching import branch, loop

FUNCTIONS = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def call(interceptor: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Record a function of FUNCTIONS that the `Interceptor` saw, and return its traced results."""
    handler = _cond if function is FUNCTIONS[0] else _while_loop
    return handler(interceptor, interceptor.tracer, *args)


@dataclasses.dataclass
class _Block:
    """The nodes that a branch or a loop's body added."""

    recorder: Recorder
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    checks: list[fx.Node] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        recorder = self.recorder
        last = next(iter(reversed(recorder.graph.nodes)))
        yield
        torch.clear_autocast_cache()
        node = last.next
        while node.op != "root":
            if node.op != "placeholder":
                self.nodes.append(node)
                self.checks += [node] if has_condition(node) else []
                node.meta["nested"] = True
            node = node.next

    def has(self, *marks: str) -> bool:
        return any(node.meta.get(mark) is not None for node in self.nodes for mark in marks)

    def graph(
        self, outputs: list[fx.Node], state: Sequence[fx.Node] = ()
    ) -> tuple[fx.Graph, list[fx.Node]]:
        """A graph from `state` and the outer nodes that the block reads, and those outer nodes."""
        inner = set(self.nodes)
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


@contextlib.contextmanager
def _without_writes(tracer: Tracer) -> Iterator[None]:
    """Refuse a write to a tensor from before the block, which would happen unconditionally."""
    alive = (tensor for made in tracer.recorder.made if (tensor := made()) is not None)
    writes = {(cell := alias_of(tensor).cell): len(cell.regions) for tensor in alive}
    yield
    cells = {*writes, *tracer.inputs.cells.values()}
    if any(len(cell.regions) != writes.get(cell, 0) for cell in cells):
        raise Untraceable(
            "a function of torch.cond or torch.while_loop changes a tensor in place that it did "
            "not make. Return the new value instead"
        )


class _Cut(TorchFunctionMode):
    """Gives branches new leaves for the outer tensors, so that autograd stops at their edge."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._inputs, self._first = tracer.inputs, torch_private.next_node_number()
        self.outer: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self._swaps: dict[int, Tensor] = {}

    def swap(self, tensor: Tensor) -> Tensor:
        with torch_private.no_function_modes():
            tensor = self._inputs.stand_in(tensor)
            node = tensor.grad_fn
            inner = node is not None and torch_private.node_number(node)() >= self._first
            if inner or not tensor.requires_grad:
                return tensor
            if id(tensor) not in self._swaps:
                leaf = tensor.detach().requires_grad_()
                self._swaps[id(tensor)] = self._swaps[id(leaf)] = leaf
                self.outer.append(tensor)
                self.leaves.append(leaf)
            return self._swaps[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map_tensors(self.swap, args), **map_tensors(self.swap, kwargs or {}))

    def is_closed(self, outputs: list[Tensor]) -> bool:
        """Not so if an autograd.Function, which is no torch function, took an outer tensor."""
        found, own = leaves_under(outputs, self._first), set(map(id, self.leaves))
        return found is not None and all(id(leaf.variable) in own for leaf in found)


def _emit(tracer: Tracer, operator: Any, args: Any, like: Any, blocks: list[_Block]) -> Any:
    recorder = tracer.recorder
    recorder.here = recorder.origin()
    with tracer.paused(), torch_private.no_function_modes():
        blanks = tuple(recorder.blank_like(torch.empty_like(tensor)) for tensor in like)
    # Inner nodes keep their own streams. This one tells the program that it needs a key.
    meta = {"stream": recorder.stream()} if any(b.has("stream") for b in blocks) else {}
    return recorder.bind(blanks, recorder.emit(operator, args, {}, spec_of(blanks), **meta))


def _emit_branch(tracer: Tracer, which: fx.Node, blocks: Any, results: Any) -> Any:
    pairs = [block.graph(tracer.recorder.nodes(own)) for block, own in zip(blocks, results)]
    return _emit(tracer, branch, (which, *map(list, zip(*pairs))), results[0], blocks)


class _Cond(torch.autograd.Function):
    """The gradient is another branch, in which each side computes its forward pass again."""

    @staticmethod
    def forward(ctx: Any, traced: Any, *outer: Tensor) -> Any:
        ctx.traced = tracer, which, blocks, results, _ = traced
        outputs = _emit_branch(tracer, which, blocks, results)
        constant = [not (no.requires_grad or yes.requires_grad) for no, yes in zip(*results)]
        ctx.mark_non_differentiable(*(output for output, c in zip(outputs, constant) if c))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        tracer, which, forward_blocks, results, leaves = ctx.traced
        blocks = [_Block(tracer.recorder, list(block.nodes)) for block in forward_blocks]
        gradients = []
        for block, outputs in zip(blocks, results):
            pairs = [pair for pair in zip(outputs, cotangents) if pair[0].requires_grad]
            with block.recording():
                found: Any = [None] * len(leaves)
                if pairs:
                    found = torch_private.run_backward(
                        *zip(*pairs), True, False, tuple(leaves),
                        allow_unreachable=True, accumulate_grad=False,
                    )  # fmt: skip
                gradients.append(
                    [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found)]
                )
        return None, *_emit_branch(tracer, which, blocks, gradients)


def _cond(interceptor: Any, tracer: Tracer, which: Any, yes: Any, no: Any, operands: Any) -> Any:
    recorder = tracer.recorder
    if isinstance(which, Tensor) and recorder.node(which).meta["varies"]:
        cut, blocks = _Cut(tracer), [_Block(recorder), _Block(recorder)]
        results, layouts = [], []
        for function, block in zip((no, yes), blocks):
            with block.recording(), _without_writes(tracer):
                with interceptor, cut:
                    returned = function(*pytree.tree_map_only(Tensor, cut.swap, operands))
                leaves, layout = pytree.tree_flatten(returned)
                results.append([cut.swap(leaf) for leaf in leaves if isinstance(leaf, Tensor)])
                layouts.append((layout, [spec_of(leaf) or repr(leaf) for leaf in leaves]))
        static = layouts[0] == layouts[1] and not any(b.has("guess", "host") for b in blocks)
        if static and cut.is_closed(results[0] + results[1]):
            traced = tracer, recorder.node(which), blocks, results, cut.leaves
            outputs = iter(_Cond.apply(traced, *cut.outer))
            return pytree.tree_map_only(Tensor, lambda _: next(outputs), returned)
    with interceptor:
        return (yes if which else no)(*operands)


def _while_loop(
    interceptor: Any, tracer: Tracer, test: Callable[..., Any], body: Callable[..., Any],
    state: Sequence[Any], extra: Sequence[Any],
) -> Any:  # fmt: skip
    recorder = tracer.recorder
    with interceptor:
        go = test(*state, *extra)
    if all(isinstance(item, Tensor) for item in (go, *state)):
        carried, block = [tensor.clone() for tensor in state], _Block(recorder)
        slots = recorder.nodes(carried)
        for slot in slots:
            slot.meta["varies"] = True
        with block.recording(), _without_writes(tracer):
            with interceptor:
                after = pytree.tree_leaves(body(*carried, *extra))
                after = [test(*after, *extra), *after]
            after = map_tensors(tracer.inputs.stand_in, after)
        # JAX's loop has no gradient, and would draw the same random numbers on every turn.
        fixed = spec_of(after) == spec_of([go, *state]) and not block.has("guess", "host", "stream")
        if fixed and not any(tensor.requires_grad for tensor in (*carried, *after)):
            graph, constants = block.graph(recorder.nodes(after), slots)
            args = recorder.node(go), graph, recorder.nodes(list(state)), constants
            return _emit(tracer, loop, args, state, [block])
    with interceptor:
        state = map_tensors(torch.clone, state)
        while go:
            state = pytree.tree_leaves(body(*state, *extra))
            go = test(*state, *extra)
    return tuple(state)
