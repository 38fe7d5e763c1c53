"""What an export leaves on the disk."""

import io
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import exporter
from exporter.files import drafts
from exporter.validation.report import ValidationReport
from tests.exporter.files.test_saving import in_child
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
    saved, write = [], drafts.write
    monkeypatch.setattr(drafts, "write", lambda *args: saved.append(write(*args)))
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


@both_layouts
def test_a_rejected_model_never_gets_the_name(path, monkeypatch, external_data):
    plant(monkeypatch, "linear", "", afterwards(lambda x: x * 2))
    with pytest.raises(exporter.ValidationError, match=r"m.onnx was not written; .* is in .*m.rejected.onnx"):
        exporter.export(layer(), (X,), path, external_data=external_data)
    assert set(contents(path.parent)) == {"m.rejected.onnx", *["m.rejected.onnx.data"] * external_data}
    failed_export(layer(), (X,), file := io.BytesIO())
    assert not file.getvalue()


@both_layouts
def test_a_model_that_could_not_be_run_replaces_only_its_like(path, monkeypatch, external_data):
    def export_unchecked():
        with monkeypatch.context() as patch:
            patch.setattr("exporter.validation.verdict.verify", lambda *_, **__: ValidationReport("not run"))
            exporter.export(layer(), (X,), path, external_data=external_data)
        return path.read_bytes()

    assert export_unchecked() != export_unchecked()
    exporter.export(layer(), (X,), path, external_data=external_data)
    before = contents(path.parent)
    with pytest.raises(exporter.ValidationError, match=r"(?s)not run.*m.unvalidated.onnx"):
        export_unchecked()
    assert before.items() <= contents(path.parent).items()
    assert exporter.load(path.with_name("m.unvalidated.onnx"))(X).shape == X.shape


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_during_validation_leaves_no_draft_for_good(path, monkeypatch, name):
    number = getattr(signal, name)

    def export_and_die():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        monkeypatch.setattr("exporter.validation.verdict.verify", lambda *_, **__: signal.raise_signal(number))
        exporter.export(layer(), (X,), path, external_data=True)

    assert in_child(export_and_die) == -number
    assert len(contents(path.parent)) == (2 if name == "SIGKILL" else 0)
    exporter.export(layer(), (X,), path, verify=False)
    assert set(contents(path.parent)) == {"m.onnx"}


def test_weights_that_changed_after_the_export_are_never_saved(path):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)).eval()
    exported, expected = exporter.export(model, (X,)), model(X)
    model[3].weight.data.neg_()
    for use in (lambda: exported.save(path), lambda: exported.model_proto, lambda: exported(X)):
        with pytest.raises(exporter.InvalidInputError, match=r"weights have changed since the export \('3.weight"):
            use()
    model[3].weight.data.neg_()
    model.half()  # which leaves the old memory as it was
    exported.save(path)
    torch.testing.assert_close(exporter.load(path)(X), expected)


def secretive(x, note="", folder=None):
    if x.shape[0] % 4:
        raise ValueError("a secret message")
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.view(-1, 4).exp(),)), f"<{note}>"  # a trade secret


@pytest.mark.parametrize("choice", [None, False, True])
def test_a_file_holds_the_users_text_only_on_request(path, monkeypatch, choice):
    texts = {"note": "a secret note", "folder": Path("/secret/place")}
    options = {"dynamic_axes": {"x": {0: "n"}}, "source_metadata": choice, "kwargs": texts}
    exported = exporter.export(secretive, (torch.rand(8),), path, **options)
    for saved in (path.read_bytes(), exported.model_proto.SerializeToString()):
        assert (b"secret " in saved, b"/secret" in saved, b"validation/" in saved) == (bool(choice),) * 3
        assert (b"test_keeping_files.py:" in saved) == (choice is not False)
    assert "if x.shape[0] % 4:" in exported.report.summary()
    assert exporter.load(path)(torch.rand(4), **texts)[1] == "<a secret note>"
    with pytest.raises(exporter.InvalidInputError, match="was fixed to"):
        exporter.load(path)(torch.rand(4), note="another")
    plant(monkeypatch, "exp", "", afterwards(lambda x: x * 2))
    blame = failed_export(secretive, (torch.rand(8),), path, **options).blame
    assert blame.op == "aten.exp.default"
    assert "a trade secret" in blame.source
