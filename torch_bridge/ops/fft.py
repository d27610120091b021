"""The three transforms behind torch.fft, stft and istft."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_bridge.ops.registry import Context, decomposition, rule

# Torch's normalisation (none, by the root of the size, by the size) in NumPy's words.
_FORWARD_NORM = ("backward", "ortho", "forward")
_INVERSE_NORM = ("forward", "ortho", "backward")
_MOST_AXES = 3  # Of one XLA transform.


def _complex_transform(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    transform = jnp.fft.fftn if forward else jnp.fft.ifftn
    norm = (_FORWARD_NORM if forward else _INVERSE_NORM)[normalization]
    for start in range(0, len(dims), _MOST_AXES):
        x = transform(x, axes=dims[start : start + _MOST_AXES], norm=norm)
    return x


@rule("_fft_c2c")
def _c2c(ctx: Context, x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    return _complex_transform(x, dims, normalization, forward)


@rule("_fft_r2c")
def _r2c(ctx: Context, x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    if not onesided:
        return _complex_transform(x, dims, normalization, forward=True)
    x = jnp.fft.rfftn(x, axes=dims[-_MOST_AXES:], norm=_FORWARD_NORM[normalization])
    return _complex_transform(x, dims[:-_MOST_AXES], normalization, forward=True)


@rule("_fft_c2r")
def _c2r(ctx: Context, x: Array, dims: Sequence[int], normalization: int, size: int) -> Array:
    if math.prod(ctx.shape) == 0:
        return jnp.zeros(ctx.shape, ctx.dtype)
    # The real axis comes last and alone, which settles the result for a spectrum that is not
    # Hermitian, as learned ones are not.
    x = _complex_transform(x, dims[:-1], normalization, forward=False)
    return jnp.fft.irfft(x, size, dims[-1], _INVERSE_NORM[normalization])


def _in_hertz(ctx: Context, cycles: Array, duration: float) -> Array:
    return cycles.astype(ctx.dtype) * (1 / duration if duration else math.inf)


@rule("fft_fftfreq")
def _frequencies(ctx: Context, n: int, spacing: float, **_: object) -> Array:
    at = jnp.arange(n)
    return _in_hertz(ctx, jnp.where(at < (n + 1) // 2, at, at - n), n * spacing)


@rule("fft_rfftfreq")
def _real_frequencies(ctx: Context, n: int, spacing: float, **_: object) -> Array:
    return _in_hertz(ctx, jnp.arange(n // 2 + 1), n * spacing)


@decomposition("hann_window.default", "hann_window.periodic")
def _hann_window(length: int, periodic: bool = True, **options: Any) -> Any:
    """Older releases of PyTorch have no decomposition of it."""
    dtype = options["dtype"] or torch.get_default_dtype()
    if length < 2:
        return torch.ones(length, dtype=dtype, device=options["device"])
    places = torch.arange(length, dtype=dtype, device=options["device"])
    return 0.5 - 0.5 * (places * (2 * math.pi / (length - (not periodic)))).cos()
