"""Large state waits in a temporary file, and the session holds none of it."""

import pytest
import torch
from torch import nn

import exporter
from exporter.runtime import initial_state
from tests.support import assert_same, ramp


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.half_total = nn.Buffer(ramp(40, 3)), nn.Buffer(ramp(3, dtype=torch.float16))
        self.calls, self.empty = nn.Buffer(torch.tensor(7)), nn.Buffer(torch.zeros(0, 3))

    def forward(self, x):
        self.empty.add_(x)
        return self.total.add_(x) * self.calls.add_(1) + self.half_total.add_(x)


@pytest.mark.parametrize("limit", [16, 1 << 20])
def test_state_outlives_its_file(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(initial_state, "MOST_BYTES_IN_MEMORY", limit)
    model, x, path = Totals().eval(), ramp(3), tmp_path / "model.onnx"
    exporter.export(model, (x,), path, verify=False)
    runner = exporter.load(path, "cpu")
    assert bool(runner._session._session.get_overridable_initializers()) == (limit > 16)
    path.write_bytes(b"overwritten")
    first, second = model(x), model(x)
    assert_same([runner(x), runner(x), runner.run({"x": x})["output"]], [first, second, first])
    runner.reset()
    assert_same(runner(x), first)
