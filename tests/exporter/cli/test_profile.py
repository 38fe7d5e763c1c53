import json
from pathlib import Path

import numpy as np
import pytest
import torch

import exporter
from exporter.cli import main

NET = """
import torch

def build():
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(-1)) for _ in range(8)]
    return torch.nn.Sequential(*layers).eval(), (torch.ones(2, 4),)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("profiled_net.py").write_text(NET)
    exec(NET, scope := {})
    exporter.export(*scope["build"](), "m.onnx", dynamic_shapes=[{0: "batch"}], verify=False)


def test_the_summary_merges_repeated_layers(capsys):
    assert main(["profile", "m.onnx", "--seconds", "0", "--size", "batch=1000", "--provider", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "Inputs: input float32[1000, 4]"
    assert next(line for line in lines if line.startswith("*.0 ")).split()[4:6] == ["256.0", "k"]


def test_side_by_side_with_eager_as_json(capsys):
    np.save("x.npy", np.ones((3, 4), np.float32))
    arguments = (
        "m.onnx ./m.onnx --against profiled_net.py:build --inputs x.npy --seconds 0 --threads 1 --json -o p.json"
    )
    assert main(["profile", *arguments.split()]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data == json.loads(Path("p.json").read_text())
    assert (data["format_version"], data["threads"], data["eager"]["runs"]) == (1, 1, 7)
    assert [file["inputs"] for file in data["files"]] == [{"input": "float32[3, 4]"}] * 2
    assert {"7.0", "7.1"} <= {entry["name"] for entry in data["files"][1]["by_module"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx -o m.onnx", "cannot tell a profile's format"),
        ("m.onnx --inputs x.json -o x.json", "it is an input of this command"),
        ("m.onnx -o absent/p.html", "there is no folder"),
        ("m.onnx absent.onnx", "there is no such file"),
        ("m.onnx --text hello", "which m.onnx does not take"),
    ],
)
def test_refusals(arguments, message, capsys):
    Path("x.json").write_text(content := json.dumps(torch.ones(1, 4).tolist()))
    assert main(["profile", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert Path("x.json").read_text() == content
