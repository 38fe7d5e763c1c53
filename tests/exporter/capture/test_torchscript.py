import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.support import assert_exports, op_counts

if not hasattr(torch.jit, "script"):
    pytest.skip("this PyTorch cannot make TorchScript", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore")
R = torch.randn


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 2)

    def forward(self, image):
        x = F.interpolate(self.norm(self.conv(image)).relu(), scale_factor=2.0)
        batch, channels, height, width = x.shape
        x = F.adaptive_avg_pool2d(x, 1) + x[:, :, : height // 2].to(torch.float64).float().mean() / width
        return {"logits": self.head(x.view(batch, channels))}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4, batch_first=True), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x = self.lstm(x)[0]
        return self.attention(x, x, x)[0]


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, _: torch.jit.script(model),
        lambda model, x: reloaded(torch.jit.trace(model, x, strict=False)),
        lambda model, _: nn.Sequential(nn.Tanh(), torch.jit.freeze(torch.jit.script(model))),
    ],
    ids=["scripted", "traced", "frozen inside"],
)
def test_sizes_stay_dynamic(convert):
    x = R(2, 3, 8, 8)
    assert_exports(convert(Image().eval(), x), x, dynamic=[[0, 2, 3]], more=[(R(3, 3, 5, 11),)], verify=True)


def test_scripted_layers():
    model = torch.jit.script(Recurrent().eval())
    assert_exports(model, R(2, 5, 4), dynamic=[[0, 1]], more=[(R(3, 7, 4),)])


def test_inputs_and_weights_keep_their_names():
    graph = exporter.export(torch.jit.script(Image().eval()), R(2, 3, 8, 8), verify=False, optimize=False).model.graph
    assert graph.inputs[0].name == "image"
    assert "conv.weight" in graph.initializers


def branching(x: torch.Tensor, limit: float = 9.0):
    assert x.dim() == 2 and x.size(0) < 100, f"too long: {x.size(0)}"
    if x.sum() < 0:
        return x.sum(1)
    rows: list[torch.Tensor] = []
    for i in range(1, x.size(0)):
        rows.append(x[i].sum() * i)
    while x.abs().max() < limit:
        x = x * 2
    return x.sum(1) + torch.stack(rows).sum()


def test_branches_and_loops_are_kept():
    script = torch.jit.script(branching)
    more = [(-torch.ones(2, 3),), (torch.rand(6, 3) / 50,)]
    counts = op_counts(assert_exports(lambda x: script(x) + 1, torch.rand(4, 3), dynamic=[[0]], more=more))
    assert (counts["If"] >= 1, counts["Loop"]) == (True, 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x
        return self.total


def test_an_assignment_is_refused():
    with pytest.raises(exporter.CaptureError, match="assigns to the attribute 'total'"):
        exporter.export(torch.jit.script(Counting().eval()), R(2))


def over_rows(x: torch.Tensor, cuts: torch.Tensor):
    state, states = torch.zeros(x.size(1), dtype=x.dtype, device=x.device), []
    for row in x.unbind(0):
        state = (state + row).tanh()
        states += [state]
    return torch.vstack(states), torch.hstack(states), x.tensor_split(cuts)[1]


@pytest.mark.parametrize("convert", [lambda function: function, torch.jit.script], ids=["python", "scripted"])
def test_a_dynamic_number_of_pieces(convert):
    more = [(R(7, 2), torch.tensor([1, 6]))]
    assert_exports(convert(over_rows), R(5, 2), torch.tensor([2, 3]), dynamic=[[0], None], more=more)
