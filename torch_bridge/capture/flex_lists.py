"""A `BlockMask`'s lists of blocks, which eager PyTorch ignores and `torch.compile` obeys.

Those from `create_block_mask` only repeat what `mask_mod` says, so a program leaves them out.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.transforms import innermost
from torch_bridge.compat import torch_higher_order, torch_private
from torch_bridge.ir.graph import Spec, ancestors
from torch_bridge.ir.schemas import tensors_in

_ONE_BLOCK = 2**30  # The size of a block where no mask was given.
_STEPS_TO_THE_MASK = 10


def name_of(frame: FrameType) -> tuple[Any, str]:
    """The module and the name of a frame's function."""
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _is_compiled() -> bool:
    """Whether the model has asked for torch.compile, around `flex_attention` or any caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and name_of(frame)[0] != f"{__package__}.trace":
        if name_of(frame) == torch_higher_order.COMPILED:
            caller = frame.f_back and name_of(frame.f_back)[0]
            if not str(caller).startswith((torch_higher_order.FLEX, "torch._higher_order_ops")):
                return True
        frame = frame.f_back
    return False


def _tiled_mask(counts: fx.Node) -> fx.Node | None:
    """The whole mask that `create_block_mask` has counted the blocks of, if it ran in this call."""
    node: Any = counts
    for _ in range(_STEPS_TO_THE_MASK):
        if not isinstance(spec := node.meta["spec"], Spec) or not node.all_input_nodes:
            break
        if spec.dtype == torch.bool and len(spec.shape) >= 6:
            return node
        node = node.all_input_nodes[0]
    return None


def _is_given(node: Any) -> bool:
    while node.target is torch.ops.aten._to_copy.default or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node.op == "placeholder"


def _table(counts: Tensor, lists: Tensor, places: Any, columns: Any) -> Tensor:
    """Which blocks are listed, as [batch, heads, rows, columns]."""
    used = torch.arange(lists.shape[-1], device=lists.device) < counts[..., None]
    table = lists.new_zeros((*lists.shape[:-1], columns + 1), dtype=torch.bool)
    table = table.scatter(-1, torch.where(used, lists, columns).long(), True)[..., :columns]
    return table.expand(places[0].shape[0], places[1].shape[0], *table.shape[-2:])


def mask_of(
    recorder: Recorder, block_mask: Any, mask_mod: Any, places: Any, mapped: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """The mask that the call has in PyTorch. `mapped(mask_mod, places)` evaluates one."""
    counts, lists, full_counts, full_lists = block_mask[2:6]
    height, width, original = block_mask[-3:]
    nodes = recorder.nodes(list(map(innermost, tensors_in(block_mask))))
    if tiled := _tiled_mask(nodes[0]):
        late = ancestors(nodes, lambda node: node < tiled)
        for node in (node for node in late if tiled < node):
            node.meta["nested"] = True  # Its indices are right, and a check would keep it alive.
        return mask_mod
    if min(height, width) >= _ONE_BLOCK or not _is_compiled():
        return mask_mod
    columns = (places[3].shape[0] + width - 1) // width
    partial = _table(counts, lists, places, columns)
    full = (
        partial & False if full_lists is None else _table(full_counts, full_lists, places, columns)
    )

    def obeying(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        block = batch, head, row // height, column // width
        return full[block] | (partial[block] & mask_mod(batch, head, row, column))

    if not _is_given(nodes[0]) or getattr(original, "__name__", "") == "noop_mask":
        return obeying
    corners = [*places[:2], _ends(places[2], height), _ends(places[3], width)]
    torch_private.assert_async(
        (mapped(obeying, corners) == mapped(mask_mod, corners)).all(),
        "the blocks that a BlockMask lists are not those of its mask_mod. Make it with "
        "create_block_mask, or build it inside forward",
    )
    return mask_mod


def _ends(positions: Tensor, size: int) -> Tensor:
    """The first and the last position of each block."""
    first = positions[::size]
    return torch.cat([first, (first + size - 1).clamp(max=positions.shape[0] - 1)])
