import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import exporter

COUNT = 4000

SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "complex randn": lambda x: torch.randn_like(x, dtype=torch.complex64).imag,
    "two draws differ": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "randint": lambda x: torch.randint(-2, 3, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 7),
    "low bits of a wide randint": lambda x: torch.randint(2**62, x.shape) % 4,
    "random_": lambda x: x.to(torch.int8).random_(),
    "uniform_": lambda x: x.clone().uniform_(-3, 1),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal": lambda x: torch.normal(x, 2.0) + torch.normal(1.0, x) + torch.normal(x, x),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.7),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(x) + 2 * x.clone().bernoulli_(0.8),
    "multinomial": lambda x: torch.multinomial(x[:, None] * torch.tensor([1, 0, 5, 2]), 2)[:, 1],
    "multinomial with replacement": lambda x: torch.multinomial(x[:4] * torch.tensor([1, 0, 5, 2]), COUNT, True),
    "poisson": lambda x: torch.poisson(x * 20),
    "gamma": lambda x: distributions.Gamma(x, 2.0, validate_args=False).sample(),
    "dropout": lambda x: F.dropout(x, 0.2).round(decimals=3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.2, training=True).round(decimals=3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.2, True)[1],
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


@pytest.fixture(autouse=True)
def _seeded_runtime():
    onnxruntime.set_seed(1)


def distance(one, other):
    """Kolmogorov and Smirnov's: the largest gap between two empirical distribution functions."""
    one, other = one.double().sort().values, other.double().sort().values
    points = torch.cat([one, other])
    below = [torch.searchsorted(sample, points, right=True) / len(sample) for sample in (one, other)]
    return (below[0] - below[1]).abs().max()


@pytest.mark.parametrize("opset", [21, 23])
def test_samples_follow_eager_distributions_and_change_from_run_to_run(opset):
    def sample(x):
        return {name: sampler(x) for name, sampler in SAMPLERS.items()}

    exported = exporter.export(sample, (torch.full((9,), 0.3),), dynamic_shapes=[{0: "count"}], opset_version=opset)
    x = torch.full((COUNT,), 0.3)
    first, second = exported(x), exported(x)
    for name, expected in sample(x).items():
        assert (first[name].dtype, first[name].shape) == (expected.dtype, expected.shape), name
        assert not torch.equal(first[name], second[name]), name
        # Equal distributions get this far apart once in 1e10 times.
        assert distance(first[name], expected) < 0.077, name


def test_noise_of_a_static_shape_is_not_folded_into_a_constant():
    exported = exporter.export(lambda x: (x + torch.randn(50), torch.randperm(50)), (torch.zeros(50),))
    (noise, order), (other_noise, other_order) = exported(torch.zeros(50)), exported(torch.zeros(50))
    assert not torch.equal(noise, other_noise)
    assert not torch.equal(order, other_order)
    assert order.sort().values.tolist() == list(range(50))


def test_half_precision_noise_stays_below_one():
    x = torch.zeros(20_000, dtype=torch.bfloat16)
    assert exporter.export(torch.rand_like, (x,))(x).max() < 1


def test_feature_dropout_drops_whole_channels():
    x = torch.ones(8, 16, 3, 3)
    channels = exporter.export(lambda x: F.dropout2d(x, 0.5), (x,))(x).flatten(2)
    assert torch.equal(channels.amin(2), channels.amax(2))
    assert channels.unique().tolist() == [0, 2]
