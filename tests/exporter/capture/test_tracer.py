"""What a trace knows, and what it leaves behind."""

import functools
import logging
import random
import threading

import pytest
import torch
from torch import nn

import exporter
from exporter.capture.capturing import capture
from exporter.graph.origin import Origin
from tests.support import assert_exports, assert_same, op_counts, ramp


def test_each_write_reaches_the_next_item_and_mask_count():
    def program(x, first, second):
        end, mask = torch.zeros_like(first), x > 0
        end += first
        before = x[: end.item()].sum(), x[mask].sum()
        end += second
        mask &= x > second
        return before, x[: end.item()].sum(), x[mask].sum()

    assert_exports(
        program, ramp(8), torch.tensor(2), torch.tensor(0), more=[(ramp(8), torch.tensor(2), torch.tensor(3))]
    )


def test_chained_slices_make_a_linear_number_of_expressions():
    convolution = nn.Conv1d(1, 1, 3, padding=1)

    def chain(depth, x):
        for _ in range(depth):
            x = convolution(x)[..., 2:]
            x = torch.cat([x, x[..., :2]], -1)
        return x

    def expressions(depth):
        captured = capture(functools.partial(chain, depth), (ramp(1, 1, 9),), dynamic_shapes=[{2: "n"}])
        return captured.program.symbols.next_serial

    assert expressions(80) < 5 * expressions(20)
    assert_exports(functools.partial(chain, 80), ramp(1, 1, 9), dynamic=[[2]], more=[(ramp(1, 1, 4),)])


def test_a_tensor_that_a_cache_keeps_is_real_afterwards():
    identity = functools.lru_cache(torch.eye)

    def program(x):
        return x @ identity(2) if x.sum() > 0 else -x @ identity(2)

    exporter.export(program, (ramp(2, 2),), verify=False)
    assert type(identity(2)) is torch.Tensor
    assert_same(program(ramp(2, 2)), ramp(2, 2))


def test_another_thread_is_left_alone(caplog, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # any torch.compile turns it off
    found = {}

    def other():
        logging.getLogger("other").warning("still heard")
        found["draw"], found["sum"] = random.random(), (torch.ones(2) + 1).tolist()
        with pytest.raises(ValueError, match="scale"):
            torch.distributions.Normal(0.0, -1.0)
        found["checked"] = True

    def program(x):
        if not found:
            go.set()
            thread.join()
        return torch.distributions.Normal(x, x).log_prob(x)

    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and other())
    thread.start()
    exporter.export(program, (ramp(2),), verify=False)
    assert ("still heard" in caplog.text, found["sum"], found["checked"]) == (True, [2, 2], True)
    assert random.random() != found["draw"]


class ActNorm(nn.Module):
    def __init__(self, initialized):
        super().__init__()
        self.register_buffer("shift", ramp(2))
        self.register_buffer("initialized", torch.tensor(initialized))
        self.register_buffer("repeats", torch.tensor([1, 2]))

    def forward(self, x):
        if not self.initialized:
            self.shift.copy_(-x.mean(0))
            self.initialized.fill_(1)
        return (x + self.shift).repeat(*(self.repeats + 1).tolist()) * float(self.repeats.numpy().max())


def test_a_value_that_depends_on_weights_alone_is_known():
    exported = assert_exports(ActNorm(1), ramp(3, 2))
    assert "If" not in op_counts(exported)
    assert [value.name for value in exported.model.graph.inputs] == ["x"]


def test_a_weight_that_the_model_writes_is_not_known():
    model = ActNorm(0).eval()
    exported = exporter.export(model, (ramp(3, 2),))
    for x in (ramp(3, 2) * 5, ramp(3, 2)):
        assert_same(exported(x), model(x))


def test_steps_have_the_same_names_each_time():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)).eval()
    first, second = (exporter.export(model, (ramp(3, 2),), dynamic_shapes=[{0: "n"}], verify=False) for _ in range(2))
    assert first.model_proto == second.model_proto
    origins = [Origin.of(node) for node in first.model.graph]
    assert [(one.step, one.module) for one in origins] == [("linear", "0"), ("relu", "1"), ("linear_1", "2")]
