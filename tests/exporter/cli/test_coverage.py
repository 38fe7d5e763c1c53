import json

import pytest

from exporter.cli import main
from exporter.reports.library_coverage import LibraryCoverage


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # restores the path that loading a source extends
    (tmp_path / "mine.py").write_text("from tests.exporter.reports.examples import gaps_source, whole_source")


def test_a_gap_fails_the_command(capsys):
    assert main(["coverage", "mine.py:gaps_source"]) == 1
    text = capsys.readouterr().out
    assert text.index("custom_translation_table=table") < text.index("aten.relu.default")
    assert text.endswith("Does not export: 2 of 6 ops missing.\n")


def test_json_is_all_that_goes_to_standard_output(capsys):
    assert main(["coverage", "mine.py:whole_source", "--format", "json", "--target", "cuda", "--opset", "18"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["model"], data["target"], data["opset"]) == ("mine.py:whole_source", "cuda", 18)


@pytest.mark.parametrize(("name", "start"), [("r.html", "<!DOCTYPE"), ("r.md", "# Coverage"), ("r.json", "{")])
def test_the_suffix_names_the_format(tmp_path, capsys, name, start):
    assert main(["coverage", "mine.py:gaps_source", "-o", name]) == 1
    assert (tmp_path / name).read_text("utf-8").startswith(start)
    assert "2 of 6 ops missing" in capsys.readouterr().out


def test_without_a_model(capsys):
    assert main(["coverage", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out) == LibraryCoverage.recorded().to_dict()
    name = next(iter(LibraryCoverage.recorded().to_dict()["operators"]))
    assert main(["coverage", "-k", name]) == 0
    assert f"\n{name} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:build", "there is no such file"),
        ("absent.py:build -o r.pdf", "cannot tell a report's format"),
        ("absent.py:build -o absent/r.md", "there is no folder"),
        ("--dtype float16", "no SOURCE is given"),
        ("mine.py:gaps_source -k relu", "does not go with a model"),
        ("mine.py:gaps_source --opset 7", "opset 7 is not supported"),
    ],
)
def test_bad_input(capsys, arguments, message):
    assert main(["coverage", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
