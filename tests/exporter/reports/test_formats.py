import json
import re

import markdown_it
import pytest
import torch
from rich.console import Console

import exporter
from exporter.reports.text_formats import print_document
from tests.exporter.reports.examples import MARKUP, report_full_of


def test_markup_stays_text_in_the_terminal_and_in_json():
    report = report_full_of(MARKUP)
    assert str(report).count(MARKUP) == str(report_full_of("@@")).count("@@") == 11
    assert json.loads(report.render("json"))["ops"][0]["sources"] == [MARKUP, MARKUP]


def test_a_narrow_terminal_puts_the_place_under_the_name():
    console = Console(width=80, record=True)
    print_document(exporter.coverage(lambda x: x.relu(), torch.ones(2)).document(), console)
    assert re.search(
        r"\naten.relu.default +1 +float32 +library +Relu +stays *\n  test_formats.py:\d+ *\n", console.export_text()
    )


def test_markup_stays_text_in_markdown():
    def parsed(text):
        blocks = (
            markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(report_full_of(text).render("markdown"))
        )
        return [(token.type, token.content) for block in blocks for token in block.children or [block]]

    assert parsed(MARKUP) == [(kind, content.replace("WORD", MARKUP)) for kind, content in parsed("WORD")]


@pytest.mark.parametrize("text", ["# a", "- a", "1. a", "    a", "===", "+ a"])
def test_a_line_starts_no_markdown_block(text):
    def blocks(text):
        return [token.type for token in markdown_it.MarkdownIt().parse(report_full_of(text).render("markdown"))]

    assert blocks(text) == blocks("a")


@pytest.mark.parametrize("suffix", [".txt", ".json", ".md", ".html"])
def test_control_characters_are_spelled_out(tmp_path, suffix):
    report_full_of("é\x1b[2J\r\u202e\ud800").save(path := tmp_path / f"rapport é{suffix}")
    text = path.read_bytes().decode()
    assert not set(text) & set("\x1b\r\u202e")
    assert "u202e" in text


def test_unknown_formats(tmp_path):
    with pytest.raises(exporter.InvalidInputError, match="not 'pdf'"):
        report_full_of("a").render("pdf")
    with pytest.raises(exporter.InvalidInputError, match=r"end it in \.txt, \.json, \.md, \.html"):
        report_full_of("a").save(tmp_path / "report.pdf")
