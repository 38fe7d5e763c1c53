"""Calls in the forms that the tutorials of PyTorch's two exporters teach, with only the import changed."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.onnx import TrainingMode

from exporter import export
from tests.support import assert_same, op_counts

X = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()

    def forward(self, x, gain=None, shift=None):
        x = self.drop(self.norm(self.conv(x)).relu())
        return x * (1 if gain is None else gain) + (0 if shift is None else shift)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Net().eval()


def assert_file_gives(expected, **feeds):
    onnx.checker.check_model("m.onnx", full_check=True)
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
    np.testing.assert_allclose(result, expected.detach(), atol=1e-5)


def test_opset_11_with_a_dynamic_batch(model):
    axes = {"input": {0: "batch_size"}, "output": {0: "batch_size"}}
    names = {"input_names": ["input"], "output_names": ["output"]}
    export(model, X, "m.onnx", opset_version=11, do_constant_folding=True, dynamic_axes=axes, **names)
    assert onnx.load("m.onnx").opset_import[0].version == 11
    assert_file_gives(model(X[:1]), input=X[:1])


def test_names_for_the_weights_too(model):
    names = ["actual_input_1"] + [f"learned_{number}" for number in range(16)]
    export(model, X, "m.onnx", verbose=True, input_names=names, output_names=["output1"])
    assert_file_gives(model(X), actual_input_1=X)


def test_a_trailing_dict_holds_keywords(model):
    export(model, (X, {"shift": torch.ones(1)}), "m.onnx")
    assert_file_gives(model(X) + 2, x=X, shift=torch.full([1], 2.0))


@pytest.mark.parametrize("end", [(), ({},)])
def test_a_dict_that_is_an_argument(model, end):
    export(lambda x, extras: x + extras["shift"], (X, {"shift": torch.ones(1)}, *end), "m.onnx")
    assert_file_gives(X + 1, x=X, extras_shift=torch.ones(1))


@pytest.mark.parametrize("training", [TrainingMode.EVAL, False])
def test_eval_mode_is_lent(model, training):
    model.train().norm.eval()
    export(model, (X,), "m.onnx", training=training)
    assert (model.drop.training, model.norm.training) == (True, False)
    assert_file_gives(model.eval()(X), x=X)


@pytest.mark.parametrize("training", [TrainingMode.TRAINING, True])
def test_training_mode_is_lent(model, training):
    exported = export(model, (X,), training=training, do_constant_folding=False, verify=False)
    assert not model.drop.training
    assert "norm.running_mean.updated" in [output.name for output in exported.model.graph.outputs]


def test_without_parameters(model):
    export(model, (X,), "m.onnx", export_params=False)
    other = Net().eval()
    weights = {name: tensor for name, tensor in other.state_dict().items() if tensor.ndim}
    assert_file_gives(other(X), x=X, **weights)


def test_initializers_as_inputs(model):
    export(model, (X,), "m.onnx", keep_initializers_as_inputs=True)
    assert_file_gives(model(X), x=X)
    model.conv.bias.data += 1
    assert_file_gives(model(X), x=X, **{"conv.bias": model.conv.bias.data})


def test_optimize_then_save(model):
    program = export(model, (X,), dynamo=True, report=True, dynamic_shapes=({0: torch.export.Dim("batch")},))
    program.optimize()
    program.save("m.onnx")
    assert_file_gives(model(X[:1]), x=X[:1])
    with open("model.report.md", encoding="utf-8") as report:
        assert str(program.report) in report.read()


def test_save_without_initializers(model):
    program = export(model, (X,), dynamo=True)
    program.save("m.onnx", include_initializers=False)
    graph = onnx.load("m.onnx").graph
    assert len(graph.input) > 1
    assert all(np.prod(one.dims) < 5 for one in graph.initializer)
    assert_same(program(X), model(X))


def test_a_custom_opset():
    class Plugin(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        symbolic = staticmethod(lambda g, x: g.op("acme::Double", x).setType(x.type()))

    exported = export(lambda x: Plugin.apply(x).relu(), (X,), custom_opsets={"acme": 2}, opset_version=17)
    assert (op_counts(exported)["Double"], exported.model.opset_imports["acme"]) == (1, 2)
    assert "does not have the custom op acme::Double" in str(exported.report)


def test_a_name_in_dynamic_axes_gives_no_false_shape(model):
    axes = {name: {2: "h", 3: "w"} for name in ("input", "output")}
    graph = export(model, (X,), input_names=["input"], output_names=["output"], dynamic_axes=axes).model.graph
    assert [str(size) for size in graph.inputs[0].shape[2:]] == ["h", "w"]
    assert not {"h", "w"} & {str(size) for size in graph.outputs[0].shape}
