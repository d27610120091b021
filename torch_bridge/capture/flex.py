"""Records `flex_attention` as the operators that it stands for.

Its functions are mapped over the positions, as in eager PyTorch. The pass `attention` then reads
them as a formula for the fused kernels. Long attention that has no formula becomes a loop over
blocks of queries, so that its memory is linear too.
"""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bridge.capture import flex_lists
from torch_bridge.capture.blocks import Block, resumed
from torch_bridge.capture.flex_formula import is_formula
from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.transforms import are_active
from torch_bridge.capture.values import concrete
from torch_bridge.compat import torch_higher_order, torch_private

aten = torch.ops.aten
LONG = 1024 * 1024  # Scores of one head.
_SCORES_OF_A_TURN, _FEWEST_ROWS, _MOST_ROWS = 2**22, 32, 512


def _asker() -> tuple[Any, str]:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return flex_lists.name_of(frame)


def requires_grad(interceptor: Any, tensor: Tensor) -> bool:
    """PyTorch refuses gradients on the CPU for want of a kernel, which a program does not need."""
    return tensor.requires_grad and _asker() != torch_higher_order.FLEX_DEVICE_CHECK


def is_true(interceptor: Any, tensor: Tensor) -> bool:
    """transformers asks whether no token is padding, only to leave that term out of its mask."""
    return _asker() != torch_higher_order.TRANSFORMERS_FLEX_MASK and bool(tensor)


class _Indexing(TorchFunctionMode):
    """Inside vmap a position is a 0-d tensor, whose value `x[i]` would read."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            items = torch_private.pytree.tree_leaves(args[1])
            if all(isinstance(item, (Tensor, int)) for item in items):
                device = args[0].device
                tensors = [
                    x if torch.is_tensor(x) else torch.full((), x, device=device) for x in items
                ]
                return aten.index.Tensor(args[0], tensors)
        return func(*args, **kwargs or {})


def _mapped(function: Callable[..., Tensor], places: Any, *scores: Tensor) -> Tensor:
    """A function of scores, if it takes them, and of positions, at all of these positions."""
    for axis in reversed(range(4)):
        dims = [0] * len(scores) + [0 if at == axis else None for at in range(4)]
        function = torch.vmap(function, tuple(dims))
    with _Indexing():
        return function(*scores, *places)


@dataclasses.dataclass
class _Call:
    """The methods take some queries, and their positions."""

    key: Tensor
    value: Tensor
    score_mod: Callable[..., Tensor]
    mask_mod: Callable[..., Tensor]
    scale: Any

    def places(self, query: Tensor, rows: Tensor) -> list[Tensor]:
        sizes = *query.shape[:2], self.key.shape[2]
        batch, heads, columns = (torch.arange(size, device=query.device) for size in sizes)
        return [batch, heads, rows, columns]

    def scores(self, query: Tensor, rows: Tensor) -> Tensor:
        wide, places = _wide(query), self.places(query, rows)
        scores = query.to(wide) @ _spread(self.key, query).to(wide).mT * self.scale
        scores = _mapped(self.score_mod, places, scores)
        return torch.where(_mapped(self.mask_mod, places), scores, -math.inf)

    def written(self, query: Tensor, rows: Tensor) -> list[Tensor]:
        weights = aten._safe_softmax(self.scores(query, rows), -1).to(query.dtype)
        return [weights @ _spread(self.value, query).to(query.dtype)]

    def masked(self, query: Tensor, rows: Tensor) -> list[Tensor]:
        mask = _mapped(self.mask_mod, self.places(query, rows))
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (self.key, self.value))
        options = {"scale": self.scale, "enable_gqa": bool(key.shape[1] != query.shape[1])}
        return [
            torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)
        ]

    def statistics(self, query: Tensor, rows: Tensor) -> list[Tensor]:
        """The log of each row's sum, and its largest score. Both are to the base 2."""
        scores = self.scores(query, rows)
        peak = scores.detach().amax(-1)
        empty = peak == -math.inf
        total = scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)
        return [total / math.log(2), peak / math.log(2)]

    def survey(self, recorder: Recorder, query: Tensor, rows: Tensor) -> tuple[bool, bool]:
        """Whether the scores stay as they are, and whether the pass will find a formula."""
        same = []

        def score_mod(score: Tensor, *place: Tensor) -> Tensor:
            same.append((result := self.score_mod(score, *place)) is score)
            return result

        block, sizes = Block(recorder), (*query.shape[:3], self.key.shape[2])
        blank = torch.zeros(sizes, dtype=_wide(query), device=query.device)
        scores = None if are_active() else recorder.node(blank)
        with block.recording():
            places = self.places(query, rows)
            changed, mask = _mapped(score_mod, places, blank), _mapped(self.mask_mod, places)
        if scores is None:
            return False, True
        is_plain = same[0] and recorder.node(blank) is scores and mask.dtype == torch.bool
        trains = torch.is_grad_enabled() and (query.requires_grad or self.key.requires_grad)
        nodes = scores, recorder.node(changed), recorder.node(mask)
        has_formula = is_formula(block.nodes, *nodes, trains, changed.requires_grad)
        return is_plain and not block.guesses, has_formula


def _wide(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


def _spread(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values for each head and example of the queries."""
    batch, heads = query.shape[:2]
    return x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _in_blocks(method: Any, query: Tensor, keys: Any) -> list[Tensor]:
    """A method's results, from a loop. The last block is filled with repeats of the last query."""
    batch, heads, length, _ = query.shape
    fitting = _SCORES_OF_A_TURN // max(math.prod(map(concrete, (batch, heads, keys))), 1)
    height = min(max(1 << fitting.bit_length() >> 1, _FEWEST_ROWS), _MOST_ROWS)
    count = (length + height - 1) // height
    rows = torch.arange(count * height, device=query.device).clamp(max=length - 1)
    blocks = query.index_select(2, rows).unflatten(2, (count, height)).movedim(2, 0)
    stacks = torch.ops.higher_order.map_impl(method, [blocks, rows.view(count, height)], ())
    return [stack.movedim(0, 2).flatten(2, 3).narrow(2, 0, length) for stack in stacks]


def attention(
    interceptor: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any,
    scale: Any, options: Any, of_scores: Any = (), of_mask: Any = (),
) -> tuple[Tensor, ...]:  # fmt: skip
    """The result and the `statistics`, which are empty unless they are asked for."""
    recorder, device = interceptor.tracer.recorder, query.device.type
    with resumed(interceptor), contextlib.ExitStack() as stack:
        if torch.is_autocast_enabled(device):
            narrow = torch.get_autocast_dtype(device)
            query, key, value = (x.to(narrow) if x.itemsize < 8 else x for x in (query, key, value))
            stack.enter_context(torch_private.no_autocast())
        rows = torch.arange(query.shape[2], device=query.device)
        call = _Call(
            key, value, lambda *given: score_mod(*given, *of_scores),
            lambda *given: block_mask[-1](*given, *of_mask), scale,
        )  # fmt: skip
        places = call.places(query, rows)
        call.mask_mod = flex_lists.mask_of(recorder, block_mask, call.mask_mod, places, _mapped)
        is_plain, has_formula = call.survey(recorder, query, rows)
        is_long = concrete(query.shape[2]) * concrete(key.shape[2]) >= LONG and not are_active()
        is_long = is_long and (recorder.pads or type(query.shape[2]) is int)
        is_plain = is_plain and query.dtype == key.dtype == value.dtype
        if is_long and not has_formula:
            (result,) = _in_blocks(call.written, query, key.shape[2])
        else:
            (result,) = (call.masked if is_plain else call.written)(query, rows)
        statistics = [query.new_empty(0)] * 2
        if options.get("OUTPUT_LOGSUMEXP", True) or options.get("OUTPUT_MAX"):
            with Block(recorder).recording():  # Without checks, so that it is dropped if unused.
                if is_long:
                    statistics = _in_blocks(call.statistics, query, key.shape[2])
                else:
                    statistics = call.statistics(query, rows)
        return _laid_out_like(result, query), statistics[0], statistics[1].detach()


def _laid_out_like(result: Tensor, query: Tensor) -> Tensor:
    """Eager gives the query's order of axes in memory, and a model's `view` may count on that."""
    order = [*sorted(range(3), key=lambda axis: -concrete(query.stride(axis))), 3]
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
