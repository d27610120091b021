"""The function that is captured for a batched step: the model's forward, with paged attention."""

import copy
import inspect
import operator
import types
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig

from torch_bridge.compat import torch_private, transformers_private
from torch_bridge.compat.transformers_batching import PagedCache
from torch_bridge.errors import Untraceable
from torch_bridge.ops.paged import paged_attention

_ATTENTION = "torch_bridge_paged"
_OF_THE_MODEL = ("position_ids", "cache_position")  # Tensors that attention gets and ignores.


class Heads(NamedTuple):
    """What one attention keeps for a token."""

    layer: int
    heads: int
    key_features: int
    value_features: int
    dtype: torch.dtype
    window: int | None  # As the model tells its attention.


class Home(NamedTuple):
    """Where one attention keeps it: for block `n` of a table, in page `n * stride + offset`."""

    table: int
    array: int
    stride: int
    offset: int


class _Visit(PagedCache):
    """The cache that the model is given, for which transformers makes no masks.

    Keys and values are stored when attention gets them, whatever the model does to them before.
    """

    def __init__(self, homes: Any, stored: Any, tables: Any, first: Any, count: Any) -> None:
        self._homes, self._tables, self._extent = homes, tables, (first, count)
        self.stored = list(stored)
        self.seen: list[Heads] = []
        self.waiting: int | None = None  # The layer whose keys no attention has got yet.

    def update(self, key: Any, value: Any, layer_idx: int, *_: Any, **kwargs: Any) -> Any:
        self.require_attended()
        self.waiting = layer_idx
        return key, value

    def get_seq_length(self, *_: Any, **kwargs: Any) -> int:
        raise Untraceable("it asks its cache for one length, and each request has its own")

    def require_attended(self) -> None:
        if self.waiting is not None:
            raise Untraceable(f"layer {self.waiting} does not use transformers' AttentionInterface")

    def attend(
        self, layer: int, window: int | None, query: Any, key: Any, value: Any, *options: Any
    ) -> torch.Tensor:
        _, heads, features = key.shape
        self.seen.append(Heads(layer, heads, features, value.shape[2], query.dtype, window))
        self.waiting = None
        if self._homes is None:
            return query.new_zeros(*query.shape[:2], value.shape[2])
        table, array, stride, offset = self._homes[len(self.seen) - 1]
        tiles = [self._tables[table] * stride + offset, *self._extent]
        new = key.to(query.dtype), value.to(query.dtype)
        result, *pair = paged_attention(query, *new, *self.stored[array], tiles, *options, window)
        self.stored[array] = tuple(pair)
        return result


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *,
    scaling: float | None = None, softcap: float | None = None, s_aux: Any = None, **more: Any,
) -> tuple[torch.Tensor, None]:  # fmt: skip
    more["attention_mask"], visit = attention_mask, module._bridge_visit
    unknown = [n for n, x in more.items() if torch.is_tensor(x) and n not in _OF_THE_MODEL]
    if unknown:
        raise Untraceable(f"{type(module).__name__} gives its attention a {unknown[0]} of its own")
    is_causal = getattr(module, "is_causal", True) and getattr(module.config, "is_causal", True)
    if not is_causal or more.get("is_causal") is False or more.get("dropout"):
        raise Untraceable(f"{type(module).__name__} is not causal, or has dropout")
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    layer = module.layer_idx if visit.waiting is None else visit.waiting
    by_token = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    window = more.get("sliding_window") or None
    return visit.attend(layer, window, *by_token, s_aux, scale, softcap)[None], None


AttentionInterface.register(_ATTENTION, _attention)


def _twin(module: nn.Module, visit: _Visit, made: list[Any]) -> nn.Module:
    """The module with our attention. The original may be in use, and so keeps its own."""
    twin = object.__new__(type(module))
    members = vars(twin)
    for name, value in vars(module).items():
        if type(value) is types.MethodType and value.__self__ is module:
            value = types.MethodType(value.__func__, twin)
        elif isinstance(value, PreTrainedConfig):
            value = copy.copy(value)
            vars(value)[transformers_private.CHOSEN_ATTENTION] = _ATTENTION
        members[name] = value
    members.pop(torch_private.COMPILED_CALL, None)
    children = {
        name: m if m is None else _twin(m, visit, made)
        for name, m in torch_private.children_of(twin).items()
    }
    members.update(_modules=children, _bridge_visit=visit)
    made.append((twin, list(members.values())))
    return twin


def paged_forward(
    model: nn.Module, *, path: str, homes: tuple[Home, ...] | None, stored: Any, tokens: Any,
    tables: Any, first: Any, count: Any,
) -> Any:  # fmt: skip
    """The logits after each tile, and the new pages. Without `homes`, what each attention keeps.

    `tokens` are [tiles, their height]. The model sees them as one row, with their true positions.
    """
    visit, made = _Visit(homes, stored, tables, first, count), []  # type: ignore[var-annotated]
    twin = _twin(model.get_submodule(path), visit, made)
    tiles, height = tokens.shape
    last = (count.long() - 1).clamp(min=0)
    steps = torch.arange(height, device=tokens.device).minimum(last[:, None])
    keep = torch.arange(tiles, device=tokens.device) * height + last
    selects = "logits_to_keep" in inspect.signature(type(twin).forward).parameters
    logits = twin(
        input_ids=tokens.long().view(1, -1), position_ids=(first[:, None] + steps).view(1, -1),
        cache=visit, use_cache=False, return_dict=True,
        **{"logits_to_keep": keep} if selects and height > 1 else {},
    ).logits[0]  # fmt: skip
    visit.require_attended()
    for module, before in made:
        now = vars(module).values()
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            raise Untraceable(f"{type(module).__name__} changes its attributes in each step")
    if homes is None:
        return tuple(map(tuple, visit.seen)), logits.shape[1]
    return logits if len(logits) == tiles else logits[keep], tuple(visit.stored)
