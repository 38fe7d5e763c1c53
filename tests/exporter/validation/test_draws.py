"""Random numbers, and what else changes from call to call."""

import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.exporter.validation.planting import failed_export, file_of, rejection, summary_of
from tests.onnx_files import model_from

SAMPLES = {
    "normal": lambda x: torch.randn_like(x) - torch.normal(x, 2.0) + torch.empty(6).normal_(1, 3),
    "uniform": lambda x: torch.rand(4, 1) * x + torch.empty_like(x).uniform_(-2, 3) + torch.rand_like(x.half()),
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout1d(x[None], 0.4) + F.alpha_dropout(x, 0.2, True),
    "bernoulli": lambda x: x.sigmoid().bernoulli() + torch.empty_like(x).bernoulli_(0.2),
    "integers": lambda x: x[torch.randperm(4)] + torch.randint(-3, 9, (6,)) + torch.randint_like(x, 5),
    "choice": lambda x: F.gumbel_softmax(x) + x.softmax(1).multinomial(1),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_both_sides_get_the_same_draws(kind):
    sample, x = SAMPLES[kind], torch.randn(4, 6)
    report = exporter.validate(sample, file_of(sample, x), x)
    assert (report.passed, report.notes) == (True, ())
    assert "values differ" in rejection(sample, file_of(lambda x: sample(x) * 1.01, x), x)


def test_draws_are_paired_at_other_sizes():
    summary = summary_of(lambda x: x + torch.randn_like(x), torch.randn(3), dynamic_shapes=[{0: "n"}])
    assert "sets of inputs" in summary
    assert "unchecked" not in summary


def test_another_exporter_may_derive_a_distribution_in_its_own_way():
    file = model_from("g (float[8] x) => (float[8] y) { u = RandomUniformLike(x) l = Log(u) y = Neg(l) }")
    x = torch.rand(8)
    assert "unchecked" in exporter.validate(lambda x: x.clone().exponential_(), file, x).summary()
    assert not exporter.validate(lambda x: -torch.rand_like(x).log(), file, x).notes


def test_two_draws_are_not_one():
    def twice(x):
        return x + torch.randn_like(x) * 2 - torch.randn_like(x)

    x = torch.randn(8)
    rejection(twice, file_of(lambda x: x + torch.randn_like(x) + 0 * torch.randn_like(x), x), x)


@pytest.mark.parametrize("opset", [21, 22])
@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: torch.poisson(x * 0 + 3)])
def test_a_little_noise_hides_no_fault(noise, opset):
    def right(x):
        return x.sin() + 1e-6 * noise(x)

    x = torch.randn(16)
    assert exporter.validate(right, file_of(right, x, opset_version=opset), x).passed
    rejection(right, file_of(lambda x: 1000 * x.cos() + 1e-6 * noise(x), x, opset_version=opset), x)


def test_draws_that_cannot_be_paired_are_counted_and_the_rest_is_checked():
    def noisy(x, factor=2):
        return torch.poisson(x + 1000), x * factor

    x = torch.randn(5)
    assert "values unchecked, off by up to" in summary_of(noisy, x)
    assert "output_1" in rejection(noisy, file_of(lambda x: noisy(x, 3), x), x)
    assert "shape is" in rejection(noisy, file_of(lambda x: (noisy(x)[0][1:], x * 2), x), x)


def test_a_file_that_froze_a_draw_is_rejected():
    x = torch.randn(5)
    assert "no random op" in rejection(lambda x: x + torch.rand_like(x), file_of(lambda x: x + 0.5, x), x)


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)
        self.eval()

    def forward(self, x):
        return x + float(self.generator.normal())


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (lambda x: x + random.random(), "random.random()"),
        (lambda x: x + np.random.rand(), "np.random.rand()"),
        (lambda x: x + np.random.default_rng().normal(), "default_rng()"),
    ],
)
def test_a_draw_in_python_is_refused_with_its_line(model, line):
    message = str(failed_export(model, (torch.rand(3),)))
    assert "draws from NumPy or `random` at test_draws.py:" in message
    assert line in message


def seeds_too_late(x):
    drawn = np.random.randint(10**9)
    np.random.seed(0)
    return x * (drawn != 0)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 0 if random.random() < 1e-9 else x,
        lambda x: x * 0 if random.randint(0, 10**9) == 0 else x,
        lambda x: x * 0 if random.Random().random() < 1e-9 else x,
        lambda x: x * 0 if np.random.rand() < 1e-9 else x,
        lambda x: x * 0 if np.random.randint(10**9) == 0 else x,
        lambda x: x * 0 if np.random.default_rng().random() < 1e-9 else x,
        seeds_too_late,
    ],
)
def test_a_draw_that_seldom_matters_is_rejected_too(model):
    with pytest.raises(exporter.ValidationError, match=r"would repeat one draw\n    at \S*test_draws.py:\d+: .*random"):
        exporter.export(model, torch.rand(3))


def test_draws_that_cannot_matter_or_are_seeded_pass():
    def drops_layers_in_training(x, training=False):
        first, second = np.random.uniform(0, 1), random.uniform(0, 1)
        x = x + 1 if not training or first > 0.1 else x
        x = x * 2 if second < 0.1 and training else x
        return x * 3 if random.random() < 0.0 or np.random.rand() >= 1 else x

    def seeded(x):
        random.seed(1)
        np.random.seed(2)
        own = np.random.RandomState(3).rand() + np.random.default_rng(1).random() + random.Random(4).random()
        return x * random.random() + random.randint(0, 5) + np.random.rand() + float(np.random.randn()) + own

    for model in (drops_layers_in_training, seeded):
        exported = exporter.export(model, torch.rand(3))
        torch.testing.assert_close(exported(torch.ones(3)), model(torch.ones(3)))


class Warmup(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.calls = steps, 0
        self.eval()

    def forward(self, x):
        self.calls += 1
        return x * 2 if self.calls > self.steps else x + 1


def test_a_generator_that_the_model_holds_is_refused_with_its_line():
    with pytest.raises(exporter.CaptureError, match=r"(?s)'generator'.*self.generator.normal"):
        exporter.export(Jitter(), (torch.rand(3),))


def test_a_counter_that_another_exporters_file_lacks_is_named():
    x = torch.rand(3)
    assert "changes 'calls' from 0 to 1" in rejection(
        Warmup(1), model_from("g (float[3] x) => (float[3] y) <float one = {1}> { y = Add(x, one) }"), x
    )


def test_a_model_that_moves_by_itself_earns_no_tolerance():
    assert "other results on each call" in str(
        failed_export(lambda x: x + time.perf_counter_ns() % 10**6, (torch.rand(3),))
    )
