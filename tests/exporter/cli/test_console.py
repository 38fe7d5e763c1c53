import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import exporter
from exporter.cli import main

NOISY = """
import atexit, os, torch
print("imported")
class Net(torch.nn.Linear):
    def forward(self, x):
        print("called")
        return super().forward(x)
def build():
    torch.manual_seed(0)
    return Net(3, 2).eval(), torch.ones(4, 3)
def louder():
    os.write(1, b"past Python")
    atexit.register(print, "at exit")
    raise KeyError
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("noisy.py").write_text(NOISY)
    np.save("x.npy", np.ones((4, 3)))


def test_every_command_prints_json_alone(capsys):
    def data(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (graph,) = data("export", "noisy.py:build", "-o", "m.onnx")["graphs"]
    assert (graph["file"], graph["validation"]["status"]) == ("m.onnx", "passed")
    assert data("validate", "noisy.py:build", "m.onnx")[0]["status"] == "passed"
    assert data("run", "m.onnx", "x.npy")["outputs"][0]["shape"] == [4, 2]
    assert data("coverage", "noisy.py:build", "-o", "report.md")["complete"] and Path("report.md").is_file()
    assert data("placement", "m.onnx")["copies"] == 0


def test_quiet_leaves_standard_output_empty(capsys):
    for command in ("export noisy.py:build -o m.onnx", "validate noisy.py:build m.onnx", "run m.onnx x.npy -o y.npz"):
        assert main([*command.split(), "--quiet"]) == 0
        printed = capsys.readouterr()
        assert printed.out == "" and set(printed.err.split()) <= {"imported", "called"}


def test_an_error_has_its_kind(capsys):
    assert main(["run", "absent.onnx", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["error"]["kind"] == "ModelFileError"
    with pytest.raises(SystemExit, match="2"):
        main(["export", "--json"])
    assert json.loads(capsys.readouterr().out)["error"]["kind"] == "UsageError"


def test_nothing_gets_past_the_descriptor(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(exporter.__file__).parents[1]))
    command = [sys.executable, "-m", "exporter", "export", "noisy.py:louder", "-o", "m.onnx", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(done.stdout)["error"]["kind"] == "InvalidInputError"
    assert all(text in done.stderr for text in ("imported", "past Python", "at exit"))
