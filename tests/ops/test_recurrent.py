"""Recurrent layers run as scans and equal eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from with_gradients import compiled, matches

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(3, 4, 2, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    matches(LAYERS[name](), torch.randn(5, 2, 3))


def test_unbatched_input_with_a_state():
    matches(nn.GRU(3, 4, 2), torch.randn(5, 3), torch.randn(2, 4))


def test_the_program_does_not_grow_with_the_sequence():
    fast = compiled(nn.LSTM(3, 4))
    with torch.no_grad():
        short, long = (fast.lower(torch.randn(n, 2, 3)).as_text().count("\n") for n in (5, 500))
    assert long < 1.2 * short  # A few lines may go to a kernel for the longer one.


@pytest.mark.slow
def test_dropout_acts_between_layers_in_training_only():
    x = torch.randn(5, 2, 3)
    matches(nn.GRU(3, 4, 2, dropout=1.0), x)
    matches(nn.GRU(3, 4, 2, dropout=0.5).eval(), x, grad=False)
    fast = compiled(nn.GRU(3, 16, 2, dropout=0.5))
    with torch.no_grad():
        first, second = fast(x)[1], fast(x)[1]
    assert torch.equal(first[0], second[0])
    assert not torch.equal(first[1], second[1])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, bidirectional=True)

    def forward(self, x, lengths):
        output, last = self.lstm(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, True, -1.0, total_length=6), last


@pytest.mark.slow
def test_packed_sequences_follow_their_lengths():
    model, x = Packed(), torch.randn(3, 5, 3)
    fast = compiled(model, strict=False)
    for lengths in ([2, 5, 3], [4, 1, 5], [1, 2, 2]):
        matches(model, x, torch.tensor(lengths), fast=fast)
    with pytest.raises(RuntimeError, match="greater than 0"):
        fast(x, torch.tensor([0, 2, 3]))
