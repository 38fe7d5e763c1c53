"""The examples in the README and the docs run, and their links and commands are real."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from exporter.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
TESTED_WITH_A_MODEL = ("docs/generation.md", "docs/clients.md")  # in tests/exporter/hub and tests/clients
EXAMPLES = [
    pytest.param(code, id=f"{name}-{index}")
    for name, text in sorted(PAGES.items())
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if name not in TESTED_WITH_A_MODEL
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code)
    runpy.run_path("example.py")


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_a_file_of_the_examples_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert list(tmp_path.glob("*.onnx"))


def test_the_architectures_listings_are_those_of_its_model(tmp_path, monkeypatch):
    page = PAGES["docs/architecture.md"]
    monkeypatch.chdir(tmp_path)
    Path("gate.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    exported = runpy.run_path("gate.py")["exported"]
    assert exported.report.program in page
    assert re.findall(r"= (\w+)[ (]", page.partition("```onnx")[2].partition("```")[0]) == [
        node.op_type for node in exported.model.graph.all_nodes()
    ]


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_to_files_and_commands_parse(name):
    for link in re.findall(r"\]\(([^)#:]+)[^):]*\)", PAGES[name]):
        assert (ROOT / name).parent.joinpath(link).exists(), link
    for command in re.findall(r"^(?:\$ |.* && )?onnx-ops ([^\[\n|]*)$", PAGES[name], re.MULTILINE):
        assert build_parser().parse_args(shlex.split(command, comments=True)).run
