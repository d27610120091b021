"""What generation may assume of a transformers model, and how it pads that model's inputs."""

import functools
import inspect
import itertools
from typing import Any, NamedTuple

import torch

from torch_bridge.compat.torch_private import GLOBAL_HOOKS, HOOKS
from torch_bridge.drivers.calling.calls import Padding
from torch_bridge.drivers.generation.room import capacity_for
from torch_bridge.ir.sizes import bucket
from torch_bridge.state.placement import Placement

SHORTEST_PROMPT = 32
CHUNK = 512  # The most tokens of a prompt that are read at once.
_NARROWEST_ENCODING = 128
_ROW_STEP = 16
_SHORT_DECODER_PROMPT = 8  # A start token and a few task tokens: the same from call to call.
_STRETCHING_ROPES = ("dynamic", "linear", "yarn")


class Names(NamedTuple):
    """The names of the decoder's inputs."""

    tokens: str
    mask: str
    positions: str


def has_fixed_cache_support(model: Any) -> bool:
    """Whether the model builds its masks in a way that allows for unused room in its cache."""
    flags = ("_can_compile_fullgraph", "_supports_attention_backend")
    return any(getattr(model, flag, False) for flag in flags)


def wants_details(inputs: dict[str, Any]) -> bool:
    """Whether the outputs will have more than logits for each position."""
    return any(value is True and name.startswith("output_") for name, value in inputs.items())


class Shapes:
    """The conventions and limits of one model."""

    def __init__(self, model: Any, placement: Placement) -> None:
        self._model, self._shards = model, placement.batch_shards
        self.has_encoder = model.config.is_encoder_decoder
        prefix = "decoder_" if self.has_encoder else ""
        self.names = Names(*(prefix + n for n in ("input_ids", "attention_mask", "position_ids")))
        self._takes_mask = self.names.mask in inspect.signature(model.forward).parameters
        self._encodes_text = self.has_encoder and model.main_input_name == "input_ids"
        config = model.config.get_text_config(decoder=True)
        rope = getattr(config, "rope_parameters", None) or {}
        stretches = isinstance(rope, dict) and rope.get("rope_type") in _STRETCHING_ROPES
        limits = (
            getattr(config, n, None) for n in ("max_target_positions", "max_position_embeddings")
        )
        limit = next((n for n in limits if isinstance(n, int) and n > 0), None)
        self.positions: int | None = None if stretches else limit
        ropes = [rope, *rope.values()] if isinstance(rope, dict) else []
        kinds = {one.get("rope_type") for one in ropes if isinstance(one, dict)}
        self._looks_ahead = bool(kinds & {"dynamic", "longrope"}) or _is_bidirectional(config)
        self._per_token = {self.names.tokens: 1, self.names.positions: -1}
        if not self.has_encoder:
            self._per_token |= {"inputs_embeds": 1, "token_type_ids": -1}

    def _within(self, needed: int, size: int) -> int:
        return min(size, self.positions) if self.positions and needed <= self.positions else size

    def capacity(self, needed: int, wanted: int = 0) -> int:
        """A size for `wanted` positions, at least `needed`, within the model's if it can."""
        return self._within(needed, capacity_for(max(needed, wanted)))

    @functools.cached_property
    def _may_recut(self) -> bool:
        """Whether nobody would notice more rows, or a prompt in parts. A hook would."""
        own = (getattr(module, name) for module in self._model.modules() for name in HOOKS)
        is_hooked = any(GLOBAL_HOOKS.values()) or any(own)
        return self._takes_mask and not self.has_encoder and not is_hooked

    def is_plain(self, inputs: dict[str, Any]) -> bool:
        """Whether the inputs are rows of tokens, of which only the last logits are wanted."""
        positions = inputs.get(self.names.positions)
        return (
            self.is_text_only(inputs)
            and not wants_details(inputs)
            and inputs.get("token_type_ids") is None
            and inputs.get("logits_to_keep", 1) == 1
            and (positions is None or positions.ndim == 2)
        )

    def rows(self, batch: int) -> int:
        """The size to which a plain batch is padded."""
        shards = 1 if batch % self._shards else self._shards
        each = batch // shards
        padded = shards * min(bucket(each), -(-each // _ROW_STEP) * _ROW_STEP)
        return padded if padded == batch or self._may_recut else batch

    def splits(self, count: int) -> bool:
        """Whether a plain prompt is read in chunks."""
        return count > CHUNK and not self._looks_ahead and self._may_recut

    def chunks(self, inputs: dict[str, Any], length: int) -> list[dict[str, Any]]:
        """The inputs in parts, after `length` tokens. Only the first part is not a whole chunk."""
        count, parts = self.tokens(inputs).shape[1], []
        if not (self.splits(count) and self.is_plain(inputs)):
            return [inputs]
        for start, stop in itertools.pairwise(
            [0, *range(count % CHUNK or CHUNK, count + 1, CHUNK)]
        ):
            spans = dict.fromkeys(self._per_token, slice(start, stop))
            spans[self.names.mask] = slice(length + stop)
            cut = {n: inputs[n][:, span] for n, span in spans.items() if inputs.get(n) is not None}
            parts.append(inputs | cut)
        return parts

    def prompt_lengths(self, longest: int) -> list[int]:
        """One for each program that reads a prompt, in sequences of at most `longest` tokens."""
        lengths = [1, 2]
        while not self.splits(lengths[-1]):
            lengths.append(bucket(lengths[-1], SHORTEST_PROMPT) + 1)
            if lengths[-1] > longest - (not self.has_encoder):
                return lengths[:-1]
        return lengths

    def tokens_name(self, inputs: dict[str, Any]) -> str:
        """Which input has the new tokens or their embeddings."""
        return "inputs_embeds" if inputs.get(self.names.tokens) is None else self.names.tokens

    def tokens(self, inputs: dict[str, Any]) -> torch.Tensor:
        """That input."""
        return inputs[self.tokens_name(inputs)]

    def is_text_only(self, inputs: dict[str, Any]) -> bool:
        """Whether we know what each of the inputs means for each token."""
        known = {*self._per_token, self.names.mask, "attention_mask", "encoder_outputs", "cache"}
        plain = (bool, int, float, str, type(None))
        return all(name in known or isinstance(value, plain) for name, value in inputs.items())

    def padded_length(self, inputs: dict[str, Any], length: int) -> int | None:
        """The bucket for the tokens that follow `length` cached ones, if they get one."""
        count = self.tokens(inputs).shape[1]
        short = count <= (_SHORT_DECODER_PROMPT if self.has_encoder and not length else 1)
        if short or not self._takes_mask or wants_details(inputs) or not self.is_text_only(inputs):
            return None
        size = bucket(count, SHORTEST_PROMPT)
        return size if self.positions is None else max(count, min(size, self.positions - length))

    def for_cache(self, inputs: dict[str, Any], length: int, capacity: int) -> dict[str, Any]:
        """Inputs whose masks hide the unused room of a cache that has `length` tokens so far."""
        tokens, inputs = self.tokens(inputs), dict(inputs)
        if self._takes_mask:
            _extend_mask(inputs, self.names.mask, tokens, length + tokens.shape[1], capacity)
        encoded: Any = inputs.get("encoder_outputs")
        plain = isinstance(encoded, dict) and list(encoded) == ["last_hidden_state"]
        if self._encodes_text and plain and not wants_details(inputs):
            states = encoded["last_hidden_state"]
            width = bucket(states.shape[1], _NARROWEST_ENCODING)
            _extend_mask(inputs, "attention_mask", states, states.shape[1], width)
            inputs["encoder_outputs"] = type(encoded)(last_hidden_state=_extended(states, width))
        return dict(sorted(inputs.items()))

    def padding(self, inputs: dict[str, Any], size: int) -> Padding:
        """The axes along which inputs have one entry for each token, with room for `size`."""
        given = ((inputs.get(name), axis) for name, axis in self._per_token.items())
        return {id(array): (axis, size) for array, axis in given if array is not None}

    def encoder_padding(self, inputs: dict[str, Any]) -> Padding | None:
        """The same for the encoder's inputs, or None if they are not plain text."""
        tensors = {name for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        if tensors - {"attention_mask"} != {"input_ids"}:
            return None
        count = inputs["input_ids"].shape[1]
        size = self._within(count, bucket(count, SHORTEST_PROMPT))
        return {id(inputs[name]): (-1, size) for name in tensors}


def _is_bidirectional(config: Any) -> bool:
    both_ways = getattr(config, "use_bidirectional_attention", False)
    return bool(both_ways) or not getattr(config, "is_causal", True)


def _extended(tensor: torch.Tensor, size: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, size - tensor.shape[1]))


def _extend_mask(inputs: dict[str, Any], name: str, like: Any, length: int, size: int) -> None:
    mask = inputs.get(name)
    if mask is None:
        mask = torch.ones(len(like), length, dtype=torch.long, device=like.device)
    if mask.shape != (len(like), length):
        raise ValueError(
            f"{name} has the shape {tuple(mask.shape)}, where the tokens have {(len(like), length)}"
        )
    inputs[name] = _extended(mask, size)
