"""`to_jax`: a module for use inside JAX code."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.drivers.functional.calls import Arrays, as_function
from torch_bridge.module import JittableModule


def to_jax(
    model: torch.nn.Module, **options: Any
) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """A module as a pure function: `apply, params, buffers = to_jax(model)`.

    `out, buffers = apply(params, buffers, *args, rng=key, **kwargs)` composes with `jax.jit`,
    `grad`, `jvp`, `hessian`, `vmap`, `scan`, `checkpoint` and `shard_map`. Its derivatives are
    PyTorch's own.

    `params` and `buffers` are copies, with a tied tensor once, under its first name. `buffers` also
    has the other tensors that the model keeps, so that none becomes a constant of a program.
    For a device that is absent they are `jax.ShapeDtypeStruct`s, which serve to lower.

    Args:
        model: A module or a `JittableModule`. Its mode and attributes are read at each trace.
        **options: Those of `JittableModule`, such as `checks=False`.
    """
    if options or not isinstance(model, JittableModule):
        model = JittableModule(model, **options)
    return as_function(model._core)
