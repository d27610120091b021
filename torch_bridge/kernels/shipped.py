"""The attention kernels that come with JAX, for the calls that they compute as PyTorch does.

Each takes [batch, heads, length, features] and then the scoring's leaves, as `Attention` does.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_bridge.kernels.formula import Term, evaluate
from torch_bridge.kernels.scoring import Scoring

SPLASH_BLOCKS = (1024, 512, 256, 128)
_SINK = -1e30  # Far above what splash gives a hidden score, and far below any other.


@dataclasses.dataclass(frozen=True)
class _Shipped:
    scoring: Scoring
    interpreted: bool

    def __call__(self, *arrays: Array) -> Array:
        return _jitted(self, *arrays)

    def compute(self, query: Array, key: Array, value: Array, *leaves: Array) -> Array:
        raise NotImplementedError


class Cudnn(_Shipped):
    """cuDNN's kernel: unmasked, causal, or causal in a window. A CPU runs JAX's model of it."""

    def takes(self, query: Any, key: Any, value: Any, *leaves: Any) -> bool:
        """Whether it computes this call, and is installed."""
        queries, keys = query.shape[2], key.shape[2]
        band, others = self.scoring.band(queries, keys)
        scale, cap = self.scoring.scale_and_cap() or (0, None)
        causal = queries == keys and band.low <= band.high == 0
        if (
            not (causal or band == (1 - queries, keys - 1))
            or (others or scale <= 0 or cap or self.scoring.keep < 1)
            or query.dtype.itemsize != 2
            or (key.shape != value.shape or len(key) != len(query) or key.shape[3] > 128)
        ):
            return False
        try:
            jax.eval_shape(self, query, key, value)
        except (RuntimeError, ValueError):  # JAX knows what this cuDNN and this card refuse.
            return False
        return True

    def compute(self, query: Array, key: Array, value: Array, *leaves: Array) -> Array:
        queries, keys = query.shape[2], key.shape[2]
        band, _ = self.scoring.band(queries, keys)
        scale, _ = self.scoring.scale_and_cap() or (1, None)
        windowed = band.low > 1 - queries
        dtype = np.float32 if self.interpreted else query.dtype
        result = jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2).astype(dtype) for x in (query, key, value)),
            scale=scale,
            is_causal=band.high < keys - 1,
            local_window_size=(-band.low, 0) if windowed else None,
            implementation="xla" if self.interpreted else "cudnn",
        )
        return result.swapaxes(1, 2).astype(query.dtype)


class Splash(_Shipped):
    """The TPU's kernel: any band, padding and packed sequences, and a soft cap."""

    def takes(self, query: Any, key: Any, value: Any, *leaves: Any) -> bool:
        """Whether it computes this call."""
        sizes = query.shape[2], key.shape[2]
        band, others = self.scoring.band(*sizes)
        pairs = [term for term in others if _axes(term, leaves) == {2, 3}]
        return (
            query.dtype == "bfloat16"
            and key.shape[:3] == value.shape[:3]
            and self.scoring.keep == 1
            and self.scoring.scale_and_cap() is not None
            and band.low <= band.high
            and not (self.scoring.empty_is_nan and (others or not band.covers(*sizes)))
            and all(1 not in _axes(term, leaves) for term in others)
            and len(pairs) < 2
            and all(_segments(term, leaves) for term in pairs)
        )

    def compute(self, query: Array, key: Array, value: Array, *leaves: Array) -> Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        (batch, heads, queries, _), (keys, width) = query.shape, value.shape[2:]
        scale, cap = self.scoring.scale_and_cap() or (1, None)
        band, others = self.scoring.band(queries, keys)
        longest = SPLASH_BLOCKS[max(query.shape[3], width) > 128]
        blocks = [_block(size, longest) for size in (queries, keys)]
        padded = queries + -queries % blocks[0], keys + -keys % blocks[1]
        low, high = band.low > 1 - queries, band.high < keys - 1
        window = -band.low if low else None, band.high if high else None
        mask = splash.LocalMask(padded, window, 0) if low or high else splash.FullMask(padded)
        rows, columns = (min(block, SPLASH_BLOCKS[1]) for block in blocks)
        # The fused backward pass would keep a gradient of all queries for each block of keys.
        sizes = splash.BlockSizes(
            blocks[0], blocks[1], block_kv_compute=columns, block_q_dkv=rows, block_kv_dkv=columns,
            block_q_dq=rows, block_kv_dq=columns,
        )  # fmt: skip
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=sizes,
            attn_logits_soft_cap=cap,
            interpret=self.interpreted,
        )
        ids = sinks = None
        if others or (padded[1] > keys and queries + band.high > keys):
            ids = splash.SegmentIds(*_ids(others, leaves, batch, (queries, keys), padded))
        if ids is not None or not band.covers(*padded):
            sinks = jnp.full(heads, _SINK, np.float32)  # It takes a row that sees nothing.
        if others:
            live = functools.partial(self.scoring.live, leaves, (queries, keys))
            kernel.fwd_mask_info = _skipping(kernel.fwd_mask_info, live(blocks), 2)
            kernel.dq_mask_info = _skipping(kernel.dq_mask_info, live((rows, columns)), 2)
            kernel.dkv_mask_info = _skipping(kernel.dkv_mask_info, live((rows, columns)), 1)

        def whole(x: Array, length: int) -> Array:
            more = -x.shape[3] % (64 if x.shape[3] <= 64 else 128)
            x = jnp.broadcast_to(x, (batch, *x.shape[1:]))
            return jnp.pad(x, [(0, 0), (0, 0), (0, length - x.shape[2]), (0, more)])

        query = (query.astype(np.float32) * np.float32(scale)).astype(query.dtype)
        arrays = whole(query, padded[0]), whole(key, padded[1]), whole(value, padded[1])
        return jax.vmap(functools.partial(kernel, sinks=sinks))(*arrays, ids)[..., :queries, :width]


def _block(size: int, longest: int) -> int:
    """The longest block that adds at most an eighth of padding."""
    fitting = (n for n in SPLASH_BLOCKS if n <= longest and -size % n <= size // 8)
    return next(fitting, SPLASH_BLOCKS[-1])


def _axes(term: Term, leaves: Sequence[Any]) -> set[int]:
    """The axes of the scores, other than the batch, along which a term varies."""
    axes = {axis for part in term for axis, op in ((2, "row"), (3, "column")) if part.op == op}
    shapes = [leaves[part.args[0]].shape for part in term if part.op == "leaf"]
    return axes | {axis for shape in shapes for axis in (1, 2, 3) if shape[axis] > 1}


def _segments(term: Term, leaves: Sequence[Any]) -> list[Term] | None:
    """The ids of the queries and of the keys, for a condition that says that they are equal."""
    if term.op != "eq" or term.args[0].dtype != "int32":
        return None
    sides = sorted(term.args, key=lambda side: 3 in _axes(side, leaves))
    return sides if [_axes(side, leaves) for side in sides] == [{2}, {3}] else None


def _ids(
    conditions: Sequence[Term], leaves: Sequence[Array], batch: int, sizes: Any, padded: Any
) -> list[Array]:
    """Ids of queries and of keys that are equal just where the conditions hold."""
    found = []
    for side, size in enumerate(sizes):

        def along(term: Term, size: int = size) -> Array:
            def atom(term: Term) -> Array:
                if term.op != "leaf":
                    return jnp.arange(size, dtype=np.int32)
                return leaves[term.args[0]].reshape(len(leaves[term.args[0]]), -1)

            return jnp.broadcast_to(evaluate(term, atom), (batch, size))

        ids, seen = jnp.zeros((batch, size), np.int32), jnp.ones((batch, size), bool)
        for term in conditions:
            if (axes := _axes(term, leaves)) == {2, 3}:
                ids = along((_segments(term, leaves) or [])[side])
            elif (3 in axes) == side:
                seen &= along(term)
        nobody = np.int32(-(2**31) + side)
        more = [(0, 0), (0, padded[side] - size)]
        found.append(jnp.pad(jnp.where(seen, ids, nobody), more, constant_values=nobody))
    return found


def _skipping(info: Any, live: Array, along: int) -> Any:
    """Splash's plan of its steps, without those that are empty for the whole batch."""
    tiles = info.data_next.astype(np.int32)  # For each step, its tile on the axis `along`.
    needed = jnp.take_along_axis(live.any(0, keepdims=True), tiles, along, mode="clip")
    return info._replace(block_mask=jnp.where(needed, info.block_mask, 0))


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    """What the kernels have to be traced under, in the backward pass too."""
    with jax.enable_x64(False), jax.default_matmul_precision(None):
        yield


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(kernel: _Shipped, *arrays: Array) -> Array:
    with _settings():
        return kernel.compute(*arrays)


def _forward(kernel: _Shipped, *arrays: Array) -> Any:
    with _settings():
        return jax.vjp(kernel.compute, *arrays)


def _backward(kernel: _Shipped, pull_back: Any, cotangent: Array) -> Any:
    with _settings():
        return pull_back(cotangent)


_differentiable.defvjp(_forward, _backward)
_jitted = jax.jit(_differentiable, static_argnums=0)
