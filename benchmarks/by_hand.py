"""The layers of `layers.py` as one would write them in JAX, with the kernels that it ships."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.layers import Layers

Weights = dict[str, Array]


def _splash(
    q: Array, k: Array, v: Array, segments: Array | None, causal: bool, **more: Any
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = q.shape
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    side = min(length, 1024)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=splash.BlockSizes(side, side), **more
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    heads_first = (x.swapaxes(1, 2) for x in (q * width**-0.5, k, v))
    return jax.vmap(kernel)(*heads_first, ids).swapaxes(1, 2)


def _triton(q: Array, k: Array, v: Array, segments: Array | None, causal: bool) -> Array:
    from jax.experimental.pallas.ops.gpu.attention import mha

    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return mha(q, k, v, segments, sm_scale=q.shape[-1] ** -0.5, causal=causal)


def cudnn(q: Array, k: Array, v: Array, segments: Array | None, causal: bool) -> Array:
    """Attention by cuDNN, which takes padding at the front only as a whole mask."""
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation="cudnn"
    )


ATTENTION = {"tpu": _splash, "cuda": _triton}


def _linear(x: Array, w: Weights, name: str) -> Array:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _norm(x: Array, w: Weights, name: str) -> Array:
    """A layer norm if it has a bias, and otherwise by the root mean square."""
    wide, bias = x.astype(jnp.float32), w.get(f"{name}.bias")
    wide = wide if bias is None else wide - wide.mean(-1, keepdims=True)
    unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return unit.astype(x.dtype) * w[f"{name}.weight"] + (0 if bias is None else bias)


def _rotated(x: Array, frequencies: Array) -> Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies.astype(jnp.float32)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _experts(x: Array, w: Weights, name: str, count: int) -> Array:
    rows, up = x.reshape(-1, x.shape[-1]), w[f"{name}.experts.gate_up_proj"]
    shares, chosen = jax.lax.top_k(jax.nn.softmax(_linear(rows, w, f"{name}.gate")), count)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(up))
    gate, value = jnp.split(jax.lax.ragged_dot(rows[order // count], up.mT, sizes), 2, -1)
    out = jax.lax.ragged_dot(jax.nn.silu(gate) * value, w[f"{name}.experts.down_proj"].mT, sizes)
    out = out[jnp.argsort(order)].reshape(*shares.shape, -1)
    return (out * shares[..., None]).sum(1).reshape(x.shape)


def _decoder(config: Any, attend: Any, w: Weights, ids: Array, mask: Array | None) -> Array:
    x, frequencies = w["embed_tokens.weight"][ids], w["rotary_emb.inv_freq"]
    for at in (f"layers.{n}" for n in range(config.num_hidden_layers)):
        h = _norm(x, w, f"{at}.input_layernorm")
        shape = *ids.shape, -1, 2 * len(frequencies)
        q, k, v = (_linear(h, w, f"{at}.self_attn.{n}_proj").reshape(shape) for n in "qkv")
        if f"{at}.self_attn.q_norm.weight" in w:
            q, k = _norm(q, w, f"{at}.self_attn.q_norm"), _norm(k, w, f"{at}.self_attn.k_norm")
        h = attend(_rotated(q, frequencies), _rotated(k, frequencies), v, mask, True)
        x += _linear(h.reshape(*ids.shape, -1), w, f"{at}.self_attn.o_proj")
        h = _norm(x, w, f"{at}.post_attention_layernorm")
        if f"{at}.mlp.gate.weight" in w:
            x += _experts(h, w, f"{at}.mlp", config.num_experts_per_tok)
        else:
            gate, value = (_linear(h, w, f"{at}.mlp.{n}_proj") for n in ("gate", "up"))
            x += _linear(jax.nn.silu(gate) * value, w, f"{at}.mlp.down_proj")
    return _norm(x, w, "norm")


def _encoder(config: Any, attend: Any, w: Weights, ids: Array, mask: Array | None) -> Array:
    x = (
        w["embeddings.word_embeddings.weight"][ids]
        + w["embeddings.token_type_embeddings.weight"][0]
    )
    x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x, shape = _norm(x, w, "embeddings.LayerNorm"), (*ids.shape, config.num_attention_heads, -1)
    for at in (f"encoder.layer.{n}" for n in range(config.num_hidden_layers)):
        parts = (_linear(x, w, f"{at}.attention.self.{n}") for n in ("query", "key", "value"))
        h = attend(*(part.reshape(shape) for part in parts), mask, False).reshape(x.shape)
        x += _linear(h, w, f"{at}.attention.output.dense")
        x = _norm(x, w, f"{at}.attention.output.LayerNorm")
        h = jax.nn.gelu(_linear(x, w, f"{at}.intermediate.dense"), approximate=False)
        x = _norm(x + _linear(h, w, f"{at}.output.dense"), w, f"{at}.output.LayerNorm")
    return x


def function_of(layers: Layers, attend: Any) -> Any:
    """`(weights by torch's names, ids, mask or None) -> the last hidden state`."""
    config = layers.config
    return functools.partial(_encoder if config.model_type == "bert" else _decoder, config, attend)


def lower(layers: Layers, device: Any, platform: str) -> jax.stages.Lowered:
    """The program of a call."""
    model, inputs = layers.build()
    like = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(device)
    )
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = {name: like(tuple(x.shape), jnp.bfloat16) for name, x in state.items()}
    ids = like(tuple(inputs["input_ids"].shape), jnp.int32)
    function = jax.jit(function_of(layers, ATTENTION[platform]))
    return function.lower(weights, ids, ids if layers.padded else None)
