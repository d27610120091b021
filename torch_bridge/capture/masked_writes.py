"""The gradient of `x[mask] = values` with respect to the values, in shapes that are static.

Autograd computes it as `gradient[mask]`, whose shape depends on the mask. But the values have as
many entries as the mask selects, or else they were broadcast, and autograd sums over the entries.
"""

import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.counts import is_mask
from torch_bridge.compat import torch_private

# A write to a view hides its node in CopySlices; no other write takes a subscript with a mask.
_ASSIGNMENTS = ("IndexPutBackward0", "IndexPutImplBackward0", "torch::autograd::CopySlices")


def applies(indices: Sequence[Tensor | None]) -> bool:
    """Whether autograd is taking this subscript to differentiate an assignment under one mask."""
    node = torch_private.current_node()
    if node is None or node.name() not in _ASSIGNMENTS or sum(map(is_mask, indices)) != 1:
        return False
    # The node's own formula is C++. A hook or a recomputed forward would be on Python's stack.
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = itertools.dropwhile("__torch_dispatch__".__ne__, callers)
    return list(itertools.islice(outside, 1, 2)) == [torch_private.run_backward.__name__]


def values_gradient(gradient: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """`gradient[indices]`, followed by zeros if autograd is going to sum it."""
    node: Any = torch_private.current_node()
    source, number = node.next_functions[1]
    values = torch_private.input_metadata(source)[number].shape
    given = {place: index for place, index in enumerate(indices) if index is not None}
    place = next(place for place, index in given.items() if is_mask(index))
    mask = given[place].bool()
    shape = torch.broadcast_shapes((1,), *(i.shape for i in given.values() if not is_mask(i)))
    adjacent = max(given) - min(given) == len(given) - 1
    trailing = gradient.ndim - (len(given) - 1 + mask.ndim) - (min(given) if adjacent else 0)
    length = shape[-1]
    if length == 1 and len(values) > trailing:
        length = values[-1 - trailing]
    summed = length == 1
    points = torch.nonzero_static(mask, size=mask.numel() if summed else length, fill_value=0)
    if not summed:
        points = torch.where(mask.sum() == 1, points[:1], points)
    result = torch.ops.aten.index(gradient, [*indices[:place], *points.T, *indices[place + 1 :]])
    if not summed:
        return result
    live = torch.arange(mask.numel(), device=mask.device) < mask.sum()
    return torch.where(live.view(-1, *[1] * trailing), result, 0)
