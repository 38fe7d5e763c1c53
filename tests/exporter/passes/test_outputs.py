"""Keeping some outputs, and an encoder's serving form."""

import pytest
import torch
import transformers
from torch import nn

import exporter
from exporter.cli import main
from exporter.passes.skipping import padding
from tests.exporter.passes.test_skipping import AXES, HOLES, LEFT, RIGHT, SMALL, ids
from tests.support import assert_same, op_counts


@pytest.fixture
def bert(monkeypatch):
    monkeypatch.setattr(padding, "FEWEST_WEIGHTS", 1)
    return transformers.BertModel(transformers.BertConfig(**SMALL)).eval()


def export(model, path=None, **options):
    return exporter.export(model, ids(RIGHT), path, dynamic_shapes=[AXES, AXES], target="cpu", **options)


def test_the_summary_names_the_output_that_stands_in_the_way(bert):
    exported = export(bert, verify=False)
    assert not op_counts(exported)["Loop"]
    assert "padding is computed, since it shows in 'last_hidden_state'" in exported.report.summary()


def test_without_that_output_padding_is_skipped(bert, tmp_path):
    exported, inputs = export(bert, tmp_path / "model.onnx", outputs=["pooler_output"]), ids(RIGHT)
    assert [value.name for value in exported.model.graph.outputs] == ["pooler_output"]
    assert op_counts(exported)["Loop"] == 2
    assert "padding" not in exported.report.summary()
    results = exporter.load(tmp_path / "model.onnx")(*inputs)
    assert results["last_hidden_state"] is None
    assert_same(results["pooler_output"], bert(*inputs).pooler_output.detach())


def test_a_later_validation_compares_the_outputs_that_were_kept(tmp_path):
    x, path = torch.randn(3), tmp_path / "model.onnx"
    exporter.export(lambda x: (x + 1, None, [x * 2, x - 1]), (x,), path, outputs=["output_2_0"])
    assert exporter.validate(lambda x: (x + 9, None, [x * 2, x - 9]), path, (x,)).passed
    with pytest.raises(exporter.ValidationError, match="output_2_0"):
        exporter.validate(lambda x: (x + 1, None, [x * 3, x - 1]), path, (x,))


def test_state_is_still_updated():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.unused = nn.Buffer(torch.zeros(2)), nn.Linear(2, 2)

        def forward(self, x):
            return {"total": self.total.add_(x) * 1, "other": self.unused(x)}

    exported = exporter.export(Counter().eval(), (torch.ones(2),), outputs=["total"], optimize=False)
    assert [exported(torch.ones(2))["total"][0] for _ in range(2)] == [1, 2]
    assert not any("unused" in name for name in exported.model.graph.initializers)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["logits"], r"'logits', which is not among \['output'\]"),
        ("output", "a list"),
        ([], "one or more"),
        (3, "a list"),
    ],
)
def test_bad_names(outputs, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(torch.relu, (torch.ones(2),), outputs=outputs)


def test_serving_an_encoder_writes_zeros_at_padded_places(bert, tmp_path):
    exported = export(bert, tmp_path / "model.onnx", serving=True)
    assert op_counts(exported)["Loop"] == 2
    assert "'last_hidden_state' is zero wherever attention_mask is" in exported.report.notes
    for tokens, mask in map(ids, (RIGHT, LEFT, HOLES, 0 * RIGHT)):
        with torch.no_grad():
            wanted = bert(tokens, mask)
        assert_same([*exported(tokens, mask).values()], [wanted[0] * mask[..., None], wanted[1]])
    assert exporter.validate(bert, tmp_path / "model.onnx", ids(HOLES)).passed


def test_the_command_keeps_the_named_outputs(bert, tmp_path):
    bert.save_pretrained(tmp_path / "bert")
    path = tmp_path / "out" / "model.onnx"
    assert main(["export", str(tmp_path / "bert"), "-o", str(path), "--outputs", "pooler_output", "--no-verify"]) == 0
    assert [port.name for port in exporter.load(path).interface.outputs] == ["pooler_output"]


@pytest.mark.sweep
def test_the_cost_of_quantizing_is_measured_on_what_was_kept(bert):
    summary = export(bert, quantize="int8", outputs=["pooler_output"]).report.summary()
    assert "pooler_output: cosine" in summary
    assert "last_hidden_state" not in summary
