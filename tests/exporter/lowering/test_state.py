import copy

import pytest
import torch
from torch import nn

import exporter
from tests.support import assert_same, ramp


class Stateful(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.step(self, x)


def assert_follows(model, x, names):
    reference = copy.deepcopy(model)
    exported = exporter.export(model, (x,))
    assert {output.name for output in exported.model.graph.outputs[1:]} == {f"{name}.updated" for name in names}
    with torch.no_grad():
        expected = [reference(x).clone() for _ in range(3)]
    assert_same([exported(x) for _ in range(3)], expected)
    exported.reset()
    assert_same(exported(x), expected[0])


def test_a_buffer_written_through_a_view():
    model = Stateful(lambda self, x: self.rows.t()[0].add_(x).sum() + self.rows, rows=ramp(3, 2))
    assert_follows(model.eval(), ramp(3), ["rows"])


def test_a_default_is_not_taken_for_a_constant():
    model = Stateful(lambda self, x: x[self.at] * self.at.add_(1), at=torch.tensor([0]))
    assert_follows(model.eval(), ramp(5), ["at"])


def test_buffers_that_share_memory():
    whole = ramp(8)
    model = Stateful(lambda self, x: self.left.add_(x) * 0 + self.right, left=whole[:5], right=whole[3:])
    assert_follows(model.eval(), ramp(5), ["left", "right"])


def reassign(self, x):
    self.total = self.total + x
    return self.total * 2


def test_a_nested_buffer_that_is_given_a_new_tensor():
    assert_follows(nn.Sequential(Stateful(reassign, total=ramp(3))).eval(), ramp(3), ["0.total"])


@pytest.mark.parametrize("step", [reassign, lambda self, x: self.total.reshape(-1).add_(x) * 2])
def test_a_plain_attribute_is_state_too(step):
    model = Stateful(step).eval()
    model.total = ramp(3)
    assert_follows(model, ramp(3), ["total"])


def test_a_complex_buffer():
    model = Stateful(lambda self, x: self.phase.mul_(1j) * x, phase=torch.randn(3, dtype=torch.complex64))
    assert_follows(model.eval(), ramp(3), ["phase"])


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)])
def test_running_statistics_in_training_mode(norm):
    model = Stateful(lambda self, x: self.norm(x) + self.norm.running_var[:, None] + self.norm.running_mean[:, None])
    model.norm = norm
    counter = ["norm.num_batches_tracked"] if isinstance(norm, nn.BatchNorm1d) else []
    with pytest.warns(UserWarning, match="training mode"):
        assert_follows(model, torch.randn(4, 3, 5), ["norm.running_mean", "norm.running_var", *counter])


def test_state_that_grows_is_refused():
    def grow(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum()

    with pytest.raises(exporter.UnsupportedError, match=r"attribute 'seen'.*another shape"):
        exporter.export(Stateful(grow, seen=ramp(2)).eval(), (ramp(2),))


def test_a_buffer_transposed_in_place_is_refused():
    with pytest.raises(exporter.CaptureError, match="shape, strides or dtype"):
        exporter.export(Stateful(lambda self, x: self.table.t_() + x, table=ramp(2, 2)).eval(), (ramp(2),))


def test_an_expanded_buffer_written_through_one_row():
    model = Stateful(lambda self, x: self.rows[0].add_(x) * self.rows, rows=ramp(3).expand(2, 3))
    assert_follows(model.eval(), ramp(3), ["rows"])
