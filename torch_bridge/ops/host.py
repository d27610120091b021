"""Runs an operator that has no rule in PyTorch, from inside the program."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.ir.graph import Spec
from torch_bridge.ops.registry import Context

_seeding = threading.Lock()


# JAX narrows 64-bit values in the thread that runs callbacks, so arrays cross as bytes.


def _to_bytes(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    x = x.astype(np.uint8) if x.dtype == bool else x
    return lax.bitcast_convert_type(x, np.uint8).ravel()


def _from_bytes(data: Array, out: jax.ShapeDtypeStruct) -> Array:
    if out.dtype.kind == "c":
        parts = _from_bytes(data, jax.ShapeDtypeStruct((*out.shape, 2), np.finfo(out.dtype).dtype))
        return lax.complex(parts[..., 0], parts[..., 1])
    if out.dtype == bool:
        return data.reshape(out.shape) != 0
    shape = (*out.shape, out.dtype.itemsize) if out.dtype.itemsize > 1 else out.shape
    return lax.bitcast_convert_type(data.reshape(shape), out.dtype)


@contextlib.contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


def run_on_host(ctx: Context, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """If the operator raises, or gives other shapes than it did at capture, a guard fails."""
    arrays = [
        leaf for leaf in jax.tree.leaves((args, list(kwargs.values()))) if isinstance(leaf, Array)
    ]
    forms = [(x.shape, torch_dtype(x.dtype)) for x in arrays]
    wanted, structure = jax.tree.flatten(ctx.out)
    sizes = [int(np.prod(out.shape)) * out.dtype.itemsize for out in wanted]
    operator: Any = node.target

    # Holding the graph's nodes would keep the whole capture alive in JAX's caches.
    def stand_in(given: fx.Node) -> Any:
        return _Operand(given.meta["spec"])

    call: Any = fx.map_arg((node.args, node.kwargs), stand_in)

    def compute(data: Any) -> list[np.ndarray]:
        tensors = (
            torch.tensor(np.asarray(raw)).view(dtype).view(shape)
            if raw.size
            else torch.empty(shape, dtype=dtype)
            for raw, (shape, dtype) in zip(data, forms)
        )

        def fill(value: Any) -> Any:
            if isinstance(value, _Operand):
                return next(tensors).to(value.spec.dtype)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        positional, keywords = fx.node.map_aggregate(call, fill)  # type: ignore[misc]
        results = jax.tree.leaves(_as_lists(operator(*positional, **keywords)))
        if [tuple(result.shape) for result in results] != [out.shape for out in wanted]:
            raise ValueError("the shapes have changed")
        return [
            torch.empty(out.shape, dtype=torch_dtype(out.dtype))
            .copy_(result)
            .view(-1)
            .view(torch.uint8)
            .numpy()
            for result, out in zip(results, wanted)
        ]

    def callback(seed: Any, data: Any) -> tuple[Any, list[np.ndarray]]:
        try:
            with torch.no_grad(), contextlib.nullcontext() if seed is None else _seeded(seed):
                return np.True_, compute(data)
        except Exception:  # The call is then made again, and PyTorch raises this to the caller.
            return np.False_, [np.zeros(size, np.uint8) for size in sizes]

    seed = jax.random.bits(ctx.key(), (), np.uint32) if "stream" in node.meta else None
    shapes = jax.ShapeDtypeStruct((), bool), [jax.ShapeDtypeStruct((n,), np.uint8) for n in sizes]
    ok, data = jax.pure_callback(
        callback, shapes, seed, [_to_bytes(x) for x in arrays], vmap_method="sequential"
    )
    ctx.guard(0, None, ok)
    return jax.tree.unflatten(structure, [_from_bytes(*pair) for pair in zip(data, wanted)])


class _Operand:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec


def _as_lists(result: Any) -> Any:
    return [_as_lists(item) for item in result] if isinstance(result, (list, tuple)) else result
