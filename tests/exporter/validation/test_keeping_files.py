"""What an export leaves on the disk."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import exporter
from exporter.files import saving
from tests.exporter.validation.planting import afterwards, failed_export, plant

both_layouts = pytest.mark.parametrize("external_data", [False, True])
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="modes and links")
X = torch.ones(2, 32)


def layer():
    return nn.Linear(32, 32).eval()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "m.onnx"


@both_layouts
def test_a_rejected_model_goes_beside_the_good_one(path, monkeypatch, external_data):
    exporter.export(layer(), (X,), path, external_data=external_data)
    path.with_name("m.rejected.onnx").write_text("the user's own")
    before = contents(path.parent)
    plant(monkeypatch, "linear", "", afterwards(lambda x: x * 2))
    for _ in range(2):
        with pytest.raises(
            exporter.ValidationError, match=r"m.onnx is as it was; .* is in .*m.rejected1.onnx"
        ) as caught:
            exporter.export(layer(), (X,), path, external_data=external_data)
    after = contents(path.parent)
    assert before.items() <= after.items()
    assert len(after) == len(before) + 1 + external_data
    assert caught.value.report.blame.op == "aten.linear.default"
    assert exporter.load(path.with_name("m.rejected1.onnx"))(X).shape == X.shape


@both_layouts
def test_an_interrupted_validation_leaves_the_folder_as_it_was(path, monkeypatch, external_data):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    exporter.export(layer(), (X,), path, external_data=external_data)
    before = contents(path.parent)
    monkeypatch.setattr("exporter.validation.verdict.verify", interrupt)
    with pytest.raises(KeyboardInterrupt):
        exporter.export(layer(), (X,), path, external_data=external_data)
    assert contents(path.parent) == before


@on_posix
@both_layouts
def test_private_files_stay_private(path, monkeypatch, external_data):
    exporter.export(layer(), (X,), path, external_data=external_data)
    for file in path.parent.iterdir():
        file.chmod(0o600)
    exporter.export(layer(), (X,), path, external_data=True)
    plant(monkeypatch, "linear", "", afterwards(lambda x: x * 2))
    failed_export(layer(), (X,), path, external_data=True)
    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 4


@on_posix
@pytest.mark.parametrize("folder", ["out", "."])
def test_a_link_is_followed_with_external_data_too(path, tmp_path, folder):
    link = tmp_path / folder / "link.onnx"
    link.symlink_to(path)
    path.with_name("loop.onnx").symlink_to("loop.onnx")
    for _ in range(3):
        model = layer()
        exporter.export(model, (X,), link, external_data=True)
        for name in (link, path):
            torch.testing.assert_close(exporter.load(name)(X), model(X))
    assert link.is_symlink()
    assert len(list(link.parent.glob("*.data"))) == len(list(path.parent.glob("*.data"))) == 1
    with pytest.raises(exporter.ModelFileError, match="symbolic links"):
        exporter.export(model, (X,), path.with_name("loop.onnx"))


def test_without_a_path_the_model_is_saved_once(monkeypatch):
    saved, write = [], saving.write
    monkeypatch.setattr(saving, "write", lambda *args: saved.append(write(*args)))
    exporter.export(layer(), (X,), dynamic_shapes=[{0: "batch"}])
    assert len(saved) == 1


def test_only_the_latest_reproductions_are_kept(tmp_path, monkeypatch):
    for age in range(9):
        (old := tmp_path / f"onnx-ops-mismatch-{age}").mkdir()
        os.utime(old, (1000 - age, 1000 - age))
    plant(monkeypatch, "linear", "", afterwards(lambda x: x * 2))
    script = Path(failed_export(layer(), (X,)).blame.script)
    assert set(tmp_path.glob("onnx-ops-mismatch-*")) == {script.parent, *tmp_path.glob("onnx-ops-mismatch-[0-3]")}
    assert len(list(tmp_path.glob("onnx-ops-mismatch-*"))) == 5


def test_source_lines_and_file_names_can_be_left_out(path, monkeypatch):
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.view(-1, 4).exp(),))  # a trade secret

    options = {"dynamic_shapes": [{0: "n"}]}
    exporter.export(model, (torch.rand(8),), path, **options)
    assert b"a trade secret" in path.read_bytes()
    report = exporter.export(model, (torch.rand(8),), path, **options, source_metadata=False).report
    assert not any(text in path.read_bytes() for text in (b"secret", b".py", b"keeping_files"))
    assert exporter.placement(path).summary() in report.summary()
    plant(monkeypatch, "exp", "", afterwards(lambda x: x * 2))
    blame = failed_export(model, (torch.rand(8),), source_metadata=False).blame
    assert blame.op == "aten.exp.default"
    assert "a trade secret" in blame.source
