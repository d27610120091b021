"""The operators that take lists of tensors, as steps on one weight each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat import torch_private

Apply = Callable[..., Any]  # `apply(function, *args)` makes one step.
_EACH = torch_private.DispatchKey.CompositeExplicitAutograd  # torch's own loop over the lists.


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _gradient(weight: Tensor, gradient: Tensor, maximize: bool, decay: float | None) -> Tensor:
    found = -_wide(gradient) if maximize else _wide(gradient)
    return found if decay is None else found + _wide(weight) * decay


def _adam_step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, most: Tensor | None,
    maximize: bool, decay: float | None, kept: float, betas: list[float], eps: float,
    size: float, correction: float,
) -> None:  # fmt: skip
    gradient = _gradient(weight, gradient, maximize, decay)
    first = _wide(mean) + (gradient - _wide(mean)) * betas[0]
    second = _wide(square) * betas[1] + gradient * gradient * betas[2]
    mean.copy_(first)
    square.copy_(second)
    if most is not None:
        second = torch.maximum(_wide(most), second)
        most.copy_(second)
    weight.copy_(_wide(weight) * kept - first * size / (second.sqrt() / correction + eps))


def _sgd_step(
    weight: Tensor, gradient: Tensor, velocity: Tensor | None, maximize: bool,
    decay: float | None, is_first: bool, momentum: float, share: float, nesterov: bool, lr: float,
) -> None:  # fmt: skip
    gradient = _gradient(weight, gradient, maximize, decay)
    if velocity is not None:
        now = gradient if is_first else _wide(velocity) * momentum + gradient * share
        velocity.copy_(now)
        gradient = gradient + now * momentum if nesterov else now
    weight.copy_(_wide(weight) - gradient * lr)


def _unscaled(gradients: list[Tensor], grad_scale: Tensor | None, found_inf: Tensor | None) -> bool:
    """False if a `GradScaler` wants the step left out."""
    if found_inf is not None and float(found_inf) == 1:
        return False
    for gradient in gradients if grad_scale is not None else ():
        gradient.div_(float(grad_scale))  # type: ignore[arg-type]
    return True


def _adam(
    apply: Apply, weights: Any, gradients: Any, means: Any, squares: Any, mosts: Any, counts: Any,
    *, decoupled: bool, lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float,
    amsgrad: bool, maximize: bool, grad_scale: Any = None, found_inf: Any = None,
) -> None:  # fmt: skip
    if not _unscaled(gradients, grad_scale, found_inf):
        return
    lr, betas = float(lr), [1 - beta1, beta2, 1 - beta2]
    decay, kept = (None, 1 - lr * weight_decay) if decoupled else (weight_decay or None, 1.0)
    mosts = mosts if amsgrad else [None] * len(weights)
    for *tensors, count in zip(weights, gradients, means, squares, mosts, map(float, counts)):
        size, correction = lr / (1 - beta1**count), math.sqrt(1 - beta2**count)
        apply(_adam_step, *tensors, maximize, decay, kept, betas, eps, size, correction)


def _sgd(
    apply: Apply, weights: Any, gradients: Any, velocities: Any, *, weight_decay: float,
    momentum: float, lr: Any, dampening: float, nesterov: bool, maximize: bool,
    is_first_step: bool, grad_scale: Any = None, found_inf: Any = None,
) -> None:  # fmt: skip
    if not _unscaled(gradients, grad_scale, found_inf):
        return
    settings = maximize, weight_decay or None, is_first_step, momentum, 1 - dampening, nesterov
    for tensors in zip(weights, gradients, velocities or [None] * len(weights)):
        apply(_sgd_step, *tensors, *settings, float(lr))


def _check_and_unscale(apply: Apply, gradients: Any, found_inf: Tensor, factor: Tensor) -> None:
    finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    for gradient in gradients:
        gradient.mul_(float(factor))
    if not finite:
        found_inf.fill_(1)


_OPERATORS: dict[str, Callable[..., None]] = {
    "_fused_adam_": functools.partial(_adam, decoupled=False),
    "_fused_adamw_": functools.partial(_adam, decoupled=True),
    "_fused_sgd_": _sgd,
    "_amp_foreach_non_finite_check_and_unscale_": _check_and_unscale,
}


@functools.cache
def in_steps(operator: Any) -> Callable[..., Any] | None:
    """`function(apply, *args, **kwargs)`, or None if the operator is a step itself."""
    name = operator.overloadpacket.__name__
    if name.startswith("_foreach_") and operator.has_kernel_for_dispatch_key(_EACH):
        return lambda _, *args, **kwargs: torch_private.call_kernel(operator)(
            _EACH, *args, **kwargs
        )
    return _OPERATORS.get(name)
