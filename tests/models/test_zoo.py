import onnx
import pytest
import torch

import exporter
from models import zoo


def check(example, path, **options):
    exporter.export(example.model, f=path, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, **options)
    onnx.checker.check_model(path, full_check=True)
    inputs = zoo.inputs_for(example.model, batch=3, length=9)
    with torch.no_grad():
        torch.testing.assert_close(
            exporter.load(path, "cpu")(**inputs), dict(example.model(**inputs)), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("name", zoo.ZOO)
def test_tiny(name, tmp_path):
    check(zoo.load(name, tiny=True), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "name", [name if name == "minilm" else pytest.param(name, marks=pytest.mark.sweep) for name in zoo.ZOO]
)
def test_real_weights(name, tmp_path):
    check(zoo.load(name), tmp_path / "model.onnx")
