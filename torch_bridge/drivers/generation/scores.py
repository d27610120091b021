"""transformers' common logits processors, in JAX.

Which of them run, in what order and with what settings are all inputs, so one program serves all.
"""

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
_MOST_LINKS = 16


class Link(NamedTuple):
    """One processor: `function(scores, number, marked)`, while `start <= length < stop`."""

    function: Callable[..., Array]
    number: Any = 0.0  # One for all rows, or one for each.
    tokens: Any = ()  # The ids that are marked.
    start: int = 0
    stop: int = _ALWAYS


class Chain(NamedTuple):
    """Any few links in any order, as arrays whose shapes are always the same."""

    size: Any
    functions: Any  # Their places in `_FUNCTIONS`.
    numbers: Any  # [links, rows, 1]
    spans: Any
    tokens: Any  # [vocabulary], with a bit for each link.
    samples: Any  # [rows]: whether a row's token is drawn, or else the likeliest.


def _penalize(scores: Array, penalty: Array, seen: Array) -> Array:
    penalized = jnp.where(scores < 0, scores * penalty, divide(scores, penalty))
    return jnp.where(seen, penalized, scores)


def _ban(scores: Array, _: Array, tokens: Array) -> Array:
    return jnp.where(tokens, -np.inf, scores)


def _force(scores: Array, _: Array, tokens: Array) -> Array:
    return jnp.broadcast_to(jnp.where(tokens, np.float32(0), -np.inf), scores.shape)


def scale(scores: Array, temperature: Array, _: Array) -> Array:
    """Divides by the temperature."""
    return divide(scores, temperature)


def normalize(scores: Array, *_: Array) -> Array:
    """Makes them logarithms of probabilities."""
    return jax.nn.log_softmax(scores)


def _make_finite(scores: Array, *_: Array) -> Array:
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


def top_k(scores: Array, count: Array, _: Array) -> Array:
    """Keeps the `count` highest scores, and those that equal them."""
    ranks = _ranks(scores)
    least = _largest(
        lambda rank: jnp.sum(ranks >= rank, 1, np.int32, keepdims=True) >= count, len(scores)
    )
    return jnp.where(ranks < least, -np.inf, scores)


def top_p(scores: Array, dropped: Array, _: Array) -> Array:
    """Drops the least likely tokens, as long as their shares add up to at most `dropped`."""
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


def min_p(scores: Array, share: Array, _: Array) -> Array:
    """Drops the tokens with less than this share of the likeliest one's probability."""
    shares = jax.nn.softmax(scores)
    return jnp.where(shares < share * shares.max(1, keepdims=True), -np.inf, scores)


def token_mask(tokens: Any, vocabulary: int) -> np.ndarray:
    """True at the given token ids."""
    return np.isin(np.arange(vocabulary), torch.as_tensor(tokens).tolist())


def _is_plain(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -np.inf) == -np.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
    )


_FUNCTIONS = (_penalize, _ban, _force, scale, normalize, _make_finite, top_k, top_p, min_p)
_TRANSLATIONS: dict[type, Callable[[Any], Link]] = {
    hf.RepetitionPenaltyLogitsProcessor: lambda p: Link(_penalize, p.penalty),
    hf.TemperatureLogitsWarper: lambda p: Link(scale, p.temperature),
    hf.TopKLogitsWarper: lambda p: Link(top_k, min(p.top_k, _ALWAYS)),
    hf.TopPLogitsWarper: lambda p: Link(top_p, 1.0 - p.top_p),
    hf.MinPLogitsWarper: lambda p: Link(min_p, p.min_p),
    hf.LogitNormalization: lambda p: Link(normalize),
    hf.InfNanRemoveLogitsProcessor: lambda p: Link(_make_finite),
    hf.MinLengthLogitsProcessor: lambda p: Link(_ban, 0, p.eos_token_id, 0, p.min_length),
    hf.MinNewTokensLengthLogitsProcessor: lambda p: Link(
        _ban, 0, p.eos_token_id, 0, p.prompt_length_to_skip + p.min_new_tokens
    ),
    hf.SuppressTokensLogitsProcessor: lambda p: Link(_ban, 0, p.suppress_tokens),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda p: Link(
        _ban, 0, p.begin_suppress_tokens, p.begin_index, p.begin_index + 1
    ),
    hf.ForcedBOSTokenLogitsProcessor: lambda p: Link(_force, 0, p.bos_token_id, 1, 2),
    hf.ForcedEOSTokenLogitsProcessor: lambda p: Link(
        _force, 0, p.eos_token_id, p.max_length - 1, p.max_length
    ),
}


def are_known(processors: Sequence[Any]) -> bool:
    """Whether all the processors can run on the device. A subclass may do anything."""
    known = all(type(p) in _TRANSLATIONS and _is_plain(p) for p in processors)
    return known and len(processors) <= _MOST_LINKS


def _ignored(processors: Sequence[Any]) -> list[torch.Tensor]:
    """For each repetition penalty a column: the tokens that it skips, such as padding."""
    penalties = [p for p in processors if type(p) is hf.RepetitionPenaltyLogitsProcessor]
    skips = [getattr(p, "prompt_ignore_length", None) for p in penalties]
    return [torch.as_tensor(0 if skip is None else skip).cpu().view(-1, 1) for skip in skips]


def fit_one_table(prompt: torch.Tensor, processors: Sequence[Any]) -> bool:
    """Whether `seen_in` serves all the repetition penalties."""
    ignored, rows, length = _ignored(processors), len(prompt), prompt.shape[1]
    return len(ignored) <= 1 and all(len(x) in (1, rows) and x.max() <= length for x in ignored)


def seen_in(prompt: torch.Tensor, processors: Sequence[Any], vocabulary: int) -> torch.Tensor:
    """The tokens of each row that a repetition penalty counts."""
    ignored = next(iter(_ignored(processors)), 0)
    counted = prompt.cpu().long().clamp(0, vocabulary)
    counted = counted.masked_fill(torch.arange(prompt.shape[1]) < ignored, vocabulary)
    seen = torch.zeros(len(prompt), vocabulary + 1, dtype=torch.bool)
    return seen.scatter_(1, counted, True)[:, :-1]


def link_of(processor: Any) -> Link:
    """That of a known processor."""
    return _TRANSLATIONS[type(processor)](processor)


def needs_history(link: Link) -> bool:
    """Whether it looks at the tokens so far, or at their number."""
    return link.function is _penalize or (link.start, link.stop) != (0, _ALWAYS)


def chain_of(links: Sequence[Link], samples: np.ndarray, vocabulary: int) -> Chain:
    """The links for rows that sample or do not."""
    chain = Chain(
        np.int32(len(links)), np.zeros(_MOST_LINKS, np.int32),
        np.zeros((_MOST_LINKS, len(samples), 1), np.float32), np.zeros((_MOST_LINKS, 2), np.int32),
        np.zeros(vocabulary, np.uint16), samples,
    )  # fmt: skip
    for place, link in enumerate(links):
        chain.functions[place] = _FUNCTIONS.index(link.function)
        chain.numbers[place, :, 0], chain.spans[place] = link.number, (link.start, link.stop)
        if not isinstance(link.tokens, tuple):
            chain.tokens[token_mask(link.tokens, vocabulary)] |= 1 << place
    return chain


def choose(
    chain: Chain, logits: Array, key: Array, length: Any = 0, seen: Any = False
) -> tuple[Array, Array, Array]:
    """For each row its token, its scores, and whether there was a token to draw.

    `seen` marks the tokens that each sequence has, and `length` is their number.
    """

    def apply(place: Array, scores: Array) -> Array:
        marked = (chain.tokens >> place.astype(np.uint16)) & 1 == 1
        branches = [
            lambda x, f=f: f(x, chain.numbers[place], seen if f is _penalize else marked)
            for f in _FUNCTIONS
        ]
        start, stop = chain.spans[place]
        number = jnp.where((start <= length) & (length < stop), chain.functions[place] + 1, 0)
        return lax.switch(number, [lambda x: x, *branches], scores)

    def drawn(scores: Array) -> Any:
        valid = (scores < np.inf).all(1) & (scores > -np.inf).any(1)
        noise = jax.random.gumbel(key, scores.shape, np.float32)
        return jnp.where(chain.samples[:, None], scores + noise, scores), valid | ~chain.samples

    scores = lax.fori_loop(np.int32(0), chain.size, apply, logits.astype(np.float32))
    ranked, valid = lax.cond(
        chain.samples.any(), drawn, lambda x: (x, jnp.ones(len(x), bool)), scores
    )
    return lax.argmax(ranked, 1, np.int32), scores, valid
