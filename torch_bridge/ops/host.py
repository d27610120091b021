"""Runs an operator that has no rule in PyTorch, from inside the program."""

import contextlib
import threading
from collections.abc import Callable, Iterator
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


# JAX narrows 64-bit values in the thread that runs callbacks, so arrays cross as bytes. A chip that
# emulates float64 cannot show its bytes: there it crosses `in_parts`, as a sum of three float32.
_PARTS = 3


def _parts(x: Any, numpy: Any, rounded: Callable[[Any], Any]) -> Any:
    parts = []
    for _ in range(_PARTS):
        parts.append(rounded(x.astype(np.float32)))
        x = numpy.where(numpy.isfinite(parts[-1]), x - parts[-1], 0)
    return numpy.stack(parts, -1)


def _is_double(dtype: Any) -> bool:
    return dtype in (np.float64, np.complex128)


def _to_bytes(x: Array, in_parts: bool) -> Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    if in_parts and x.dtype == np.float64:
        x = _parts(x, jnp, lax.optimization_barrier)  # XLA might leave the rounding out.
    elif in_parts and x.dtype.itemsize == 8:
        # XLA would join the two casts, and wrongly.
        x = lax.optimization_barrier(lax.bitcast_convert_type(x, np.uint32))
    x = x.astype(np.uint8) if x.dtype == bool else x
    return lax.bitcast_convert_type(x, np.uint8).ravel()


def _from_bytes(data: Array, shape: tuple[int, ...], dtype: Any, in_parts: bool) -> Array:
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        parts = _from_bytes(data, (*shape, 2), np.finfo(dtype).dtype, in_parts)
        return lax.complex(parts[..., 0], parts[..., 1])
    if dtype.kind == "b":
        return data.reshape(shape) != 0
    if in_parts and dtype == np.float64:
        return _from_bytes(data, (*shape, _PARTS), np.float32, False).astype(dtype).sum(-1)
    if in_parts and dtype.itemsize == 8:
        words = _from_bytes(data, (*shape, 2), np.uint32, False)
        return lax.bitcast_convert_type(lax.optimization_barrier(words), dtype)
    shape = (*shape, dtype.itemsize) if dtype.itemsize > 1 else shape
    return lax.bitcast_convert_type(data.reshape(shape), dtype)


def _to_tensor(data: Any, shape: tuple[int, ...], dtype: Any, in_parts: bool) -> torch.Tensor:
    if not (data := np.asarray(data)).size:
        return torch.empty(shape, dtype=torch_dtype(dtype))
    if in_parts and _is_double(dtype):
        data = data.view(np.float32).reshape(-1, _PARTS).sum(-1, dtype=np.float64)
    return torch.tensor(data).view(torch_dtype(dtype)).view(shape)


def _from_tensor(tensor: torch.Tensor, dtype: Any, in_parts: bool) -> np.ndarray:
    dense = torch.empty(tensor.shape, dtype=torch_dtype(dtype)).copy_(tensor)
    data = dense.view(-1).view(torch.uint8).numpy()
    if in_parts and _is_double(dtype):
        with np.errstate(all="ignore"):
            return _parts(data.view(np.float64), np, np.asarray).ravel().view(np.uint8)
    return data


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
    forms = [(x.shape, x.dtype) for x in arrays]
    in_parts = ctx.target.float_bits == 32
    wanted, structure = jax.tree.flatten(ctx.out)
    sizes = [int(np.prod(out.shape)) * out.dtype.itemsize for out in wanted]
    if in_parts:
        sizes = [n // 2 * _PARTS if _is_double(out.dtype) else n for n, out in zip(sizes, wanted)]
    operator: Any = node.target

    # Holding the graph's nodes would keep the whole capture alive in JAX's caches.
    def stand_in(given: fx.Node) -> Any:
        return _Operand(given.meta["spec"])

    call: Any = fx.map_arg((node.args, node.kwargs), stand_in)

    def compute(data: Any) -> list[np.ndarray]:
        tensors = (_to_tensor(raw, *form, in_parts) for raw, form in zip(data, forms))

        def fill(value: Any) -> Any:
            if isinstance(value, _Operand):
                return next(tensors).to(value.spec.dtype)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        positional, keywords = fx.node.map_aggregate(call, fill)  # type: ignore[misc]
        results = jax.tree.leaves(_as_lists(operator(*positional, **keywords)))
        if [tuple(result.shape) for result in results] != [out.shape for out in wanted]:
            raise ValueError("the shapes have changed")
        return [_from_tensor(x, out.dtype, in_parts) for x, out in zip(results, wanted)]

    def callback(seed: Any, data: Any) -> tuple[Any, list[np.ndarray]]:
        try:
            with torch.no_grad(), contextlib.nullcontext() if seed is None else _seeded(seed):
                return np.True_, compute(data)
        except Exception:  # The call is then made again, and PyTorch raises this to the caller.
            return np.False_, [np.zeros(size, np.uint8) for size in sizes]

    seed = jax.random.bits(ctx.key(), (), np.uint32) if "stream" in node.meta else None
    shapes = jax.ShapeDtypeStruct((), bool), [jax.ShapeDtypeStruct((n,), np.uint8) for n in sizes]
    ok, data = jax.pure_callback(
        callback, shapes, seed, [_to_bytes(x, in_parts) for x in arrays], vmap_method="sequential"
    )
    ctx.guard(0, None, ok)
    results = [_from_bytes(raw, out.shape, out.dtype, in_parts) for raw, out in zip(data, wanted)]
    return jax.tree.unflatten(structure, results)


class _Operand:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec


def _as_lists(result: Any) -> Any:
    return [_as_lists(item) for item in result] if isinstance(result, (list, tuple)) else result
