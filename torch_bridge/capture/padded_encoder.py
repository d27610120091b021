"""`nn.TransformerEncoder` in inference: its nested-tensor path leaves zeros at padded positions.

A capture takes the ordinary path, and writes those zeros wherever eager PyTorch would.
"""

import threading
from types import FrameType
from typing import Any

import torch

_FORWARD = torch.nn.TransformerEncoder.forward.__code__


def follow_nested_path(frame: FrameType) -> None:
    """Call this for each caller of `Tensor.dim`. The encoder asks only if it may use that path."""
    if frame.f_code is not _FORWARD:
        return
    names = ("self", "src", "mask", "src_key_padding_mask")
    encoder, source, mask, padding = map(frame.f_locals.__getitem__, names)
    if padding is None or mask is not None or source.ndim != 3 or torch.is_autocast_enabled():
        return
    operands = (source, *encoder.layers[0].parameters())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return
    padded = padding.bool()
    if getattr(encoder, "mask_check", True):  # Only padding on the right counts.
        padded = padded & (padded[:, 1:] >= padded[:, :-1]).all()
    last, thread = encoder.layers[-1], threading.get_ident()
    remaining = sum(layer is last for layer in encoder.layers)

    def write_zeros(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor | None:
        nonlocal remaining
        remaining -= threading.get_ident() == thread
        if remaining:
            return None
        handle.remove()
        return output.masked_fill(padded[..., None], 0)

    handle = last.register_forward_hook(write_zeros)
