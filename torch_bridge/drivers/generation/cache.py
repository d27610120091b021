"""A cache of fixed size on the device, which stands in for one of transformers'."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import cache_utils as caches

from torch_bridge.drivers.generation.forward import Pairs, cached_forward
from torch_bridge.drivers.generation.shapes import SMALLEST_CACHE, Shapes
from torch_bridge.drivers.generation.stand_in import Run
from torch_bridge.errors import BridgeIndexError
from torch_bridge.signature.arguments import Donated
from torch_bridge.signature.template import converted
from torch_bridge.state.convert import copy_to_torch, host_view
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.signals import held

_KINDS = {
    caches.DynamicLayer: "full",
    caches.StaticLayer: "full",
    caches.DynamicSlidingWindowLayer: "sliding",
    caches.StaticSlidingWindowLayer: "sliding",
    caches.DummyLayer: "none",
}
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


class FixedCache(caches.Cache):
    """Takes over the contents of `original`, and runs the model's forward on them.

    To transformers' loops it is a cache that grows, so they pass plain masks.
    """

    is_compileable = False
    is_croppable = True

    def __init__(self, run: Run, path: str, original: Any, expected: int) -> None:
        self._run, self._path, self._original, self._expected = run, path, original, expected
        model = run.core.model.get_submodule(path)
        self.shapes = Shapes(model)
        own, cross = _halves(original)
        self._layers = own.layers or caches.DynamicCache(config=model.config).layers
        self._kinds = tuple(_KINDS[type(layer)] for layer in self._layers)
        self.length = self.capacity = int(own.get_seq_length())
        self._planned = 0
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
        pair = [
            torch.nn.functional.pad(t[..., :length, :], room) for t in (layer.keys, layer.values)
        ]
        with held, program_mode():
            return tuple(map(self._run.core.placement.argument, pair))

    def give_back(self, device: torch.device) -> Any:
        """The original cache, with what it would hold by now."""
        own, cross = _halves(self._original)
        self._original.reset()
        for half, pairs, end in ((own, self.stored, self.length), (cross, self._cross, None)):
            for number, pair in enumerate(pairs or ()):
                if pair:
                    half.update(*(copy_to_torch(a, device)[..., :end, :] for a in pair), number)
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

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens. The first ones get no more than they need."""
        needed = self.length + count
        if not any(self.stored):
            self.capacity = needed
            return
        if needed > self._planned:
            wanted = min(self._expected, needed + max(needed, _LEAST_GROWTH))
            self._planned = max(self.shapes.size(needed, SMALLEST_CACHE, wanted), self.capacity)
        if self._planned > self.capacity:
            extend = _extended if self._run.lowered is None else _extended_blanks
            with held, program_mode():
                self.stored = extend(self.stored, self._planned - self.capacity)
            self.capacity = self._planned

    def arguments(self, inputs: dict[str, Any], length: int) -> dict[str, Any]:
        """Those of `cached_forward`, for `inputs` after `length` tokens."""
        count = self.shapes.tokens(inputs).shape[1]
        inputs = {name: value for name, value in inputs.items() if name != "cache"}
        inputs |= {"use_cache": True, "return_dict": True}
        kept = inputs.get("logits_to_keep", 0 if self.all_logits else 1)
        selects = isinstance(kept, int) and 0 < kept < count
        inputs = self.shapes.for_cache(inputs, length, self.capacity)
        return {
            "path": self._path,
            "kinds": self._kinds,
            "capacity": self.capacity,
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
        size = self.shapes.padded_length(inputs, self.length)
        if self.all_logits and self.length:
            size = None
        self.reserve(count if size is None or any(self.stored) else size)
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


@jax.jit
def _rows(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


@jax.jit(static_argnums=1)
def _extended(arrays: Any, extra: int) -> Any:
    return jax.tree.map(
        lambda a: jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, extra), (0, 0)]), arrays
    )


def _extended_blanks(blanks: Any, extra: int) -> Any:
    return jax.tree.map(
        lambda t: t[..., :1, :].expand(*t.shape[:-2], t.shape[-2] + extra, -1), blanks
    )
