import json
import os
import signal
import sys
import threading

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import exporter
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
@pytest.mark.parametrize(
    "inputs", ["ab.npz", "unnamed.npz", "b.safetensors a.npz", "b.npy x.npy", "pair.pt", "named.pth", "ab.json"]
)
def test_saves_the_outputs(inputs, output, tmp_path):
    np.savez_compressed("unnamed.npz", A, B)
    np.savez("a.npz", a=A.astype(">f4"))
    safetensors.torch.save_file({"b": torch.from_numpy(B)}, "b.safetensors")
    np.save("b.npy", B.astype(float))
    np.save("x.npy", A.astype(np.uint8))
    torch.save((torch.tensor(A, requires_grad=True), torch.tensor(B)), "pair.pt")
    torch.save({"b": torch.tensor(B), "a": torch.tensor(A)}, "named.pth")
    (tmp_path / "ab.json").write_text('{"b": [2, 3, 0], "a": [1.0, 6, 1]}', encoding="utf-16")
    assert main(["run", "m.onnx", *inputs.split(), "-o", output]) == 0
    saved = np.load(output) if output.endswith(".npz") else read_tensors(output)
    assert saved["file"].tolist() == saved["again"].tolist() == [0.5, 2, np.inf]


def test_whole_numbers_take_any_type_that_holds_them(capsys, tmp_path):
    (tmp_path / "folder").mkdir()
    save_model(model_from("g (uint8[n] a) => (uint8[n] y) { y = Identity(a) }"), "folder/model.onnx")
    np.save("fits.npy", [0, 255])
    assert main(["run", "folder", "fits.npy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["values"] == [0, 255]
    for values in ([256], [-1], [0.5]):
        np.save("other.npy", values)
        assert main(["run", "folder", "other.npy"]) == 1


def test_json_is_strict_about_numbers_that_are_not_finite(capsys):
    assert main(["run", "m.onnx", "ab.npz", "--json"]) == 0
    first, _ = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["outputs"]
    assert (first["values"], first["max"], first["not_finite"]) == ([0.5, 2, "Infinity"], 2, 1)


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
        ("m.onnx huge.npz", "input 'a' takes float32, which cannot hold some of the given values"),
        ("m.onnx halves.npz", "expected float32[n], got float16[3]"),
        ("m.onnx ragged.json", "the rows of 'a' differ in length"),
        ("m.onnx cut.json", "cannot read cut.json as JSON"),
        ("m.onnx empty.npy", "cannot read empty.npy as a .npy file"),
        ("m.onnx empty.pt", "it is empty, truncated"),
        ("m.onnx module.pt", "it holds a pickled torch.nn.modules.activation.ReLU"),
        ("m.onnx three.pt", "the files hold 3 tensors, and the model takes 2"),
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
    np.savez("huge.npz", a=[1e300, 1, 1], b=B)
    np.savez("halves.npz", a=A.astype(np.float16), b=B)
    for name, text in {"ragged.json": '{"a": [[1], []]}', "cut.json": "{", "empty.npy": "", "empty.pt": ""}.items():
        (tmp_path / name).write_text(text)
    torch.save(torch.nn.ReLU(), "module.pt")
    torch.save([torch.ones(3)] * 3, "three.pt")
    assert main(["run", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("onnx-ops: error: ")
    assert message in line


def test_names_match_in_any_letter_case_unless_that_is_ambiguous(capsys):
    np.save("A.npy", A)
    torch.save(torch.tensor(B), "B.pt")
    np.savez("upper.npz", B=B, A=A)
    for files in (["B.pt", "A.npy"], ["upper.npz"]):
        assert main(["run", "m.onnx", *files, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["outputs"][0]["values"][:2] == [0.5, 2]
    save_model(model_from("g (float[n] aB, float[n] Ab) => (float[n] y) { y = Sub(aB, Ab) }"), "m.onnx")
    np.save("AB.npy", A)
    assert main(["run", "m.onnx", "AB.npy", "A.npy"]) == 1
    assert "ambiguous" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_stops_a_loop_in_onnx_runtime(monkeypatch, capsys):
    def doubling(x):
        while x.sum() < 100:
            x = x * 2
        return x

    exporter.export(doubling, (torch.ones(3),), "m.onnx", verify=False)
    np.save("zeros.npy", np.zeros(3))
    run = onnxruntime.InferenceSession.run_with_iobinding

    def interrupted_run(*arguments):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        run(*arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", interrupted_run)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        assert main(["run", "m.onnx", "zeros.npy"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert capsys.readouterr().err == "onnx-ops: interrupted\n"
