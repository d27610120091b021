"""Rules for our own operators, such as guards and gradients, and for a model's assertions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.ir import graph
from torch_bridge.ir.dtypes import is_exact
from torch_bridge.mends.marks import gate_p
from torch_bridge.ops.arrays import cast
from torch_bridge.ops.axes import is_empty
from torch_bridge.ops.registry import Context, apply_rule, decomposition, rule
from torch_bridge.xla.status import Status

_ROUNDING = 8  # In units of the last place: PyTorch computed the expected value, XLA the observed.


def _literal(tensor: torch.Tensor, dtype: Any) -> np.ndarray:
    values = [cast(value, dtype) for value in tensor.flatten().tolist()]
    return np.array(values, dtype).reshape(tensor.shape)


@rule(graph.constant)
def _constant(ctx: Context, value: torch.Tensor) -> Any:
    return _literal(value, ctx.dtype)


@rule(graph.expect)
def _expect(ctx: Context, value: Array, expected: torch.Tensor) -> None:
    wanted = _literal(expected, value.dtype)
    if is_exact(value.dtype):
        ok = jnp.all(value == wanted)
    else:
        tolerance = _ROUNDING * min(float(jnp.finfo(value.dtype).eps), 2.0**-23)
        ok = jnp.all(jnp.isclose(value, wanted, tolerance, 0, equal_nan=True))
    if is_exact(value.dtype) and value.size == 1:
        ctx.guard(value.reshape(()), int(wanted.item()), ok)
    else:
        ctx.guard(0, None, ok)


rule(graph.barrier)(lambda ctx, values: lax.optimization_barrier(values))
rule(graph.gate)(lambda ctx, values: gate_p.bind(*values))


@rule(graph.moved)
def _moved(ctx: Context, x: Array, to_host: bool) -> Array:
    return jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)


@rule(graph.region_of)
def _region_of(ctx: Context, x: Array, indices: Sequence[Any]) -> Array:
    subscript = tuple(slice(None) if index is None else index for index in indices)
    return x.at[subscript].get(mode="clip")


def _memory_order(layout: Sequence[int]) -> list[int]:
    return sorted(range(len(layout)), key=lambda axis: -layout[axis])


def _addresses(ctx: Context, base: Array, shape: Any, strides: Any, offset: int) -> Array:
    narrow = ctx.target.index_bits == 32 and max(base.size, *strides, offset) < 2**31
    addresses = jnp.full(shape, offset, np.int32 if narrow else int)
    for axis, stride in enumerate(strides):
        addresses += stride * lax.broadcasted_iota(addresses.dtype, shape, axis)
    return addresses


@rule(graph.strided_read)
def _strided_read(ctx: Context, base: Array, layout: Sequence[int], *view: Any) -> Array:
    shape, strides, offset = view
    if is_empty(shape):
        return jnp.zeros(shape, base.dtype)
    memory = lax.transpose(base, _memory_order(layout)).ravel()
    order = _memory_order(strides)
    sizes = [shape[axis] for axis in order]
    dense = all(
        n == 1 or strides[a] == math.prod(sizes[i + 1 :])
        for i, (a, n) in enumerate(zip(order, sizes))
    )
    if dense:
        run = memory[offset : offset + math.prod(shape)].reshape(sizes)
        return lax.transpose(run, np.argsort(order).tolist())
    return memory[_addresses(ctx, base, *view)]


@rule(graph.strided_write)
def _strided_write(
    ctx: Context, base: Array, value: Array, layout: Sequence[int], *view: Any
) -> Array:
    order = _memory_order(layout)
    laid_out = lax.transpose(base, order)
    memory = laid_out.ravel().at[_addresses(ctx, base, *view)].set(value)
    return lax.transpose(memory.reshape(laid_out.shape), np.argsort(order).tolist())


@decomposition("as_strided_scatter")
def _as_strided_scatter(base: Any, value: Any, *view: Any) -> Any:
    result = base.clone()
    result.as_strided(*view).copy_(value)
    return result


@rule(graph.pullback)
def _pullback(
    ctx: Context, operator: Any, args: Any, kwargs: Any, cotangents: Any, wanted: Sequence[int]
) -> Any:
    """`wanted` counts the arrays among the positional arguments."""
    leaves, structure = jax.tree.flatten(args)
    arrays = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Array)]
    out = [jax.ShapeDtypeStruct(cotangent.shape, cotangent.dtype) for cotangent in cotangents]
    # The forward pass has checked its conditions already.
    inner = dataclasses.replace(ctx, out=out if len(out) > 1 else out[0], status=Status())

    def forward(*given: Any) -> list[Array]:
        found = apply_rule(operator, inner, jax.tree.unflatten(structure, given), kwargs)
        return [cast(y, c.dtype) for y, c in zip(jax.tree.leaves(found), cotangents)]

    return gradients(forward, leaves, [arrays[number] for number in wanted], cotangents)


def gradients(function: Any, inputs: Any, places: Sequence[int], cotangents: Any) -> list[Array]:
    """PyTorch's gradients of the inputs at `places`, for a function that returns a list."""

    def forward(*chosen: Array) -> list[Array]:
        given = dict(enumerate(inputs)) | dict(zip(places, chosen))
        return [result for result in function(*given.values()) if not is_exact(result.dtype)]

    _, pull_back = jax.vjp(forward, *(inputs[place] for place in places))
    # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
    found = pull_back([jnp.conj(c) for c in cotangents if not is_exact(c.dtype)])
    return [jnp.conj(gradient) for gradient in found]


@rule("_assert_async", "_assert_scalar")
def _assert(ctx: Context, condition: Any, message: str = "") -> None:
    ctx.check(cast(condition, bool), message or "an assertion of the model failed")


@rule("sym_constrain_range", "sym_constrain_range_for_size")
def _constrain_range(ctx: Context, size: Any, *, min: int | None, max: int | None) -> None:
    size = cast(size, "int32")
    if min is not None:
        ctx.check(size >= min, f"{{}} is less than its lower bound {min}", size)
    if max is not None:
        ctx.check(size <= max, f"{{}} is more than its upper bound {max}", size)


# Shapes and dtypes are fixed in a program, and capture has checked them.
rule("_assert_tensor_metadata")(lambda ctx, *args, **kwargs: None)
