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
from transformers.masking_utils import create_masks_for_generate

SLIDING = "sliding_attention"
Pairs = tuple[tuple[Any, ...], ...]  # For each layer its keys and values, or () if it has none.


class _Layer(StaticLayer):
    """Has `length` tokens in its first places. A sliding window is left to the mask."""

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


class _Cache(Cache):
    """Its layers' lengths are for the masks, and leave out what a sliding window has dropped."""

    def __init__(self, layers: list[Any], length: Any) -> None:
        super().__init__(layers=layers)
        self._dropped = [getattr(layer, "cumulative_length", length) - length for layer in layers]

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return super().get_seq_length(layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return super().get_seq_length(layer_idx) - self._dropped[layer_idx]


def _masks(model: Any, cache: Cache, tokens: Any, mask: Any, first: Any, size: int) -> Any:
    """The model's own masks. Those of sliding windows are made as if `first` were position 0."""
    create = getattr(model, "create_masks_for_generate", create_masks_for_generate)
    like = torch.empty(*tokens.shape[:2], 0, dtype=model.dtype, device=tokens.device)
    places = (torch.arange(size, device=mask.device) + first).clamp(max=mask.shape[1] - 1)
    whole, moved = (
        create(config=model.config, inputs_embeds=like, attention_mask=x, cache=cache)
        for x in (mask, mask[:, places])
    )
    return whole | {SLIDING: moved[SLIDING]} if isinstance(whole, dict) else moved


def _pairs(cache: Any) -> Pairs:
    return tuple(() if lay.keys is None else (lay.keys, lay.values) for lay in cache.layers)


def cached_forward(
    model: Any, *, path: str, kinds: tuple[str, ...], capacity: int, window: Any, stored: Pairs,
    cross: Pairs | None, length: Any, keep: Any, tokens: str, inputs: dict[str, Any],
) -> tuple[Any, Pairs, Pairs | None]:  # fmt: skip
    """The outputs with logits at the positions `keep`, the new cache, and a new cross cache.

    `window` has the first token and the size of the sliding layers, if those are not the others'.
    """
    model, count = model.get_submodule(path), inputs[tokens].shape[1]
    rooms = dict.fromkeys(("full", "sliding"), (length, count, capacity))
    if window is not None:
        rooms["sliding"] = length - window[0], count, window[1]
    layers = [
        DummyLayer() if kind == "none" else _Layer(pair, *rooms[kind], kind == "sliding")
        for kind, pair in zip(kinds, stored)
    ]
    cache = own = Cache(layers=layers) if window is None else _Cache(layers, length)
    if window is not None:
        masks = _masks(model, cache, inputs[tokens], inputs["attention_mask"], *window)
        inputs = inputs | {"attention_mask": masks}
    if cross is not None:
        cache = EncoderDecoderCache(own, DynamicCache([p or (None, None) for p in cross] or None))
    selects = keep is not None and "logits_to_keep" in inputs
    more = {"logits_to_keep": keep} if selects else {}
    outputs = model(**inputs | more | {"cache": cache, "return_dict": True})
    fields = {k: v for k, v in outputs.items() if k not in ("cache", "encoder_last_hidden_state")}
    if keep is not None and not selects:
        fields["logits"] = fields["logits"].index_select(1, keep)
    made = _pairs(cache.cross_attention_cache) if cross == () else None
    return (type(outputs), fields), _pairs(own), made
