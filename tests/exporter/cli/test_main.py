import io
import subprocess
import sys
from pathlib import Path

import pytest

import exporter
from exporter import cli
from exporter.targets.table import TARGETS


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "exporter", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(exporter.__file__).parents[1])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "onnx", "onnxruntime", "transformers"}
    assert all(f"    {name} " in result.stdout for name in cli.COMMANDS)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (KeyError("x"), 1, "KeyError: 'x'\n`onnx-ops --traceback")],
)
def test_no_traceback_unless_asked_for(monkeypatch, capsys, error, status, message):
    def fail(_):
        raise error

    monkeypatch.setattr("exporter.cli.run.run", fail)
    assert cli.main(["run", "m.onnx"]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["export", "coverage"])
def test_help_names_the_targets_and_opsets(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    text, opsets = " ".join(capsys.readouterr().out.split()), TARGETS["portable"].opsets
    assert f"--target {{{','.join(TARGETS)}}}" in text
    assert f"from {opsets[0]} to {opsets[-1]}" in text


def test_provider_may_name_a_gpu(capsys):
    assert cli.build_parser().parse_args(["run", "m.onnx", "--provider", "cuda:1"]).provider == "cuda:1"
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "m.onnx", "--provider", "cuda:one"])
    assert "cuda:N, not 'cuda:one'" in capsys.readouterr().err


def test_traceback_option():
    with pytest.raises(exporter.ModelFileError):
        cli.main(["--traceback", "run", "absent.onnx"])


def test_an_output_stream_that_is_not_unicode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert cli.main(["coverage", "--format", "markdown"]) == 0
    assert rb"\u2713 ok" in written.getvalue()
