import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support import assert_exports, op_counts

LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True),
    "GRU": lambda: nn.GRU(3, 5, num_layers=2, bias=False, batch_first=True),
    "RNN": lambda: nn.RNN(3, 5, nonlinearity="relu", bidirectional=True, batch_first=True),
    "Loop": lambda: nn.LSTM(3, 5, proj_size=2, bidirectional=True, batch_first=True),
}


@pytest.mark.parametrize("op_type", LAYERS)
def test_dynamic_time_and_batch(op_type):
    more = [(torch.randn(3, 9, 3),), (torch.randn(1, 1, 3),), (torch.randn(0, 2, 3),)]
    exported = assert_exports(LAYERS[op_type](), torch.randn(2, 4, 3), dynamic=[[0, 1]], more=more)
    assert op_counts(exported)[op_type] == (1 if op_type == "RNN" else 2)


def test_float64_with_an_initial_state_and_no_batch():
    x, state, longer = (torch.randn(shape, dtype=torch.float64) for shape in [(4, 3), (2, 5), (7, 3)])
    assert_exports(nn.GRU(3, 5, bidirectional=True).double(), x, state, dynamic=[[0], None], more=[(longer, state)])


class Packed(nn.Module):
    def __init__(self, layer, enforce_sorted):
        super().__init__()
        self.layer, self.enforce_sorted = layer, enforce_sorted

    def forward(self, x, lengths):
        outputs, state = self.layer(pack_padded_sequence(x, lengths, True, self.enforce_sorted))
        return pad_packed_sequence(outputs, True, -1.0), pad_packed_sequence(outputs, total_length=x.shape[1]), state


@pytest.mark.parametrize("op_type", LAYERS)
def test_packed_sequences(op_type):
    ordered = op_type == "GRU"
    more = [(torch.randn(4, 7, 3), torch.tensor([6, 6, 3, 1] if ordered else [3, 6, 1, 6]))]
    args = torch.randn(2, 4, 3), torch.tensor([4, 2])
    assert_exports(Packed(LAYERS[op_type](), ordered), *args, dynamic=[[0, 1], [0]], more=more)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    state = torch.randn(2, 5)
    assert_exports(cell(3, 5), torch.randn(2, 3), (state, state * 2) if cell is nn.LSTMCell else state)
