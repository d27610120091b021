"""Gives long attention to the fused operator, with its mask as a formula, forward and backward."""

import dataclasses
import math
import operator
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import pruned, pullback
from torch_bridge.kernels.dropout import is_hashed
from torch_bridge.kernels.formula import COLUMN, ROW, SCORES, cast, make, number
from torch_bridge.ops.fused_attention import fused_attention
from torch_bridge.ops.registry import REPLACED
from torch_bridge.passes.editing import Editor, calls, dtype, shape
from torch_bridge.passes.masks import Opaque, Reader, leaf, scoring_and_leaves
from torch_bridge.passes.written_attention import SOFTMAXES, fuse_written
from torch_bridge.targets import PORTABLE, Kernel, Target

aten = torch.ops.aten
_WHOLE = aten.scaled_dot_product_attention.default
# Capture sees these in the place of the whole operator in TorchScript, or if called by name.
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_FEWEST_ROWS = 64  # With fewer, as in decoding, the scores take no more room than the keys.
_MOST_SCORES = 2**28  # In all heads. More are worth a kernel for their memory alone.


@dataclasses.dataclass(frozen=True)
class _Call:
    """A call of PyTorch's attention."""

    arrays: tuple[Any, ...]  # Query, key and value.
    mask: Any
    dropout: float
    causal: bool
    scale: float | None

    @property
    def scores(self) -> tuple[int, ...]:
        query, key, value = map(shape, self.arrays)
        front = torch.broadcast_shapes(query[:-3], key[:-3], value[:-3])
        heads = max(sizes[-3:-2] for sizes in (query, key, value))
        return (*front, *heads, query[-2], key[-2])


def _call_of(node: fx.Node) -> _Call | None:
    """The attention that a node computes, or computes the gradient of."""
    args: Any = node.args
    if node.target is pullback and args[0] is _WHOLE and _WHOLE not in REPLACED:
        return _Call(tuple(args[1][:3]), *args[1][3:], args[2]["scale"])  # type: ignore[call-arg]
    if calls(node, _WHOLE):
        return _Call(args[:3], *args[3:], node.kwargs["scale"])  # type: ignore[call-arg,arg-type]
    if calls(node, _FLASH, _FLASH_BACKWARD) and _FLASH not in REPLACED:
        arrays = args[:3] if node.target is _FLASH else args[1:4]
        return _Call(arrays, node.kwargs["attn_mask"], *args[-2:], node.kwargs["scale"])  # type: ignore[call-arg,arg-type]
    return None


def _pays(target: Target, scores: tuple[Any, ...], of: torch.dtype) -> bool:
    if len(scores) < 2 or not all(type(size) is int and size > 0 for size in scores):
        return False
    if Kernel.PALLAS in target.kernels:
        return True
    long = PORTABLE.long_attention if Kernel.BLOCKED_ATTENTION in target.kernels else math.inf
    if Kernel.TILED_ATTENTION in target.kernels:
        # A kernel's float32 products are slower than XLA's, so it has more to make up for.
        long = min(long, target.long_attention * (1 if of.itemsize == 2 else 16))
        long = 0 if math.prod(scores) >= _MOST_SCORES else long
    return min(scores[-2:]) >= _FEWEST_ROWS and math.prod(scores[-2:]) >= long


def long_attentions(graph: fx.Graph, target: Target) -> list[fx.Node]:
    """The calls, gradients and softmaxes that are worth a kernel."""
    found = []
    for node in graph.nodes:
        if calls(node, *SOFTMAXES):
            if _pays(target, shape(node), torch.bfloat16):
                found.append(node)
        elif call := _call_of(node):
            sizes = [size for x in call.arrays for size in shape(x)]
            if (
                all(type(size) is int and size > 0 for size in sizes)
                and _pays(target, call.scores, dtype(call.arrays[0]))
                and (not call.dropout or is_hashed(call.scores, 1 - call.dropout))
            ):
                found.append(node)
    return found


def fuse_attention(graph: fx.Graph, weights: Any, target: Target) -> fx.Graph:
    """Fuses long attention, whether it is PyTorch's or written as product, softmax and product."""
    if not (nodes := long_attentions(graph, target)):
        return graph
    learned = {n.args[1][3] for n in nodes if n.target is pullback and 3 in n.args[4]}  # type: ignore[index,operator]
    known: dict[Any, Any] = {}  # Layers share a mask, and so its leaves.
    for node in nodes:
        if (call := _call_of(node)) is None:
            fuse_written(node, lambda scores, of: _pays(target, scores, of))
            continue
        query, key, _ = call.arrays
        form = dataclasses.replace(call, arrays=(query.meta["spec"], shape(key)))
        if form not in known:
            try:
                known[form] = _scoring(node, call, call.mask not in learned)
            except Opaque:
                known[form] = _scoring(node, call, False)
        scoring, leaves = known[form]
        _replace(node, (*call.arrays, leaves, scoring))
    return pruned(graph)


def _scoring(node: fx.Node, call: _Call, reads_mask: bool) -> Any:
    query = call.arrays[0]
    wide = "float64" if dtype(query) == torch.float64 else "float32"
    scale = 1 / math.sqrt(shape(query)[-1]) if call.scale is None else float(call.scale)
    formula, hidden = make("mul", wide, SCORES, number(scale, wide)), number(-math.inf, wide)
    if call.mask is not None:
        mask = Reader(node).term(call.mask) if reads_mask else leaf(call.mask)
        if mask.dtype == "bool":
            formula = make("where", wide, mask, formula, hidden)
        else:
            formula = make("add", wide, formula, cast(mask, wide))
    if call.causal:
        formula = make("where", wide, make("le", "bool", COLUMN, ROW), formula, hidden)
    return scoring_and_leaves(formula, call.scores, keep=1.0 - call.dropout)


def _replace(node: Any, args: tuple[Any, ...]) -> None:
    if node.target is pullback:
        node.args = (fused_attention, args, {}, *node.args[3:])
    elif node.target is _FLASH_BACKWARD:
        node.args = (fused_attention, args, {}, [node.args[0]], [0, 1, 2])
        node.target, node.kwargs = pullback, {}
    elif node.target is _WHOLE:
        node.target, node.args, node.kwargs = fused_attention, args, {}
    else:  # Its second result serves only the gradient.
        fused = Editor(node).add(fused_attention, node.meta["spec"][0], *args)
        for user in list(node.users):
            if user.target is operator.getitem and user.args[1] == 0:
                user.replace_all_uses_with(fused)
