"""Validation must catch faults that are small, or that touch one channel, one branch, a state or an integer output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from models import zoo
from onnx_ops.core import INT64, op, positions
from tests.exporter.validation.planting import afterwards, failed_export, file_of, plant, rejection


def at_index(axis, index, change):
    return afterwards(lambda x: op.Where(op.Equal(positions(x, axis), index), change(x), x))


def at_the_end(axis, change):
    return afterwards(lambda x: op.Where(op.Equal(positions(x, axis), x.size(axis) - 1), change(x), x))


IN_THE_ZOO = {
    "one logit off by 1e-4": ("bert", "float32", "linear", "predictions.decoder", at_index(2, 77, lambda x: x + 1e-4)),
    "one channel of a norm": (
        "bert",
        "float32",
        "layer_norm",
        "1.output.LayerNorm",
        at_index(2, 5, lambda x: x * 1.002),
    ),
    "one position's embedding": (
        "bert",
        "float32",
        "embedding",
        "position_embeddings",
        at_index(1, 9, lambda x: x * 0.99),
    ),
    "the last row of a batch": ("minilm", "float32", "tanh", "pooler.activation", at_the_end(0, lambda x: x * 1.001)),
    "one dead neuron": (
        "minilm",
        "float32",
        "gelu",
        "0.intermediate.intermediate_act_fn",
        at_index(2, 3, lambda x: x * 0),
    ),
    "the last token": ("gpt2", "float32", "layer_norm", "ln_f", at_the_end(1, lambda x: x + 1e-3)),
    "one head": ("gpt2", "float32", "scaled_dot_product_attention", "h.1.attn", at_index(1, 2, lambda x: x * 1.01)),
    "an error of 1e-4 throughout": ("gpt2", "float32", "linear", "lm_head", afterwards(lambda x: x * 1.0001)),
    "one frequency": ("smollm2", "float32", "sin", "rotary_emb", at_index(2, 0, lambda x: x * 0.9)),
    "only the large values": ("smollm2", "float32", "linear", "lm_head", afterwards(lambda x: op.Min(x, 0.3))),
    "one row of an image": ("resnet50", "float32", "conv2d", "embedder.convolution", at_the_end(2, lambda x: x * 0.9)),
    "one class": ("resnet50", "float32", "linear", "classifier.1", at_index(1, 4, lambda x: x + 1e-4)),
    "one patch": ("vit", "float32", "conv2d", "projection", at_index(3, 1, lambda x: x * 1.05)),
    "one logit in float16": ("bert", "float16", "linear", "predictions.decoder", at_index(2, 77, lambda x: x + 0.02)),
    "one class in float16": ("vit", "float16", "linear", "classifier", at_index(1, 4, lambda x: x + 0.01)),
    "one channel in float16": ("gpt2", "float16", "layer_norm", "ln_f", at_index(2, 5, lambda x: x * 1.1)),
    "one token id": (
        "smollm2",
        "float32",
        "embedding",
        "embed_tokens",
        lambda right, named: right(indices=named["indices"] - op.Equal(positions(named["indices"], 1), 17).to(INT64)),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", IN_THE_ZOO)
def test_a_small_fault_in_a_real_architecture_is_caught(kind, monkeypatch):
    name, dtype, victim, module, fault = IN_THE_ZOO[kind]
    example = zoo.load(name, tiny=True, dtype=getattr(torch, dtype))
    plant(monkeypatch, victim, module, fault)
    report = failed_export(example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes)
    assert "values differ" in report.summary()


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("mean", torch.rand(8))
        self.register_buffer("steps", torch.tensor(0))
        self.eval()

    def forward(self, x):
        result = x - self.mean
        self.update(self, x)
        return result


def stateful(update):
    torch.manual_seed(1)
    return Stateful(update)


def either(condition, true, false):
    return lambda x: torch.cond(condition(x), true, false, (x,))


def positive(x):
    return x.sum() > 0


def last_is(x, value):
    return torch.cat([x[..., :-1], value], -1)


# Each makes the right model from 0, and the faulty one from 1.
PROGRAMS = {
    "a branch not taken": lambda bad: either(positive, torch.sin, lambda x: x.cos() + bad * 1e-3),
    "one column of a branch not taken": lambda bad: either(
        positive, torch.sin, lambda x: last_is(x, x[:, -1:] * (1 + bad / 100))
    ),
    "a branch for large values": lambda bad: either(lambda x: x.max() > 300, lambda x: x / (255 + bad), torch.neg),
    "a branch for long inputs": lambda bad: either(lambda x: x.shape[0] > 200, lambda x: x + bad, torch.neg),
    "a branch for one row": lambda bad: either(lambda x: x.shape[0] == 1, lambda x: x + bad * 1e-3, torch.neg),
    "a branch within a branch": lambda bad: either(
        positive, torch.sin, either(lambda x: x.min() < -20, lambda x: x + bad, torch.cos)
    ),
    "a state's momentum": lambda bad: stateful(lambda self, x: self.mean.lerp_(x.mean(0), 0.1 + bad * 1e-3)),
    "one element of a state": lambda bad: stateful(lambda self, x: self.mean[: 8 - bad].add_(x[0, : 8 - bad] / 100)),
    "a step count": lambda bad: stateful(lambda self, x: self.steps.add_(1 + bad)),
    "a state at the second call": lambda bad: stateful(lambda self, x: self.steps.add_(1 + bad * self.steps)),
    "a write to one element of an input": lambda bad: lambda x: x[0, bad:].mul_(2).sum() * 0,
    "an argmax over all but one": lambda bad: lambda x: last_is(x, x[:, -1:] + 0.5)[:, : 8 - bad].argmax(1),
    "the last of the top three": lambda bad: lambda x: x.topk(4).indices[:, [0, 1, 2 + bad]],
    "a count off by one": lambda bad: lambda x: (x > 0.5).sum() + bad,
    "rounding for truncation": lambda bad: lambda x: (x * 255 + bad / 2).to(torch.uint8),
    "rounding for truncation in float16": lambda bad: lambda x: (x.half() * 255 + bad / 2).to(torch.uint8),
    "a bucket's edge": lambda bad: lambda x: torch.bucketize((x * 4).floor(), torch.arange(4.0), right=bool(bad)),
    "one flag": lambda bad: lambda x: last_is(x > 0.5, x[:, -1:] > 0.5 + bad),
    "a length at other sizes": lambda bad: lambda x: (x + 1, (x.shape[0] + bad) // 2),
    "a small probability": lambda bad: lambda x: last_is(p := (x * 20).softmax(1), p[:, -1:] * (1 + bad / 100)),
    "a small output beside a large one": lambda bad: lambda x: torch.stack([x * 1e6, x * (1 + bad * 1e-3)]),
    "the padded border": lambda bad: lambda x: F.pad(x * 100, (1, 1), value=bad * 1e-2),
    "the scale of the noise": lambda bad: lambda x: x + torch.randn_like(x) * (0.01 + bad * 1e-3),
}
QUICK = ("a branch within a branch", "a state at the second call", "rounding for truncation in float16")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.sweep) for kind in PROGRAMS]
)
def test_a_local_fault_is_caught_and_the_right_file_passes(kind):
    make, x, options = PROGRAMS[kind], torch.rand(6, 8), {"dynamic_shapes": [{0: "n"}]}
    assert exporter.validate(make(0), file_of(make(0), x, **options), x).passed
    rejection(make(0), file_of(make(1), x, **options), x)


@pytest.mark.sweep
@pytest.mark.parametrize("filler", [torch.zeros_like, torch.ones_like])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("weights", ["tiny", "real_weights"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_an_example_of_filler_raises_no_false_alarm(name, weights, dtype, filler):
    example = zoo.load(name, tiny=weights == "tiny", dtype=getattr(torch, dtype))
    kwargs = {key: filler(tensor) for key, tensor in example.kwargs.items()}
    assert exporter.export(example.model, kwargs=kwargs, dynamic_shapes=example.dynamic_shapes).report.validation.passed
