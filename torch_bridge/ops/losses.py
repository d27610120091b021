"""Losses that read class indices or check their input. PyTorch's decompositions serve the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.registry import Context, rule
from torch_bridge.ops.windows import pull_back

_NONE, _MEAN, _SUM = range(3)


def _reduce(loss: Array, reduction: int) -> Array:
    return loss if reduction == _NONE else loss.mean() if reduction == _MEAN else loss.sum()


def _class_weights(x: Array, target: Array, weight: Array | None) -> Array:
    if weight is None:
        return jnp.ones(target.shape, widen(x).dtype)
    return jnp.take(widen(weight).reshape(-1), target, mode="clip")


def _classes(x: Array, target: Array) -> tuple[int, Array]:
    """The axis of the classes, and the targets with a dimension of one there."""
    axis = min(x.ndim - 1, 1)
    return axis, target.astype(int).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Array]:
    axis, target = _classes(x, target)
    counts = target != ignored
    target = jnp.where(counts, target, 0)
    ctx.check_range(target, 0, x.shape[axis], "Target {} is out of bounds.")
    weights = jnp.where(counts, _class_weights(x, target, weight), 0)
    picked = widen(jnp.take_along_axis(x, target, axis, mode="clip"))
    loss, total = jnp.where(counts, -picked * weights, 0), weights.sum()
    if reduction == _NONE:
        return loss.reshape(ctx.shape), total if x.ndim == 1 else jnp.zeros_like(total)
    return loss.sum() / total if reduction == _MEAN else loss.sum(), total


def total_weight(ctx: Context, target: Array, weight: Array | None, ignored: int) -> Array:
    """An operator of our own: what `nll_loss` divides its sum by."""
    weights = 1 if weight is None else jnp.take(widen(weight), target.astype(int), mode="clip")
    return jnp.where(target.astype(int) != ignored, jnp.asarray(weights, ctx.dtype), 0).sum()


rule(total_weight)(total_weight)


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int,
    ignored: int, total: Array,
) -> Array:  # fmt: skip
    axis, target = _classes(x, target)
    grad = widen(grad).reshape(target.shape if reduction == _NONE else ())
    grad = grad / widen(total) if reduction == _MEAN else grad
    # A comparison fuses into the softmax's gradient, where a scatter would be a pass of its own.
    hit = (lax.broadcasted_iota(target.dtype, x.shape, axis) == target) & (target != ignored)
    return jnp.where(hit, -grad * _class_weights(x, target, weight), 0)


@jax.custom_jvp
def _cross_entropy(p: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


# The plain derivative is NaN where a probability saturates; torch's is finite.
_cross_entropy.defjvps(
    lambda tangent, _, p, target: tangent * ((p - target) / jnp.maximum((1 - p) * p, 1e-12)),
    lambda tangent, _, p, target: tangent * (jnp.log1p(-p) - jnp.log(p)),
)


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    ctx: Context, p: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    for name, values in (("input", p), ("target", target)):
        ctx.check(
            (values >= 0) & (values <= 1), f"all elements of {name} should be between 0 and 1"
        )
    loss = _cross_entropy(widen(p), widen(target).reshape(p.shape))
    return _reduce(loss if weight is None else loss * widen(weight), reduction)


def _multi_margin(
    x: Array, target: Array, p: int, margin: float, weight: Array | None, reduction: int
) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    gap = margin - jnp.take_along_axis(x, target, 1, mode="clip") + x
    gap = jnp.where((gap > 0) & (jnp.arange(x.shape[1]) != target), gap, 0)
    return _reduce((gap ** int(p) * _class_weights(x, target, weight)).mean(1), reduction)


@rule("multi_margin_loss")
def _multi_margin_loss(ctx: Context, x: Array, target: Array, *options: Any) -> Array:
    ctx.check((target >= 0) & (target < jnp.atleast_1d(x).shape[-1]), "target out of range")
    return _multi_margin(widen(x), target, *options).reshape(ctx.shape)


@rule("multi_margin_loss_backward")
def _multi_margin_loss_backward(ctx: Context, grad: Array, x: Array, *options: Any) -> Array:
    return pull_back(lambda x: _multi_margin(x, *options), x, grad)


def _multilabel_margin(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    x, target = jnp.atleast_2d(x), jnp.atleast_2d(target)
    listed = (jnp.cumsum(target < 0, 1) == 0)[..., None]  # The first negative label ends the list.
    is_target = (listed & (target[..., None] == jnp.arange(x.shape[1]))).any(1)
    gap = 1 - jnp.take_along_axis(x, target, 1, mode="clip")[..., None] + x[:, None]
    gap = jnp.where(listed & ~is_target[:, None] & (gap > 0), gap, 0)
    return _reduce(gap.sum((1, 2)) / x.shape[1], reduction), is_target


@rule("multilabel_margin_loss_forward")
def _multilabel_margin_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Any:
    ctx.check((target >= -1) & (target < jnp.atleast_1d(x).shape[-1]), "target out of range")
    loss, is_target = _multilabel_margin(widen(x), target, reduction)
    return loss.reshape(ctx.shape), is_target.reshape(ctx.out[1].shape)


@rule("multilabel_margin_loss_backward")
def _multilabel_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, reduction: int, _is_target: Array
) -> Array:
    return pull_back(lambda x: _multilabel_margin(x, target, reduction)[0], x, grad)


# The logarithm of zero. With a true infinity, unreachable states would get NaN gradients.
_NEVER = -1e30


def _alignment_cost(
    log_probs: Array, labels: Array, frames: Array, lengths: Array, blank: int
) -> Array:
    """The negative log-likelihood of each row of `labels`, by the forward algorithm."""
    steps, batch, _ = log_probs.shape
    states = jnp.full((batch, 2 * labels.shape[1] + 1), blank, labels.dtype).at[:, 1::2].set(labels)
    emitted = jnp.take_along_axis(log_probs, states[None], 2, mode="clip")

    def shift(x: Array, by: int, fill: Any) -> Array:
        return jnp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, :-by]

    may_skip = states != shift(states, 2, blank)

    def advance(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        time, emitted = frame
        skipped = jnp.where(may_skip, shift(alpha, 2, _NEVER), _NEVER)
        arrived = jax.nn.logsumexp(jnp.stack([alpha, shift(alpha, 1, _NEVER), skipped]), 0)
        arrived = jnp.maximum(arrived + emitted, _NEVER)
        return jnp.where((time < frames)[:, None], arrived, alpha), None

    start = jnp.full(states.shape, _NEVER, log_probs.dtype).at[:, 0].set(0)
    alpha, _ = lax.scan(advance, start, (jnp.arange(steps), emitted))
    from_end = 2 * lengths[:, None] - jnp.arange(states.shape[1])
    return -jax.nn.logsumexp(jnp.where((from_end == 0) | (from_end == 1), alpha, _NEVER), 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _ctc(
    log_probs: Array, labels: Array, frames: Array, lengths: Array, blank: int, zero_infinity: bool
) -> Array:
    cost = _alignment_cost(log_probs, labels, frames, lengths, blank)
    return jnp.where(cost > -_NEVER / 2, 0 if zero_infinity else np.inf, cost)


@_ctc.defjvp
def _ctc_jvp(blank: int, zero_infinity: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    log_probs, labels, frames, lengths = primals
    cost, backward = jax.vjp(
        lambda x: _alignment_cost(x, labels, frames, lengths, blank), log_probs
    )
    impossible = cost > -_NEVER / 2
    # Torch's gradient includes the probabilities, a term that the preceding log_softmax cancels.
    slope = backward(jnp.ones_like(cost))[0] + jnp.exp(log_probs)
    slope = jnp.where(impossible[:, None], 0 if zero_infinity else np.nan, slope)
    slope = jnp.where((jnp.arange(len(log_probs))[:, None] < frames)[..., None], slope, 0)
    cost = jnp.where(impossible, 0 if zero_infinity else np.inf, cost)
    return cost, (slope * tangents[0]).sum((0, 2))


@rule("ctc_loss")
def _ctc_loss(
    ctx: Context, log_probs: Array, labels: Array, frames: Any, lengths: Any, blank: int,
    reduction: int, zero_infinity: bool,
) -> Array:  # fmt: skip
    """Kept whole, so that the lengths are data and a new batch needs no new program."""
    log_probs = widen(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    frames, lengths = (jnp.asarray(n, np.int32).reshape(-1) for n in (frames, lengths))
    steps, _, classes = log_probs.shape
    ctx.check((frames >= 0) & (frames <= steps), "ctc_loss: an input length is out of range")
    ctx.check((lengths >= 0) & (lengths <= labels.shape[-1]), "ctc_loss: bad target length")
    if labels.ndim == 1:
        ctx.check(
            lengths.sum() == len(labels), "ctc_loss: target lengths do not sum to the targets"
        )
        # No alignment has more labels than frames, so one more than that is as good as all.
        width = min(len(labels), steps + 1)
        starts = jnp.cumsum(lengths) - lengths
        labels = jnp.take(labels, starts[:, None] + jnp.arange(width), mode="clip")
    labels = jnp.where(jnp.arange(labels.shape[1]) < lengths[:, None], labels, blank)
    ctx.check_range(labels, 0, classes, "ctc_loss: target {} is out of bounds")
    loss = _ctc(log_probs, labels.astype(np.int32), frames, lengths, blank, zero_infinity)
    loss = loss / jnp.maximum(lengths, 1).astype(loss.dtype) if reduction == _MEAN else loss
    return _reduce(loss, reduction).reshape(ctx.shape)
