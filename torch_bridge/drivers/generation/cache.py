"""A cache of fixed size on the device, which stands in for one of transformers'."""

import inspect
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from transformers import cache_utils as caches

from torch_bridge.drivers.generation.forward import Pairs, cached_forward
from torch_bridge.drivers.generation.room import Room
from torch_bridge.drivers.generation.shapes import Shapes
from torch_bridge.drivers.generation.stand_in import Run
from torch_bridge.errors import BridgeIndexError
from torch_bridge.signature.arguments import Donated
from torch_bridge.signature.template import converted
from torch_bridge.state.convert import copy_to_torch, host_view
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.signals import give_way, held

_KINDS = {
    caches.DynamicLayer: "full",
    caches.StaticLayer: "full",
    caches.DynamicSlidingWindowLayer: "sliding",
    caches.StaticSlidingWindowLayer: "sliding",
    caches.DummyLayer: "none",
}
_WINDOW_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask"
# Attention reads the whole cache, so a far-off max_length gets its room in stages.
_LEAST_GROWTH = 512


def _halves(cache: Any) -> tuple[Any, Any]:
    if type(cache) is caches.EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def holds_only_attention(cache: Any) -> bool:
    """Whether a cache is just keys and values for each token."""
    return all(
        type(half) in (caches.DynamicCache, caches.StaticCache)
        and all(type(layer) in _KINDS for layer in half.layers)
        for half in _halves(cache)
        if half is not None
    )


def masks_its_window(model: Any, cache: Any, length: int) -> bool:
    """Whether the model's masks hide all that its cache drops, within so many tokens.

    A config's `sliding_window` makes the cache slide, even in a model that knows of no window.
    """
    layers = _halves(cache)[0].layers
    windows = [x.get_max_length() for x in layers if _KINDS[type(x)] == "sliding"]
    if length <= min(windows, default=length):
        return True
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(hasattr(inspect.getmodule(kind), name) for kind in kinds for name in _WINDOW_MASKS)


class FixedCache(caches.Cache):
    """Takes over the contents of `original`, and runs the model's forward on them.

    To transformers' loops it is a cache that grows, so they pass plain masks.
    """

    is_compileable = False
    is_croppable = True

    def __init__(self, run: Run, path: str, original: Any, expected: int) -> None:
        self._run, self._path, self._original, self._expected = run, path, original, expected
        model = run.core.model.get_submodule(path)
        self.shapes = Shapes(model, run.core.placement)
        own, cross = _halves(original)
        self._layers = own.layers or caches.DynamicCache(config=model.config).layers
        self._kinds = tuple(_KINDS[type(layer)] for layer in self._layers)
        self.length = self.capacity = int(own.get_seq_length())
        self._planned = self._prompt_end = 0
        self._sliding = Room(0, self.length)
        self._window = _window_of(model) if "sliding" in self._kinds else None
        self._rows: torch.Tensor | None = None  # For a padded batch, the row that each repeats.
        self.has_run = False
        self.prefilled: Any = None  # The prompt's outputs, while no loop has gone on from them.
        self.all_logits = False  # Whether the caller reads logits before the last position's.
        self.forgets = False  # For use_cache=False, where each call starts from nothing.
        self.stored = tuple(self._take(layer, self.length) for layer in self._layers)
        self._cross: Pairs | None = None
        if cross is not None:
            count = int(cross.get_seq_length())
            self._cross = tuple(self._take(layer, count) for layer in cross.layers if count)
        sizes = [lay.max_cache_len for lay in self._layers if type(lay) is caches.StaticLayer]
        self._limit = min(sizes, default=None)

    def _take(self, layer: Any, length: int) -> tuple[Any, ...]:
        if not length or layer.keys is None:
            return ()
        # A sliding layer has dropped the tokens that are outside its window.
        room = (0, 0, max(length - layer.keys.shape[-2], 0), 0)
        pair = [F.pad(t[..., :length, :], room) for t in (layer.keys, layer.values)]
        with held, program_mode():
            return tuple(map(self._run.core.placement.argument, pair))

    def pad_batch(self, batch: int, inputs: dict[str, Any]) -> None:
        """From now on the programs get one of few batch sizes, if the inputs allow that."""
        rows = self.shapes.rows(batch)
        if rows > batch and self.shapes.is_plain(inputs):
            self._rows = torch.arange(rows).clamp(max=batch - 1)
            if any(self.stored):
                self.reorder_cache(self._rows)

    def with_padding(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor with a row for each sequence, as the programs have it."""
        rows = self._rows
        return tensor if rows is None or len(tensor) == 1 else tensor[rows.to(tensor.device)]

    def without_padding(self, array: Any) -> Any:
        """The reverse."""
        return array if self._rows is None else array[: int(self._rows[-1]) + 1]

    def give_back(self, device: torch.device) -> Any:
        """The original cache, with what it would hold by now."""
        own, cross = _halves(self._original)
        self._original.reset()
        for half, pairs, end in ((own, self.stored, self.length), (cross, self._cross, None)):
            for number, pair in enumerate(pairs or ()):
                if pair:
                    slides = half is own and self._kinds[number] == "sliding"
                    dropped = 0, 0, self._sliding.first * slides, 0
                    tensors = (self.without_padding(copy_to_torch(a, device)) for a in pair)
                    half.update(*(F.pad(t, dropped)[..., :end, :] for t in tensors), number)
                    if half is cross:
                        self._original.is_updated[number] = True
        return self._original

    def room(self, inputs: dict[str, Any]) -> int | None:
        """How many tokens fit, counted from the first of `inputs`, if there is a limit."""
        rooms = [] if self._limit is None else [self._limit - self.length]
        if self.shapes.positions is not None:
            positions, first = inputs.get(self.shapes.names.positions), self.length
            if positions is not None:
                first = int(positions.max()) + 1 - self.shapes.tokens(inputs).shape[1]
            rooms.append(self.shapes.positions - first)
        return min(rooms, default=None)

    def overflow(self, count: int) -> BridgeIndexError:
        """The error for `count` more tokens than there is room for."""
        if self._limit is not None and self.length + count > self._limit:
            return BridgeIndexError(
                f"generation needs more than the cache's {self._limit} positions. "
                "Pass a cache with a larger max_cache_len, or lower max_new_tokens"
            )
        return BridgeIndexError(
            f"generation needs more than the model's {self.shapes.positions} positions. "
            "Shorten the prompt, or lower max_new_tokens"
        )

    @property
    def free(self) -> int:
        """How many more tokens fit without `reserve`."""
        return min(self.capacity, sum(self._sliding)) - self.length

    def reserve(self, count: int, inputs: dict[str, Any]) -> None:
        """Make room for `count` more tokens. The first ones get no more than they need."""
        needed = self.length + count
        if not any(self.stored):
            self.capacity, self._sliding = needed, Room(0, needed)
            return
        if needed > self._planned:
            least = max(needed, self._prompt_end)
            wanted = min(self._expected, least + max(least, _LEAST_GROWTH))
            self._planned = self.shapes.capacity(least, max(wanted, self._run.least_capacity))
        capacity = max(self._planned, self.capacity)
        full = sliding = Room(0, capacity)
        if self._window and (self._sliding.first or self.shapes.is_plain(inputs)):
            sliding = self._sliding.for_window(self._window, self.length, count, capacity)
        moves = {"full": (Room(0, self.capacity), full), "sliding": (self._sliding, sliding)}
        with held, program_mode():
            for layer, kind in enumerate(self._kinds):  # One by one, to free the old arrays.
                if self.stored[layer] and (old := moves[kind][0]) != (new := moves[kind][1]):
                    pair = tuple(old.moved(array, new, capacity) for array in self.stored[layer])
                    self.stored = (*self.stored[:layer], pair, *self.stored[layer + 1 :])
            self.capacity, self._sliding = capacity, sliding

    def arguments(self, inputs: dict[str, Any], length: int) -> dict[str, Any]:
        """Those of `cached_forward`, for `inputs` after `length` tokens."""
        count = self.shapes.tokens(inputs).shape[1]
        inputs = {name: value for name, value in inputs.items() if name != "cache"}
        inputs |= {"use_cache": True, "return_dict": True}
        kept = inputs.get("logits_to_keep", 0 if self.all_logits else 1)
        selects = isinstance(kept, int) and 0 < kept < count
        inputs = converted(inputs, torch.Tensor, self.with_padding)
        inputs = self.shapes.for_cache(inputs, length, self.capacity)
        first, size = self._sliding
        return {
            "path": self._path,
            "kinds": self._kinds,
            "capacity": self.capacity,
            "window": (np.array(first, np.int64), size) if first or size < self.capacity else None,
            "stored": Donated(self.stored),
            "cross": self._cross,
            "length": np.array(length, np.int64) if any(self.stored) else 0,
            "keep": np.arange(count, dtype=np.int64)[-kept:] if selects else None,
            "tokens": self.shapes.tokens_name(inputs),
            "inputs": converted(inputs, torch.Tensor, host_view),
        }

    def forward(self, inputs: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        """Run the model, and keep the new tokens. Gives the output's class and JAX arrays."""
        count, room = self.shapes.tokens(inputs).shape[1], self.room(inputs)
        if room is not None and count > room:
            raise self.overflow(count)
        if self.all_logits or self.forgets:
            return self._forward(inputs)
        self._prompt_end = self.length + count
        *chunks, last = self.shapes.chunks(inputs, self.length)
        for chunk in chunks:
            self._forward(chunk)
            give_way()
        return self._forward(last)

    def _forward(self, inputs: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        count = self.shapes.tokens(inputs).shape[1]
        size = self.shapes.padded_length(inputs, self.length)
        if self.all_logits and self.length:
            size = None
        self.reserve(count if size is None or any(self.stored) else size, inputs)
        arguments = self.arguments(inputs, self.length)
        padding = {} if size is None else self.shapes.padding(arguments["inputs"], size)
        (kind, fields), stored, cross = self._run.call(cached_forward, (), arguments, padding)
        self.has_run = True
        for name in fields.keys() & {"attentions", "decoder_attentions"}:
            fields[name] = tuple(
                weights[..., self._first_visible(layer) : self.length + count]
                for weights, layer in zip(fields[name], self._layers)
            )
        if not self.forgets:
            self.stored, self._cross, self.length = (
                stored,
                cross or self._cross,
                self.length + count,
            )
        return kind, fields

    def _first_visible(self, layer: Any) -> int:
        return max(self.length - getattr(layer, "sliding_window", self.length + 1) + 1, 0)

    # What transformers' loops ask of a cache.

    def __len__(self) -> int:
        return len(self._kinds)

    def __repr__(self) -> str:
        return f"FixedCache(length={self.length}, capacity={self.capacity})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The number of cached tokens."""
        return self.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Give each beam the cache of the one that it continues."""
        with held, program_mode():
            self.stored, self._cross = _rows((self.stored, self._cross), host_view(beam_idx).copy())

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens. Their places are masked until they are written again."""
        self.length -= abs(int(tokens_to_remove))

    def activate_past_recording(self, **_: Any) -> None:
        """Nothing is ever dropped, so any token can be cropped."""


def _window_of(model: Any) -> int | None:
    """The longest sliding window, if the model takes masks that were made for it beforehand."""
    config = model.config.get_text_config(decoder=True)
    takes_masks = getattr(model, "_can_compile_fullgraph", False) and not config.is_encoder_decoder
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    if not (takes_masks and takes_positions) or getattr(config, "attention_chunk_size", None):
        return None
    return getattr(config, "sliding_window", None)


@jax.jit
def _rows(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)
