"""The HTML page, in a real browser."""

import pytest
import torch

import exporter
from tests.exporter.reports.examples import MARKUP, TABLE, library, report_full_of, with_gaps


@pytest.fixture(scope="module")
def report():
    return exporter.coverage(with_gaps, (torch.ones(3),), custom_translation_table=TABLE)


def shown(page):
    return page.locator("#ops tbody tr:visible td:first-child").all_inner_texts()


def test_search_and_filters(show, report):
    page = show(report)
    assert shown(page) == [entry.op for entry in report.ops]
    page.get_by_label("Search").fill("ATEN .relu.")
    page.keyboard.press("Enter")
    assert (shown(page), page.locator("output").inner_text()) == (["aten.relu.default"], "1 of 6")
    page.get_by_label("Search").fill("return gate(")  # in one row, this is in a line that is folded away
    assert shown(page) == ["coverage_test.gate.default", "coverage_test.composite.default"]
    page.get_by_label("lowered by").select_option("missing")
    assert shown(page) == ["coverage_test.gate.default"]
    page.get_by_label("CUDA").select_option("leaves")
    assert page.get_by_text("Nothing matches.").is_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("lowered by").select_option("")
    assert shown(page) == ["aten.tan.default"]


def test_the_chart_is_to_scale(show, report):
    chart = show(report).locator("figure").first
    widths = [chart.get_by_title(title).bounding_box()["width"] for title in ("library: 4", "missing: 2", "custom: 1")]
    assert widths[2] > 20
    assert widths == pytest.approx([4 * widths[2], 2 * widths[2], widths[2]], rel=0.02)


def test_the_matrix_filters_rows_and_columns(show):
    page = show(library())
    for dtype, result, operators in [
        ("", "not ok", ["mm", "sort"]),
        ("float32", "not ok", ["sort"]),
        ("", "ok, unlike torch.onnx.export", ["abs"]),
        ("", "not ok, unlike torch.onnx.export", ["sort"]),
        ("int64", "not ok", ["mm"]),
    ]:
        page.get_by_label("dtype").select_option(dtype)
        page.get_by_label("result").select_option(result)
        assert shown(page) == operators
    assert page.locator("#ops :is(th, td):visible").all_inner_texts() == ["", "int64", "operator", "static", "mm", "U"]


def test_markup_stays_text(show):
    page = show(report_full_of(MARKUP))
    assert page.title() == f"Coverage of {MARKUP}"
    assert page.locator("body").text_content().count(MARKUP) == report_full_of("@@").render("html").count("@@") - 3
    assert page.locator("img").count() == 0
    page.get_by_label("dtype").select_option(index=1)
    assert shown(page) == [MARKUP]


def test_on_a_phone_without_scripts(show, report):
    page = show(report, viewport={"width": 360, "height": 700}, java_script_enabled=False)
    assert len(shown(page)) == 6
    assert not page.get_by_label("Search").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
