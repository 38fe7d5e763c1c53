"""The examples in the README and the docs run, and their links and commands are real."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from exporter.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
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


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_to_files_and_commands_parse(name):
    for link in re.findall(r"\]\(([^)#:]+)[^):]*\)", PAGES[name]):
        assert (ROOT / name).parent.joinpath(link).exists(), link
    for command in re.findall(r"^(?:\$ |.* && )?onnx-ops ([^\[\n|]*)$", PAGES[name], re.MULTILINE):
        assert build_parser().parse_args(shlex.split(command, comments=True)).run
