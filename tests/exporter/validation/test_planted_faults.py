"""Validation must catch each fault in a real architecture, and blame must name its op and module."""

import math

import pytest
import torch

import exporter
from models import zoo
from onnx_ops.core import FLOAT, FLOAT16, INT64, op, reshape
from tests.exporter.validation.planting import (
    afterwards,
    doing_nothing,
    failed_export,
    plant,
    swapping,
    with_arguments,
    with_changed,
)

ATTENTION = "scaled_dot_product_attention"


def first_element_as(number):
    def change(x):
        places = op.CumSum(op.Expand(op.Constant(value_ints=[1]), op.Shape(reshape(x, [-1]))), 0)
        return op.Where(op.Reshape(op.Equal(places, 1), op.Shape(x)), number, x)

    return afterwards(change)


def wrong_when(condition):
    return afterwards(lambda x: x * (1 + condition(x).to(FLOAT)))


def without_causality(right, named):
    return right(attn_mask=op.Or(named["attn_mask"], op.Transpose(named["attn_mask"], perm=[0, 1, 3, 2])))


def over_another_axis(_, named):
    return op.LayerNormalization(named["input"], named["weight"], named["bias"], axis=1)[0]


def mixing_the_batch(x):
    return x * 0.99 + op.ReduceMean(x, [0]) * 0.01


def with_the_example_length(x):
    return op.Reshape(x, [-1, 16, 32])


FAULTS = {
    "a wrong epsilon": ("bert", "layer_norm", "embeddings.LayerNorm", with_arguments(eps=1e-5)),
    "a norm over a wrong axis": ("bert", "layer_norm", "0.output.LayerNorm", over_another_axis),
    "a dropped mask": ("bert", ATTENTION, "1.attention.self", with_arguments(attn_mask=None)),
    "an inverted mask": ("bert", ATTENTION, "0.attention.self", with_changed("attn_mask", op.Not)),
    "keys swapped with values": ("bert", ATTENTION, "0.attention.self", swapping("key", "value")),
    "a dropped bias": ("bert", "linear", "1.intermediate.dense", with_arguments(bias=None)),
    "a transposed weight": ("bert", "linear", "0.attention.self.value", with_changed("weight", op.Transpose)),
    "positions off by one": ("bert", "embedding", "position_embeddings", with_changed("indices", lambda i: i + 1)),
    "an error of a thousandth": ("bert", "linear", "predictions.decoder", afterwards(lambda x: x * 1.001)),
    "one NaN": ("minilm", "gelu", "1.intermediate.intermediate_act_fn", first_element_as(math.nan)),
    "one wrong element": ("minilm", "linear", "0.output.dense", first_element_as(0.5)),
    "a wrong activation at the end": ("minilm", "tanh", "pooler.activation", lambda _, named: op.Erf(named["self"])),
    "a fault at a batch of one": ("minilm", "linear", "1.output.dense", wrong_when(lambda x: op.Equal(x.size(0), 1))),
    "a fault at longer inputs": ("minilm", "gelu", "intermediate_act_fn", wrong_when(lambda x: x.size(1) > 16)),
    "a size baked in": ("minilm", "linear", "0.attention.output.dense", afterwards(with_the_example_length)),
    "a look into the future": ("gpt2", ATTENTION, "h.1.attn", without_causality),
    "a strict comparison": ("gpt2", "le", "transformer", lambda _, named: op.Less(named["self"], named["other"])),
    "a scaled bias": ("gpt2", "addmm", "h.0.mlp.c_fc", with_arguments(beta=0.5)),
    "a wrong exponent": ("gpt2", "pow", "h.0.mlp.act", with_arguments(exponent=2.0)),
    "pieces in a wrong order": ("gpt2", "split", "h.0.attn", afterwards(lambda pieces: pieces[::-1])),
    "a dropped residual": ("gpt2", "add", "h.1", doing_nothing),
    "a detour through float16": ("gpt2", "layer_norm", "h.1.ln_2", afterwards(lambda x: x.to(FLOAT16).to(FLOAT))),
    "a lost sign": ("smollm2", "neg", "0.self_attn", doing_nothing),
    "swapped halves": ("smollm2", "cat", "1.self_attn", with_changed("tensors", lambda halves: halves[::-1])),
    "sine for cosine": ("smollm2", "cos", "rotary_emb", lambda _, named: op.Sin(named["self"])),
    "a sum for a mean": ("smollm2", "mean", "1.input_layernorm", afterwards(lambda x: x * 32)),
    "a root for its reciprocal": ("smollm2", "rsqrt", "model.norm", lambda _, named: op.Sqrt(named["self"])),
    "a wrong attention scale": ("smollm2", ATTENTION, "0.self_attn", with_arguments(scale=1.0)),
    "a truncation": ("smollm2", "silu", "0.mlp.act_fn", afterwards(lambda x: (x * 256).to(INT64).to(FLOAT) / 256)),
    "a lost write": ("resnet50", "add_", "stages.0.layers.1", doing_nothing),
    "swapped statistics": ("resnet50", "batch_norm", "shortcut.normalization", swapping("running_mean", "bias")),
    "a wrong epsilon, folded": ("resnet50", "batch_norm", "embedder.normalization", with_arguments(eps=1e-2)),
    "a transposed kernel": (
        "resnet50",
        "conv2d",
        "0.layers.1.layer.1.convolution",
        with_changed("weight", lambda weight: op.Transpose(weight, perm=[0, 1, 3, 2])),
    ),
    "a leaky ReLU": ("resnet50", "relu", "embedder.activation", lambda _, named: op.LeakyRelu(named["self"])),
    "a wrong pooling window": ("resnet50", "max_pool2d", "pooler", with_arguments(kernel_size=[2, 2], padding=[0, 0])),
    "a wrong token picked": ("vit", "select", "", with_arguments(index=1)),
    "the class token last": ("vit", "cat", "embeddings", with_changed("tensors", lambda parts: parts[::-1])),
    "one infinity": ("vit", "linear", "classifier", first_element_as(math.inf)),
    "rows of a batch mixed": ("vit", "layer_norm", "1.layernorm_before", afterwards(mixing_the_batch)),
    "a dropped scale": ("vit", "layer_norm", "0.layernorm_after", with_arguments(weight=None)),
}
QUICK = ("a norm over a wrong axis", "a size baked in", "pieces in a wrong order", "a lost write")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.sweep) for kind in FAULTS]
)
def test_a_planted_fault_is_caught_and_blamed(kind, monkeypatch):
    name, victim, module, fault = FAULTS[kind]
    example = zoo.load(name, tiny=True)
    plant(monkeypatch, victim, module, fault)
    blame = failed_export(example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes).blame
    assert (blame.stage, blame.op.split(".")[1:2]) == ("lowering", [victim])
    assert blame.module.endswith(module)
    assert ".py:" in blame.source
    assert blame.script


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        ("tiny", "float32"),
        ("tiny", "float16"),
        ("tiny", "bfloat16"),
        ("real_weights", "float32"),
        ("real_weights", "float16"),
    ],
)
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_same_models_pass_without_a_fault(name, weights, dtype):
    example = zoo.load(name, tiny=weights == "tiny", dtype=getattr(torch, dtype))
    exported = exporter.export(example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes)
    report = exported.report.validation
    assert report.passed
    assert not report.notes
    if weights == "real_weights" and name in ("resnet50", "vit"):  # too heavy to be tried above the example's size
        assert [trial.sizes for trial in report.trials] == [{"batch_size": 2}, {"batch_size": 1}]
    else:
        assert len(report.trials) >= 3
