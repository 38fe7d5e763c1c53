"""Wrong files that once passed, and right ones that were once rejected."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.exporter.validation.planting import file_of, rejection, summary_of
from tests.onnx_files import model_from


@pytest.mark.parametrize("result", [lambda x: None, lambda x: types.SimpleNamespace(y="text"), lambda x: "text"])
def test_a_result_that_cannot_be_compared_is_no_pass(result):
    x = torch.randn(3)
    assert "nothing to compare" in rejection(result, file_of(torch.neg, x), x)


def test_a_numpy_result_is_compared():
    x = torch.randn(3)
    assert exporter.validate(lambda x: -x.numpy(), file_of(torch.neg, x), x).passed
    assert "values differ" in rejection(lambda x: x.numpy(), file_of(torch.neg, x), x)


def test_what_only_one_side_returns_is_named():
    x = torch.randn(3)
    report = exporter.validate(lambda x: (-x, types.SimpleNamespace(y=x)), file_of(torch.neg, x), x)
    assert "not in the file: the model's result of type 'SimpleNamespace'" in report.summary()
    report = exporter.validate(lambda x: (-x, None), file_of(lambda x: (-x, x + 1), x), x)
    assert "'output_1': not compared" in report.summary()


@pytest.mark.parametrize(
    ("dtype", "scale", "error"), [(torch.float16, 600, 0.05), (torch.bfloat16, 600, 0.3), (torch.float32, 1e5, 1e-3)]
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 7), (64, 7), (8, 200)])
def test_a_score_borrows_no_tolerance_from_the_boxes_beside_it(dtype, scale, error, rows, columns):
    def detect(x, offset=0.0):
        return torch.cat([(x[:, 1:].tanh() + 3) * (scale / 3), x[:, :1].sigmoid() + offset], 1)

    x = torch.randn(rows, columns).to(dtype)
    assert exporter.validate(detect, file_of(detect, x), x).passed
    assert f"{columns - 1}]" in rejection(detect, file_of(lambda x: detect(x, error), x), x)


@pytest.mark.parametrize(
    "filler",
    [
        torch.zeros(2, 8),
        torch.zeros(2, 8, dtype=torch.int64),
        torch.zeros(2, 8, dtype=torch.uint8),
        torch.zeros(2, 8, dtype=torch.bool),
        torch.ones(2, 8, dtype=torch.int32),
        torch.tensor(1.0),
        torch.tensor(1),
        torch.zeros(1),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_filler_beside_real_data_is_varied(filler):
    def right(x, h):
        return x + h

    x, number = torch.randn(2, 8), float(filler.flatten()[0])
    assert exporter.validate(right, file_of(right, x, filler), (x, filler)).passed
    assert "other values" in rejection(right, file_of(lambda x, h: x + number + 0 * h, x, filler), x, filler)


def test_each_filler_is_varied_as_far_as_the_model_allows():
    words, kinds = nn.Embedding(50, 2).eval(), nn.Embedding(2, 2).eval()
    ids = torch.zeros(2, 8, dtype=torch.int64)
    for wrong in (lambda a, b: words(a.clamp(max=1)) + kinds(b), lambda a, b: words(a) + kinds(b * 0)):
        rejection(lambda a, b: words(a) + kinds(b), file_of(wrong, ids, ids.clone()), ids, ids.clone())


def test_a_mask_of_ones_gets_padding_at_fixed_sizes_too():
    x, mask = torch.randn(2, 6), torch.ones(2, 6)
    rejection(lambda x, mask: x * mask, file_of(lambda x, mask: x + 0 * mask, x, mask), x, mask)


def test_the_default_fast_path_of_attention_is_pointed_out():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 8)
    padded = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [3]])}
    assert "default fast path, which treats padding in its own way, 'output' differs by up to" in summary_of(
        model, x, kwargs=padded
    )
    assert "fast path" not in summary_of(model, x)


def test_a_loose_check_says_how_many_values_and_how_far():
    def angles(x):
        return torch.atan2((x * 1.1).sin() - (x * 1.1).sin(), -torch.ones(4))

    x = torch.rand(4)
    report = exporter.validate(angles, file_of(lambda x: x * 0 + torch.tensor([1, 1, 1, -1]) * math.pi, x), x)
    assert "1 value unchecked, off by up to 6.3 (checked loosely" in report.summary()


def normalized_convolution():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16)).eval()


RIGHT = {
    "distances to itself": lambda: (lambda x: torch.cdist(x, x), torch.randn(40, 16)),
    "a norm of a flat image": lambda: (normalized_convolution(), torch.ones(1, 3, 33, 33)),
    "bicubic": lambda: (lambda x: F.interpolate(x, (224, 224), mode="bicubic"), torch.rand(1, 1, 333, 500)),
    "levels": lambda: (lambda x: (x.tanh() * 127.5 + 127.5).to(torch.uint8), torch.randn(64, 64).half()),
    "rounded levels": lambda: (lambda x: (x.tanh() * 100).round(), torch.randn(64, 64).half()),
    "an order of ties": lambda: (lambda x: x.sigmoid().argsort(), (torch.randn(4, 300) * 3).half()),
    "a long variance": lambda: (torch.var, torch.rand(2, 3, 512, 512)),
    "an overflow on the way": lambda: (lambda x: F.soft_margin_loss(x, -x), torch.tensor([4.0, 1.0]).half()),
    "indices that wrap": lambda: (lambda x, at: x.take_along_dim(at, 1), torch.randn(2, 3), torch.zeros(2, 3).long()),
    "the largest integer": lambda: (lambda x: x - 1, torch.full((3,), 2**63 - 1)),
    "a root of a polynomial": lambda: (
        torch.special.chebyshev_polynomial_t,
        torch.tensor([0, 0, 5]),
        torch.tensor([7, 9, 9]),
    ),
    "a spectrum": lambda: (lambda x: torch.fft.fft(x + x.flip(0).roll(1)), torch.randn(12)),
}


@pytest.mark.parametrize("kind", RIGHT)
def test_rounding_raises_no_false_alarm(kind):
    assert summary_of(*RIGHT[kind]()).startswith("passed")


@pytest.mark.parametrize("kind", ["distances to itself", "a norm of a flat image", "bicubic", "levels"])
def test_those_allowances_hide_no_fault(kind):
    model, x = RIGHT[kind]()
    rejection(model, file_of(lambda x: model(x) + (1 if kind == "levels" else 2e-3), x), x)


def test_a_large_result_is_compared_in_every_piece():
    x = torch.rand(2_100_000)
    file = model_from("g (float[2100000] x) => (float[2100000] y) { y = Identity(x) }")
    assert "1 of 2100000 values differ" in rejection(lambda x: torch.cat([x[:-1], x[-1:] + 1e-3]), file, x)
