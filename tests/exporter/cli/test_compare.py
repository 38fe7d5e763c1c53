import copy
import json

import numpy as np
import pytest

import exporter
from exporter.cli import main
from exporter.files.saving import save_model
from models import zoo
from tests.onnx_files import model_from


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(capsys):
    def run(*options):
        status = main(["validate", "a.onnx", "b.onnx", "--provider", "cpu", "--json", *options])
        data = json.loads(capsys.readouterr().out)
        return status, data[0] if isinstance(data, list) else data["error"]["message"]

    return run


def save(name, body, inputs="float[3] x", outputs="float[3] y"):
    save_model(model_from(f"g ({inputs}) => ({outputs}) {{ {body} }}"), name)


PLAIN, FUSED, PACKED = {}, {"target": "cpu"}, {"target": "cpu", "serving": True}


@pytest.mark.parametrize("kinds", [(PLAIN, PLAIN), (PLAIN, FUSED), (PLAIN, PACKED), (PACKED, PACKED)])
def test_it_finds_the_module_that_departs(kinds, compare, capsys):
    example = zoo.load("minilm", tiny=True)
    padded = zoo.inputs_for(example.model, 4, 40)
    np.savez("padded.npz", **{name: tensor[[2, 0, 3, 1]] for name, tensor in padded.items()})
    other = copy.deepcopy(example.model)
    other.encoder.layer[1].intermediate.dense.weight.data *= 1.5
    for name, model, kind in zip(("a.onnx", "b.onnx"), (example.model, other), kinds, strict=True):
        options = {"kwargs": example.kwargs, "dynamic_shapes": example.dynamic_shapes, **kind}
        exporter.export(model, (), name, verify=False, **options)
    status, data = compare("--inputs", "padded.npz")
    assert data["notes"][0].startswith("Without the padding, last_hidden_state")
    names = [entry["module"] for entry in data["modules"]]
    errors = [entry["error"] for entry in data["modules"]]
    first = names.index("encoder.layer.1.intermediate.dense")
    assert (status, data["status"]) == (1, "failed")
    assert first > 8 and max(errors[:first]) < 1e-5 and errors[first] > 0.1
    main(["validate", "a.onnx", "b.onnx"])
    assert "encoder.layer.1.intermediate.dense adds the most error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "options", "status"),
    [
        ("y = Log(x)", [], 0),
        ("c = Constant<value_float = 1.001>()  z = Log(x)  y = Mul(z, c)", [], 1),
        ("c = Constant<value_float = 1.001>()  z = Log(x)  y = Mul(z, c)", ["--rtol", "0.01"], 0),
        ("c = Constant<value_float = 1.001>()  z = Log(x)  y = Mul(z, c)", ["--atol", "0.01"], 0),
        ("z = Abs(x)  y = Log(z)", ["--rtol", "9"], 1),
    ],
)
def test_tolerances_and_nan(body, options, status, compare):
    save("a.onnx", "y = Log(x)")
    save("b.onnx", body)
    np.save("x.npy", np.array([-1, 2, 3], np.float32))
    assert compare("--inputs", "x.npy", *options)[0] == status


def test_other_names_go_by_order_and_other_shapes_differ(compare):
    save("a.onnx", "y = Exp(x)")
    save("b.onnx", "q = Exp(p)", "float[3] p", "float[3] q")
    assert compare()[0] == 0
    save("b.onnx", "y = Concat<axis = 0>(x, x)", outputs="float[6] y")
    status, data = compare()
    assert (status, data["outputs"][0]["loss"], data["modules"]) == (1, "shape [6], not [3]", [])


def test_refusals(compare):
    save("a.onnx", "y = Exp(x)")
    save("b.onnx", "y = Add(p, q)", "float[3] p, float[3] q")
    assert "share no input" in compare()[1]
    assert "--static is for a PyTorch model" in compare("--static")[1]
