import json
import tempfile

import onnx_ir as ir
import pytest
import torch

from exporter.cli import main
from tests.onnx_files import model_from

SOURCE = """
import torch

def build():
    return lambda x: torch.exp(x @ x), (torch.eye(2, dtype=torch.{dtype}),)
"""


@pytest.fixture
def validate(tmp_path, monkeypatch, capsys):
    """Run the command on a file whose last node is the given op."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(op, *options, dtype="float32"):
        (tmp_path / f"{dtype}_source.py").write_text(SOURCE.format(dtype=dtype))
        kind = dtype.removesuffix("32")
        text = f"g ({kind}[2, 2] x) => ({kind}[2, 2] y) {{ square = MatMul(x, x) y = {op}(square) }}"
        ir.save(model_from(text), tmp_path / "model.onnx")
        status = main(["validate", f"{tmp_path / dtype}_source.py:build", str(tmp_path / "model.onnx"), *options])
        return status, "".join(capsys.readouterr())

    return run


def test_a_right_file(validate):
    status, output = validate("Exp", "--provider", "cpu")
    assert status == 0
    assert "model.onnx: passed on cpu at the example" in output


def test_a_wrong_file_is_blamed(validate):
    status, output = validate("Cosh")
    assert status == 1
    assert "first op that departs: aten.exp.default" in output
    assert "reproduce.py" in output


def test_json_and_tolerances(validate):
    status, output = validate("Cosh", "--json")
    (report,) = json.loads(output)
    assert (status, report["format_version"], report["blame"]["op"]) == (1, 1, "aten.exp.default")
    assert validate("Cosh", "--atol", "1.2")[0] == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="the file would run")
def test_a_file_that_was_not_run_does_not_exit_as_passed(validate):
    status, output = validate("Exp", dtype="bfloat16")
    assert status == 3
    assert "not run" in output


def test_a_missing_file_is_refused_before_the_source_is_loaded(tmp_path, capsys):
    assert main(["validate", f"{tmp_path}/absent.py:build", str(tmp_path / "absent.onnx")]) == 1
    assert "absent.onnx" in capsys.readouterr().err
