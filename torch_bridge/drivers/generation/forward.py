"""The function that is captured for prefill and for decoding: the model's forward, on a cache."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import (
    Cache,
    DummyLayer,
    DynamicCache,
    EncoderDecoderCache,
    StaticLayer,
)

Pairs = tuple[tuple[Any, ...], ...]  # For each layer its keys and values, or () if it has none.


class _Layer(StaticLayer):
    """Keeps token `n` at place `n`. A sliding window is left to the model's mask."""

    def __init__(self, pair: Any, length: Any, count: int, capacity: int, sliding: bool) -> None:
        self._count = count
        self.keys: Any
        self.values: Any
        self.keys, self.values = pair or (None, None)
        self.is_initialized, self.is_sliding = bool(pair), sliding
        self.cumulative_length, self.max_cache_len = length, capacity

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        count = key_states.shape[-2]
        if self.is_initialized:
            places = torch.arange(count, device=key_states.device) + self.cumulative_length
            self.keys = self.keys.index_copy(-2, places, key_states)
            self.values = self.values.index_copy(-2, places, value_states)
        elif count == self._count:
            room = (0, 0, 0, self.max_cache_len - count)
            self.keys, self.values = (F.pad(new, room) for new in (key_states, value_states))
            self.is_initialized = True
        else:
            raise ValueError("the model caches something other than one entry for each token")
        self.cumulative_length = self.cumulative_length + count
        return self.keys, self.values


def _pairs(cache: Any) -> Pairs:
    return tuple(() if lay.keys is None else (lay.keys, lay.values) for lay in cache.layers)


def cached_forward(
    model: Any, *, path: str, kinds: tuple[str, ...], capacity: int, stored: Pairs,
    cross: Pairs | None, length: Any, keep: Any, tokens: str, inputs: dict[str, Any],
) -> tuple[Any, Pairs, Pairs | None]:  # fmt: skip
    """The outputs with logits at the positions `keep`, the new cache, and a new cross cache."""
    count = inputs[tokens].shape[1]
    layers = [
        DummyLayer() if kind == "none" else _Layer(pair, length, count, capacity, kind == "sliding")
        for kind, pair in zip(kinds, stored)
    ]
    cache = own = Cache(layers=layers)
    if cross is not None:
        cache = EncoderDecoderCache(own, DynamicCache([p or (None, None) for p in cross] or None))
    selects = keep is not None and "logits_to_keep" in inputs
    more = {"logits_to_keep": keep} if selects else {}
    outputs = model.get_submodule(path)(**inputs | more | {"cache": cache, "return_dict": True})
    fields = {k: v for k, v in outputs.items() if k not in ("cache", "encoder_last_hidden_state")}
    if keep is not None and not selects:
        fields["logits"] = fields["logits"].index_select(1, keep)
    made = _pairs(cache.cross_attention_cache) if cross == () else None
    return (type(outputs), fields), _pairs(own), made
