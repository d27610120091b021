"""The benchmark's hand-written layers compute what the models do, so that it compares equals."""

import jax
import numpy as np
import pytest
import torch
from architectures import settings

from benchmarks import by_hand
from benchmarks.layers import LAYERS

pytestmark = pytest.mark.sweep


def plain_attention(q, k, v, segments, causal):
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal)


@pytest.mark.parametrize("name", ["llama_8k", "experts", "bert_padded"])
@torch.no_grad()
def test_results(name):
    small = settings(LAYERS[name].kind.config_class, initializer_range=0.3)
    layers = LAYERS[name]._replace(settings=small)
    model = layers.kind(layers.config).eval()
    ids, mask = torch.randint(8, 64, (2, 5)), torch.ones(2, 5, dtype=torch.long).triu()
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = {key: jax.numpy.asarray(x.detach().numpy()) for key, x in state.items()}
    got = jax.jit(by_hand.function_of(layers, plain_attention))(weights, ids.numpy(), mask.numpy())
    want, kept = model(ids, attention_mask=mask)[0].numpy(), mask.bool().numpy()
    np.testing.assert_allclose(got[kept], want[kept], atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_the_tpus_kernel_is_called_rightly(causal):
    q, k, v = (jax.random.normal(jax.random.key(n), (2, 128, 2 - (n > 0), 128)) for n in range(3))
    segments = (np.arange(128) >= np.array([[0], [7]])).astype(np.int32)
    got = by_hand.ATTENTION["tpu"](q, k, v, segments, causal, interpret=True)
    np.testing.assert_allclose(got, plain_attention(q, k, v, segments, causal), atol=1e-4)
