import numpy as np
import pytest
import safetensors.torch
import torch

from exporter.cli import main
from exporter.files.saving import save_model
from exporter.files.tensors import read_tensors
from tests.onnx_files import model_from

A, B = np.array([1, 6, 1], np.float32), np.array([2, 3, 0], np.float32)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[n] a, float[n] b) => (float[n] file, float[n] again) { file = Div(a, b)  again = Identity(file) }"
    save_model(model_from(text), "m.onnx")
    np.savez("ab.npz", a=A, b=B)


def test_summarises_the_outputs(capsys):
    assert main(["run", "m.onnx", "ab.npz", "--provider", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["file", "float32[3]", "0.5", "1.25", "2", "1"]
    assert lines[-1] == "Ran on CPU."


@pytest.mark.parametrize("output", ["sortie é.npz", "out.safetensors"])
@pytest.mark.parametrize("inputs", [["ab.npz"], ["unnamed.npz"], ["b.safetensors", "a.npz"]])
def test_saves_the_outputs(inputs, output):
    np.savez_compressed("unnamed.npz", A, B)
    np.savez("a.npz", a=A.astype(">f4"))
    safetensors.torch.save_file({"b": torch.from_numpy(B)}, "b.safetensors")
    assert main(["run", "m.onnx", *inputs, "-o", output]) == 0
    saved = np.load(output) if output.endswith(".npz") else read_tensors(output)
    assert saved["file"].tolist() == saved["again"].tolist() == [0.5, 2, np.inf]


def test_bfloat16_outputs_need_safetensors(capsys, tmp_path):
    save_model(model_from("g (float[n] a, float[n] b) => (bfloat16[n] y) { y = Cast<to = 16>(a) }"), "m.onnx")
    assert main(["run", "m.onnx", "ab.npz", "-o", "out.npz"]) == 1
    assert "use .safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out.npz").exists()
    assert main(["run", "m.onnx", "ab.npz", "-o", "out.safetensors"]) == 0
    assert read_tensors("out.safetensors")["y"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx ab.npz", "cannot read absent.onnx: there is no such file"),
        ("ab.npz m.onnx", "not an ONNX model but a zip archive"),
        ("m.onnx", "missing input 'a', 'b'"),
        ("m.onnx absent.npz", "there is no such file"),
        ("m.onnx empty.npz", "the file is empty"),
        ("m.onnx cut.npz", "cannot read cut.npz as a .npz file"),
        ("m.onnx zip.safetensors", "cannot read zip.safetensors as a .safetensors file"),
        ("m.onnx objects.npz", "Object arrays cannot be loaded"),
        ("m.onnx words.npz", "not numbers"),
        ("m.onnx doubles.npz", "expected float32[n], got float64[3]"),
        ("m.onnx inputs.csv", "must end in .npz or .safetensors"),
        ("m.onnx ab.npz ab.npz", "input 'a' is given twice"),
        ("m.onnx ab.npz -o ./ab.npz", "it is an input of this command"),
        ("m.onnx ab.npz -o absent/out.npz", "there is no folder"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, arguments, message):
    archive = (tmp_path / "ab.npz").read_bytes()
    for name, content in {"empty.npz": b"", "cut.npz": archive[:100], "zip.safetensors": archive}.items():
        (tmp_path / name).write_bytes(content)
    np.savez("objects.npz", a=np.array([{}]))
    np.savez("words.npz", a=np.array(["one"]))
    np.savez("doubles.npz", a=A.astype(float), b=B)
    assert main(["run", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("onnx-ops: error: ")
    assert message in line
