"""Matrix products, attention and recurrent layers. Both factors are zeroed: 0 times NaN is NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_bridge.ops.grouped import grouped_mm_transposed
from torch_bridge.ops.recurrent import first_steps
from torch_bridge.passes.live_rows import is_worth_it
from torch_bridge.passes.padding.bounds import Unmaskable, is_symbolic, plain
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import WHOLE, Masked, masks
from torch_bridge.passes.padding.values import Padded

aten = torch.ops.aten
_map = torch.fx.node.map_aggregate


def _factors(p: Builder, left: Padded, right: Padded) -> tuple[Tensor, Tensor]:
    is_layer = p.skips_rows and left.ndim == right.ndim == 2 and not left.varies(1)
    if is_layer and is_worth_it(left.tensor.shape[0], right.tensor.numel(), left.dtype):
        return p.filled(left, 0, [0]), right.tensor  # The pass `live_rows` takes the mask from it.
    return p.filled(left, 0, [-1]), p.filled(right, 0, [max(right.ndim - 2, 0)])


@masks("mm.default", "bmm.default", "mv", "dot", along=())
def _product(p: Builder, left: Padded, right: Padded) -> Tensor:
    return p.node.target(*_factors(p, left, right))


@masks("addmm.default", "baddbmm.default", "addmv", along=())
def _scaled_sum(p: Builder, bias: Padded, left: Padded, right: Padded, **scales: Any) -> Tensor:
    if any(map(is_symbolic, scales.values())):
        raise Unmaskable(*scales.values())
    return p.node.target(bias.tensor, *_factors(p, left, right), **scales)


def _zeroed(p: Builder, arguments: Any) -> Any:
    return _map(arguments, lambda x: p.filled(x, 0) if isinstance(x, Padded) else x)


@masks("scaled_dot_product_attention", along=[-2, -1], table=WHOLE)
def _attention(p: Builder, operator: Any, *args: Any, **options: Any) -> Any:
    """Padding keys are hidden by the mask, in a form that the fused kernels read as a formula."""
    query, key, value, mask, dropout, causal = args
    factor = None
    if options["scale"] is None and query.varies(-1):
        factor = p.size(query.shape[-1]).double().rsqrt()
        query, options = Padded(query.tensor * factor, query.axes), options | {"scale": 1.0}
    if options["enable_gqa"] and any(x.varies(-3) for x in (query, key, value)):
        raise Unmaskable(*(x.shape[-3] for x in (query, key, value)))
    p.require_same(query.axes[-1:], key.axes[-1:])
    p.require_same(key.axes[-2:-1], value.axes[-2:-1])
    front = -3 if options["enable_gqa"] else -2
    for x in (key, value):
        p.require_same(query.axes[:front], x.axes[:front], or_one=True)
    if mask is not None:
        p.require_same(mask.axes, (*query.axes[:-1], key.axes[-2]), or_one=True)
        mask = mask.tensor if mask.dtype == torch.bool else p.filled(mask, 0)
    sees_no_padding = causal and plain(key.shape[-2] - query.shape[-2]) == 0
    if key.varies(-2) and not sees_no_padding:
        hidden = p.padding(key.axes[-2]).reshape(1, -1)
        if mask is None or mask.dtype == torch.bool:
            mask = ~hidden if mask is None else mask & ~hidden
        else:
            mask = mask.masked_fill(hidden, -math.inf)
    operands = (*_zeroed(p, (query, key, value)), mask, dropout, causal)
    return Masked(operator, operands, options, factor)


@masks("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input", along=(), table=WHOLE)
def _recurrent(p: Builder, operator: Any, x: Padded, *args: Any) -> Any:
    """A step in the padding keeps the state, in either direction."""
    time, zeroed = int(args[-1]), _zeroed(p, (x, *args))
    for state in args[0] if isinstance(args[0], list) else args[:1]:
        p.require_same([state.axes[1]], [x.axes[1 - time]])
    if x.varies(2):
        raise Unmaskable(x.shape[2])
    if not x.varies(time):
        return Masked(operator, zeroed)
    if not p.decide(x.shape[time] > 0):
        raise Unmaskable
    name = operator.overloadpacket.__name__
    return Masked(first_steps, (*zeroed, name, ~p.padding(x.axes[time])))


@masks("_grouped_mm", grouped_mm_transposed, table=WHOLE)
def _grouped(p: Builder, operator: Any, left: Padded, right: Padded, ends: Any, *args: Any) -> Any:
    """Rows after the last group take no part."""
    if left.ndim != 2 or ends.varies(0) or right.ndim != 3 or right.varies(0, 1, 2):
        raise Unmaskable
    return Masked(operator, (p.filled(left, 0), right, ends, *args))


@masks("ctc_loss.Tensor", table=WHOLE)
def _ctc_loss(p: Builder, operator: Any, scores: Padded, labels: Padded, *args: Any) -> Any:
    """It reads no further than the lengths that it is given."""
    if scores.ndim != 3 or scores.varies(1, 2):
        raise Unmaskable(*scores.shape[1:])
    if labels.ndim != 2 and labels.varies(0):
        raise Unmaskable(*labels.shape)
    if any(x.varies(0) for x in (labels, *args[:2]) if x.ndim == 2 or x is not labels):
        raise Unmaskable
    for lengths, size in zip(args, (scores.shape[0], labels.shape[-1])):
        aten._assert_async(
            (lengths.tensor <= p.size(size)).all(), "ctc_loss: a length is too large"
        )
    return Masked(operator, (p.filled(scores, 0), labels, *args))
