"""torch's higher-order operators, and `torch.cond` among them as a node that holds two graphs.

Where one program cannot serve every value, the predicate is read in Python instead, under a guard,
as it is for a plain `if` or `while`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.capture import flex, loops
from torch_bridge.capture.blocks import Block, Cut, emit, gradients, resumed
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.transforms import are_active
from torch_bridge.compat import torch_private
from torch_bridge.compat.torch_private import pytree
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import spec_of
from torch_bridge.ir.schemas import tensors_in
from torch_bridge.ops.branching import branch


def call(interceptor: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Record a function of FUNCTIONS that the `Interceptor` saw, and return its traced results."""
    return FUNCTIONS[function](interceptor, *args, **kwargs)


def _emit_branch(tracer: Tracer, which: fx.Node, blocks: Any, results: Any) -> Any:
    recorder = tracer.recorder
    pairs = [block.graph(recorder.nodes(own)) for block, own in zip(blocks, results)]
    with tracer.paused(), torch_private.no_function_modes():
        blanks = [recorder.blank_like(torch.empty_like(tensor)) for tensor in results[0]]
    return emit(recorder, branch, (which, *map(list, zip(*pairs))), blanks, blocks)


class _Cond(torch.autograd.Function):
    """The gradient is another branch, in which each side computes its forward pass again."""

    @staticmethod
    def forward(ctx: Any, traced: Any, *outer: Tensor) -> Any:
        ctx.traced = tracer, which, blocks, results, _ = traced
        outputs = _emit_branch(tracer, which, blocks, results)
        ctx.where = tracer.recorder.here["where"]
        constant = [not (no.requires_grad or yes.requires_grad) for no, yes in zip(*results)]
        ctx.mark_non_differentiable(*(output for output, c in zip(outputs, constant) if c))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise Untraceable(f"create_graph=True reaches the torch.cond at {ctx.where}")
        tracer, which, forward_blocks, results, leaves = ctx.traced
        blocks = [block.continued() for block in forward_blocks]
        found = [gradients(b, outputs, cotangents, leaves) for b, outputs in zip(blocks, results)]
        return None, *_emit_branch(tracer, which, blocks, found)


def _cond(interceptor: Any, which: Any, yes: Any, no: Any, operands: Any) -> Any:
    recorder = interceptor.tracer.recorder
    is_open = isinstance(which, Tensor) and not are_active()
    if is_open and recorder.node(which).meta["varies"]:
        cut, blocks = Cut(interceptor), [Block(recorder), Block(recorder)]
        sides = [cut.trace(block, side, *operands) for side, block in zip((no, yes), blocks)]
        forms = [(layout, [spec_of(x) or repr(x) for x in leaves]) for leaves, layout in sides]
        results = [tensors_in(leaves) for leaves, _ in sides]
        if forms[0] == forms[1] and cut.serves(blocks, results[0] + results[1]):
            traced = interceptor.tracer, recorder.node(which), blocks, results, cut.leaves
            outputs = iter(_Cond.apply(traced, *cut.outer))
            leaves, layout = sides[1]
            leaves = [next(outputs) if isinstance(x, Tensor) else x for x in leaves]
            return pytree.tree_unflatten(leaves, layout)
    with resumed(interceptor):
        return (yes if which else no)(*operands)


_operators: Any = torch.ops.higher_order
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    _operators.cond: _cond,
    _operators.while_loop: loops.while_loop,
    _operators.scan: loops.scan,
    _operators.map_impl: loops.map_rows,
    _operators.associative_scan: loops.associative_scan,
    _operators.flex_attention: flex.attention,
    Tensor.__bool__: flex.is_true,
    Tensor.requires_grad.__get__: flex.requires_grad,  # type: ignore[attr-defined]
}
