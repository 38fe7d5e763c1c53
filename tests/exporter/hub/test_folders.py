"""What the commands refuse to write over, and that a graph stays with its own files."""

import shutil
import sys
from unittest import mock

import pytest
import torch

import exporter
from exporter.validation.report import ValidationReport
from tests.checkpoints import word_tokenizer
from tests.exporter.validation.planting import afterwards, plant

NET = "import torch\ndef build(): return torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)\n"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    "arguments",
    [
        "export checkpoint -o checkpoint/model.safetensors",
        "export checkpoint -o link.onnx",
        "export kept_net:build -o kept_net.py",
        "coverage kept_net:build -o kept_net.py --format json",
        "coverage checkpoint -o checkpoint/config.json",
        "coverage kept_net.py:build --inputs x.json -o x.json",
    ],
)
def test_no_command_writes_over_its_input(workspace, command, saved, monkeypatch, arguments):
    monkeypatch.delitem(sys.modules, "kept_net", raising=False)
    shutil.copytree(saved("vit"), "checkpoint")
    (workspace / "kept_net.py").write_text(NET)
    (workspace / "x.json").write_text("[[1.0, 2.0]]")
    (workspace / "link.onnx").symlink_to("checkpoint/model.safetensors")
    before = contents(workspace)
    assert "would be lost" in command(*arguments.split(), status=1).err
    assert contents(workspace) == before


def test_a_graph_that_was_not_named_replaces_only_its_predecessor(workspace, command, saved):
    exporter.export(torch.nn.ReLU().eval(), (torch.ones(2),), "net.encoder.onnx", verify=False)
    (workspace / "out").mkdir()
    (workspace / "out/model.onnx").write_text("from another exporter")
    before = contents(workspace)
    assert "net.encoder.onnx: it is not" in command("export", saved("bart"), "-o", "net.onnx", status=1).err
    assert "model.onnx: it is not" in command("export", saved("vit"), "-o", "out", status=1).err
    assert contents(workspace) == before
    for _ in range(2):
        command("export", saved("bart"), "-o", "other.onnx", "--no-verify")


def test_a_folder_never_pairs_a_graph_with_other_files(workspace, command, saved, monkeypatch):
    command("export", saved("gpt2"), "-o", "out", "--no-verify")
    before = contents(workspace)
    assert "'config.json'" in command("export", saved("bart"), "-o", "out", status=1).err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", mock.Mock(side_effect=OSError("no room")))
        command("export", saved("vit"), "-o", "out", "--no-verify", status=1)
    assert contents(workspace) == before
    (workspace / "net.py").write_text(NET)
    command("export", "net.py:build", "-o", "out")
    assert {path.name for path in (workspace / "out").iterdir()} == {"model.onnx", ".onnx-ops.json"}


def test_a_copied_graph_never_takes_another_models_tokenizer(workspace, command, saved):
    command("export", saved("gpt2"), "-o", "out/m.onnx", "--no-verify")
    shutil.copy("out/m.onnx", "out/copy.onnx")
    assert (
        command("generate", "out/copy.onnx", "w5", "-n", 2).out == command("generate", "out/m.onnx", "w5", "-n", 2).out
    )
    word_tokenizer(image_token="<image>").save_pretrained(shutil.copytree(saved("gpt2"), "other"))
    command("export", "other", "-o", "out/m.onnx", "--no-verify")
    shutil.copy("out/copy.onnx", "other")
    for copy in ("out/copy.onnx", "other/copy.onnx"):
        assert "other files than 'tokenizer.json'" in command("generate", copy, "w5", status=1).err


def test_one_rejected_graph_keeps_all_from_their_names(workspace, command, saved, monkeypatch):
    plant(monkeypatch, "linear", "", afterwards(lambda x: x * 2))
    command("export", saved("bart"), "-o", "out", status=1)
    assert [path.name for path in (workspace / "out").iterdir()] == ["encoder_model.rejected.onnx"]


def test_a_validation_that_did_not_run_is_told_even_when_quiet(workspace, command, monkeypatch):
    monkeypatch.setattr("exporter.validation.verdict.verify", lambda *_, **__: ValidationReport("not run"))
    (workspace / "net.py").write_text(f"{NET}import warnings; warnings.simplefilter('ignore')")
    assert "m.onnx is not validated" in command("export", "net.py:build", "-o", "m.onnx", "-q").err


@pytest.mark.skipif(torch.cuda.is_available(), reason="the file would run")
def test_a_file_that_only_a_copy_stood_in_for_is_told_even_when_quiet(workspace, command):
    (workspace / "net.py").write_text(NET.replace("eval()", "eval().bfloat16()").replace("2),)", "2).bfloat16(),)"))
    assert "was not run on CUDA" in command("export", "net.py:build", "-o", "m.onnx", "--target", "cuda", "-q").err


def test_terminal_escapes_stay_text(workspace, command):
    escape = "\x1b]0;title\x07"
    (workspace / "net.py").write_text(f"{NET}def fail(): raise ValueError('{escape}')\n")
    printed = [
        command("export", "net.py:fail", "-o", "m.onnx", status=1),
        command("export", "net.py:build", "-o", f"{escape}.onnx"),
        command("run", f"{escape}.absent", status=1),
    ]
    assert all("\\x1b]0;title\\x07" in out + err and "\x1b" not in out + err for out, err in printed)
