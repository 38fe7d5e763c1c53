import dataclasses
import math
import runpy
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from torch import nn

import exporter
from exporter.lowering import context as calls
from exporter.passes import pipeline
from exporter.runtime import session
from tests.exporter.validation.planting import afterwards, failed_export, plant, with_arguments
from tests.onnx_files import model_from


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 4), nn.Sigmoid())
        self.eval()

    def forward(self, x):
        return self.layers(x * 2).sum(-1)


def ops_of_the_reproduction(blame):
    """Run the script, which must fail, and say what its graph holds."""
    assert "exporter" not in Path(blame.script).read_text().partition("from pathlib")[2]
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        runpy.run_path(blame.script)
    return [node.op_type for node in ir.load(Path(blame.script).with_name("piece.onnx")).graph]


def test_a_wrong_lowering_is_named_and_reproduced(monkeypatch, tmp_path):
    plant(monkeypatch, "layer_norm", "", with_arguments(eps=1e-2))
    report = failed_export(Net(), (torch.randn(3, 4),), tmp_path / "net.onnx")
    blame = report.blame
    assert (blame.stage, blame.op, blame.module) == ("lowering", "aten.layer_norm.default", "layers.2")
    assert blame.source.endswith("return self.layers(x * 2).sum(-1)")
    assert "first op that departs: aten.layer_norm.default in layers.2" in str(report)
    assert ops_of_the_reproduction(blame) == ["LayerNormalization"]
    assert (tmp_path / "net.rejected.onnx").exists()


@pytest.mark.parametrize(
    ("function", "name", "avoided_by"),
    [
        ("_fold", "fold", "optimize=False"),
        ("convert_to_opset", "older opset", "opset_version=18"),
        ("legalize", "legalize", ""),
    ],
)
def test_the_pass_at_fault_is_named(monkeypatch, function, name, avoided_by):
    right = getattr(pipeline, function)

    def wrong(model, *options):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Softsign"
        return right(model, *options)

    monkeypatch.setattr(pipeline, function, wrong)
    blame = failed_export(Net(), (torch.randn(3, 4),), opset_version=17).blame
    assert (blame.stage, blame.op, blame.module) == ("optimizer", "aten.tanh.default", "layers.1")
    assert (blame.pass_name, blame.avoided_by) == (name, avoided_by)
    assert f"the exporter's pass {name!r}" in str(blame)
    assert ops_of_the_reproduction(blame) == ["Softsign"]


def test_a_fault_of_the_runtimes_optimizations_is_told_from_ours(monkeypatch):
    start_session = session.start_session

    def start_with_a_wrong_fusion(model, provider, options, **more):
        model = model.clone() if isinstance(model, ir.Model) else ir.load(model)
        for node in model.graph if options.graph_optimization_level.name != "ORT_DISABLE_ALL" else ():
            if node.op_type == "Tanh" and node.inputs[0].producer() and not node.inputs[0].is_graph_output():
                node.op_type = "Softsign"
        return start_session(model, provider, options, **more)

    monkeypatch.setattr(session, "start_session", start_with_a_wrong_fusion)
    blame = failed_export(Net(), (torch.randn(3, 4),)).blame
    assert (blame.stage, blame.op, blame.module) == ("runtime optimizations", "aten.tanh.default", "layers.1")
    assert "ORT_ENABLE_ALL" in Path(blame.script).read_text()
    piece = ir.load(Path(blame.script).with_name("piece.onnx"))
    assert [node.op_type for node in piece.graph][-2:] == ["Gemm", "Tanh"]


def test_a_write_that_its_base_does_not_see_is_blamed_rather_than_its_reader(monkeypatch):
    def model(x):
        y = x.clone()
        y[1].mul_(3)
        return y.exp()

    view_of = calls.view_of
    monkeypatch.setattr(calls, "view_of", lambda *args: dataclasses.replace(view_of(*args), put=lambda whole, _: whole))
    blame = failed_export(model, (torch.randn(3, 2),)).blame
    assert (blame.stage, blame.op) == ("lowering", "aten.mul_.Tensor")


def test_a_stale_file_is_blamed_at_the_layer_that_changed(tmp_path):
    model, x = Net(), torch.randn(3, 4)
    exporter.export(model, (x,), tmp_path / "net.onnx", dynamic_shapes=[{0: "batch"}], verify=False)
    model.layers[3].bias.data += 0.1
    with pytest.raises(exporter.ValidationError) as caught:
        exporter.validate(model, tmp_path / "net.onnx", (x,))
    blame = caught.value.report.blame
    assert (blame.stage, blame.op, blame.module) == ("file", "aten.linear.default", "layers.3")


def test_in_a_foreign_file_the_op_is_found_by_its_values():
    def model(x):
        return (x.neg().neg().exp().softmax(1) + 1).log()

    text = "g (float[3, 3] x) => (float[3, 3] y) { a = Exp(x) b = Softmax<axis = 0>(a) c = Add(b, one) y = Log(c) }"
    with pytest.raises(exporter.ValidationError) as caught:
        exporter.validate(model, model_from(text, one=torch.ones(())), torch.randn(3, 3))
    blame = caught.value.report.blame
    assert (blame.stage, blame.op) == ("file", "aten.softmax.int")
    assert "Softmax" in ops_of_the_reproduction(blame)


def test_a_model_that_cannot_be_captured_is_still_rejected():
    with pytest.raises(exporter.ValidationError) as caught:
        exporter.validate(
            lambda x: -x * math.gamma(x.abs().max()),
            model_from("g (float[2] x) => (float[2] y) { y = Identity(x) }"),
            -torch.ones(2),
        )
    assert (caught.value.report.blame.stage, caught.value.report.blame.op) == ("file", "")


def branching(x):
    y = x * 2
    if y.sum() > 0:
        y = y.exp() if y.max() > 0 else y.cos()
    return y.tanh()


def looping(x):
    y, rows = x[0] * 2, []
    for index in range(x.shape[0]):
        y = (y + x[index]).sin()
        if index == 5:
            y = y.exp()
        rows.append(y)
        y = y.cos()
    return torch.stack(rows).tanh()


@pytest.mark.parametrize(("model", "start"), [(branching, ""), (looping, "in iteration 6: ")])
def test_blame_looks_inside_blocks(model, start, monkeypatch):
    plant(monkeypatch, "exp", "", afterwards(lambda x: x * 1.01))
    blame = failed_export(model, (torch.rand(9, 3),), dynamic_shapes=[{0: "n"}]).blame
    assert (blame.stage, blame.op) == ("lowering", "aten.exp.default")
    assert blame.problem.startswith(start)
    assert "Exp" in ops_of_the_reproduction(blame)


@pytest.mark.parametrize("model", [branching, looping])
def test_a_fault_after_a_block_is_not_blamed_on_it(model, monkeypatch):
    plant(monkeypatch, "tanh", "", afterwards(lambda x: x * 1.01))
    assert failed_export(model, (torch.rand(7, 3),), dynamic_shapes=[{0: "n"}]).blame.op == "aten.tanh.default"
