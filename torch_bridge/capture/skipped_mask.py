"""transformers leaves a causal mask out if no token is padding, except while it is traced.

Without a mask, a layer goes by its own `is_causal`. So in eager PyTorch a model that is configured
as bidirectional looks ahead on such a batch, and a capture has to do the same.
"""

import traceback
from typing import Any

from torch import Tensor, nn


def _looks_ahead(maker: Any) -> bool:
    """Of the model that has called `create_causal_mask`, whose frame this is."""
    config = maker.f_locals.get("config")
    if getattr(config, "use_bidirectional_attention", None) not in (True, "all"):
        return False
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(maker))
    layers = next((caller.modules() for caller in callers if isinstance(caller, nn.Module)), ())
    own = (layer for layer in layers if getattr(layer, "config", None) is config)
    return {layer.is_causal for layer in own if hasattr(layer, "is_causal")} == {False}


def as_in_eager(frame: Any, mask: Tensor) -> Tensor:
    """Call this for each result of `Tensor.expand`, with which `sdpa_mask` ends."""
    if frame.f_code.co_qualname != "sdpa_mask" or not _looks_ahead(frame.f_back):
        return mask
    own = frame.f_locals
    padding, window, length = own["padding_mask"], own["local_size"], own["kv_length"]
    if padding is None or not own["allow_is_causal_skip"] or own["q_length"] != length:
        return mask
    return mask if window is not None and length >= window else mask | padding.all()
