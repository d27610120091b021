"""The 4-bit weights of PyTorch's CPU kernels, two to a byte.

The rows of a weight lie in blocks, each stored column by column. How many rows a block has, and
which two of them share a byte, depends on the processor's vector instructions.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.compat import torch_private, torch_quantized
from torch_bridge.ops.registry import decomposition


class Layout(NamedTuple):
    """In a whole block, a byte may pair the two `halves`. Otherwise it pairs neighbouring rows."""

    rows: int
    halves: bool

    def runs(self, count: int) -> Iterator[tuple[slice, "Layout"]]:
        """The whole blocks among so many rows, and the shorter one after them."""
        whole = count - count % self.rows
        if whole:
            yield slice(0, whole), self
        if whole < count:
            yield slice(whole, count), Layout(count - whole, False)


_LAYOUTS = [Layout(64, True), Layout(32, True), *(Layout(n, False) for n in (16, 32, 64))]


def packed(steps: Tensor, layout: Layout) -> Tensor:
    """[n, k] numbers from 0 to 15 as [n, k / 2] bytes."""
    count, length = steps.shape
    parts = []
    for rows, (block, halves) in layout.runs(count):
        pairs = (2, block // 2) if halves else (block // 2, 2)
        low, high = steps[rows].reshape(-1, *pairs, length).unbind(1 if halves else 2)
        parts.append((high << 4 | low).to(torch.uint8).mT.reshape(-1, length // 2))
    return torch.cat(parts)


def unpacked(data: Tensor, layout: Layout) -> Tensor:
    """The inverse of `packed`, as uint8."""
    count, length = data.shape[0], 2 * data.shape[1]
    parts = []
    for rows, (block, halves) in layout.runs(count):
        both = data[rows].reshape(-1, length, block // 2).mT
        parts.append(torch.stack([both & 15, both >> 4], 1 if halves else 2).reshape(-1, length))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@functools.cache
def own_layout() -> Layout | None:
    """The one in which PyTorch packs on this processor, if it is known."""
    with torch_private.no_dispatch_modes(), torch_private.no_function_modes():
        generator = torch.Generator().manual_seed(0)
        steps = torch.randint(16, (176, 32), generator=generator, dtype=torch.int32, device="cpu")
        theirs = torch_quantized.pack_int4(steps, 1)
        return next((x for x in _LAYOUTS if torch.equal(packed(steps, x), theirs)), None)


@decomposition("_convert_weight_to_int4pack_for_cpu")
def _pack(steps: Tensor, tiles: int) -> Any:
    layout, (count, length) = own_layout(), steps.shape
    if layout is None or not steps.numel() or count % 16 or length % 2:
        return NotImplemented
    return packed(steps, layout)


@decomposition("_weight_int4pack_mm_for_cpu")
def _product(x: Tensor, data: Tensor, group: int, scales_and_zeros: Tensor) -> Any:
    """As the kernel does, it computes in float32 whatever the dtype."""
    layout, count, length = own_layout(), data.shape[0], 2 * data.shape[1]
    fits = group in (32, 64, 128, 256) and length % group == 0 and count % 16 == 0
    fits = fits and scales_and_zeros.shape == (length // group, count, 2)
    if layout is None or not (fits and data.numel() and scales_and_zeros.dtype == x.dtype):
        return NotImplemented
    scales, zeros = scales_and_zeros.float().transpose(0, 1).split(1, 2)
    steps = unpacked(data, layout).reshape(count, -1, group).float()
    weight = ((steps - 8) * scales + zeros).reshape(count, length)
    return x.float().mm(weight.t()).to(x.dtype)
