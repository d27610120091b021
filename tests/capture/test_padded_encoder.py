"""nn.TransformerEncoder, whose results at padded positions depend on the path that it takes."""

import pytest
import torch
from helpers import agree, pair
from torch import nn

RIGHT = torch.arange(5) >= torch.tensor([[3], [5]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_padded_positions_are_as_in_eager(nested, grad):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=nested)
    nn.init.normal_(encoder.norm.bias)
    fast, reference = pair(encoder.eval(), strict=True)
    with torch.set_grad_enabled(grad):
        for padding in (RIGHT, RIGHT.flip(1), RIGHT.flip(0)):
            agree(fast, reference, torch.randn(2, 5, 8), src_key_padding_mask=padding)
    assert fast.stats.traces == 1
    assert not encoder.layers[-1]._forward_hooks
