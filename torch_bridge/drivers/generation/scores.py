"""transformers' common logits processors, in JAX. Their settings are inputs and not constants."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from transformers.generation import logits_process as hf

from torch_bridge.ops.arrays import divide

_ALWAYS = 2**31 - 1


class Progress(NamedTuple):
    """What a processor may know of the sequences so far."""

    length: Array
    seen: Array  # [batch, vocabulary]: the tokens that each sequence has.


def _penalize(scores: Array, progress: Progress, penalty: Array) -> Array:
    penalized = jnp.where(scores < 0, scores * penalty, divide(scores, penalty))
    return jnp.where(progress.seen, penalized, scores)


def _ban(scores: Array, progress: Progress, tokens: Array, start: Array, stop: Array) -> Array:
    return jnp.where(
        tokens & (start <= progress.length) & (progress.length < stop), -np.inf, scores
    )


def _force(scores: Array, progress: Progress, tokens: Array, at: Array) -> Array:
    return jnp.where(progress.length == at, jnp.where(tokens, np.float32(0), -np.inf), scores)


def _scale(scores: Array, progress: Progress, temperature: Array) -> Array:
    return divide(scores, temperature)


def _normalize(scores: Array, progress: Progress) -> Array:
    return jax.nn.log_softmax(scores)


def _make_finite(scores: Array, progress: Progress) -> Array:
    return jnp.nan_to_num(scores)


def _ranks(scores: Array) -> Array:
    """Unsigned integers in the order of the scores."""
    bits = lax.bitcast_convert_type(scores, np.uint32)
    sign = np.uint32(2**31)
    return jnp.where(scores < 0, ~bits, bits | sign)


def _largest(holds: Callable[[Array], Array], rows: int) -> Array:
    """For each row, the largest rank for which something holds. XLA's sort is far slower."""

    def with_bit(number: Array, rank: Array) -> Array:
        larger = rank | (np.uint32(2**31) >> number.astype(np.uint32))
        return jnp.where(holds(larger), larger, rank)

    return lax.fori_loop(0, 32, with_bit, jnp.zeros((rows, 1), np.uint32))


def _top_k(scores: Array, progress: Progress, count: Array) -> Array:
    ranks = _ranks(scores)
    least = _largest(
        lambda rank: jnp.sum(ranks >= rank, 1, np.int32, keepdims=True) >= count, len(scores)
    )
    return jnp.where(ranks < least, -np.inf, scores)


def _top_p(scores: Array, progress: Progress, dropped: Array) -> Array:
    ranks, shares = _ranks(scores), jax.nn.softmax(scores)

    def mass_below(rank: Array) -> Array:
        return jnp.where(ranks < rank, shares, 0).sum(1, keepdims=True)

    best = ranks.max(1, keepdims=True)
    least = jnp.minimum(_largest(lambda rank: mass_below(rank) <= dropped, len(scores)), best)
    # Of equal scores on the edge, the first ones go, as after a stable sort. The last one stays.
    tied = ranks == least
    order = jnp.cumsum(tied, 1, np.int32)
    goes = (mass_below(least) + order * shares <= dropped) & (order < order[:, -1:])
    return jnp.where((ranks < least) | (tied & goes), -np.inf, scores)


def _min_p(scores: Array, progress: Progress, share: Array) -> Array:
    shares = jax.nn.softmax(scores)
    return jnp.where(shares < share * shares.max(1, keepdims=True), -np.inf, scores)


def token_mask(tokens: Any, vocabulary: int) -> np.ndarray:
    """True at the given token ids."""
    return np.isin(np.arange(vocabulary), torch.as_tensor(tokens).tolist())


def _is_plain(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -np.inf) == -np.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "prompt_ignore_length", None) is None
    )


# For each class, its function and that function's settings. A tensor holds token ids.
_TRANSLATIONS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    hf.RepetitionPenaltyLogitsProcessor: lambda p: (_penalize, p.penalty),
    hf.TemperatureLogitsWarper: lambda p: (_scale, p.temperature),
    hf.TopKLogitsWarper: lambda p: (_top_k, min(p.top_k, _ALWAYS)),
    hf.TopPLogitsWarper: lambda p: (_top_p, 1.0 - p.top_p),
    hf.MinPLogitsWarper: lambda p: (_min_p, float(p.min_p)),
    hf.LogitNormalization: lambda p: (_normalize,),
    hf.InfNanRemoveLogitsProcessor: lambda p: (_make_finite,),
    hf.MinLengthLogitsProcessor: lambda p: (_ban, p.eos_token_id, 0, p.min_length),
    hf.MinNewTokensLengthLogitsProcessor: lambda p: (
        _ban, p.eos_token_id, 0, p.prompt_length_to_skip + p.min_new_tokens,
    ),
    hf.SuppressTokensLogitsProcessor: lambda p: (_ban, p.suppress_tokens, 0, _ALWAYS),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda p: (
        _ban, p.begin_suppress_tokens, p.begin_index, p.begin_index + 1,
    ),
    hf.ForcedBOSTokenLogitsProcessor: lambda p: (_force, torch.as_tensor(p.bos_token_id), 1),
    hf.ForcedEOSTokenLogitsProcessor: lambda p: (_force, p.eos_token_id, p.max_length - 1),
}  # fmt: skip


def are_known(processors: Sequence[Any]) -> bool:
    """Whether all the processors can run on the device. A subclass may do anything."""
    return all(type(p) in _TRANSLATIONS and _is_plain(p) for p in processors)


def translate(processors: Sequence[Any], vocabulary: int) -> tuple[tuple[Any, ...], list[Any]]:
    """The processors as functions `(scores, progress, *settings)`, and the settings of each."""

    def array(setting: Any) -> np.ndarray:
        if isinstance(setting, torch.Tensor):
            return token_mask(setting, vocabulary)
        return np.array(setting, np.float32 if isinstance(setting, float) else np.int32)

    entries = [_TRANSLATIONS[type(processor)](processor) for processor in processors]
    return tuple(entry[0] for entry in entries), [list(map(array, e[1:])) for e in entries]
