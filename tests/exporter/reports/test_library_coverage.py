from pathlib import Path

import pytest

import exporter
from exporter.reports.library_coverage import LibraryCoverage
from tests.exporter.reports.examples import library


def test_every_cell_is_a_recorded_verdict():
    lines = library().render("markdown").splitlines()
    assert lines[2] == "**2 of 3 operators ok in float32; with torch.onnx.export, 2 of 3.**"
    for line in [
        "Drawn: 3 samples per operator, seed 7. Versions: torch 2.99.",
        "| float32 | 2 of 3 | 1 of 2, 1 wrong | 2 of 3, 1 wrong | 1 of 1 |",
        "| operator | float32 | int64 | torch.onnx.export |",
        "| abs | ✓ ✓ | ✓ | W · |",
        "| mm | ✓ · | U | ✓ ✓ |",
        "| sort | R W | · | ✓ · |",
        "| mm | int64 | unrunnable | No kernel. |",
    ]:
        assert line in lines


def test_narrowing_by_name():
    text = str(library().matching("SOR"))
    assert "sort" in text
    assert "abs" not in text
    assert "No kernel" not in text
    with pytest.raises(exporter.InvalidInputError, match="no operator's name holds 'zzz'"):
        library().matching("zzz")


def test_the_docs_page_is_current():
    page = Path(__file__).parents[3] / "docs" / "operators.md"
    is_current = page.read_text("utf-8") == LibraryCoverage.recorded().render("markdown")
    assert is_current, "run: onnx-ops coverage -o docs/operators.md"
