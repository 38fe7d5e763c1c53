"""The formats in which a coverage report can be had."""

from __future__ import annotations

import abc
import json
import os
from pathlib import Path
from typing import Any

from exporter.errors import InvalidInputError
from exporter.files import atomic
from exporter.reports.document import Document
from exporter.reports.html_format import as_html
from exporter.reports.text_formats import as_markdown, as_text

_FORMAT_OF = {".txt": "terminal", ".json": "json", ".md": "markdown", ".html": "html"}


class Report(abc.ABC):
    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data, with its `format_version`."""

    @abc.abstractmethod
    def document(self) -> Document: ...

    def render(self, format: str = "terminal") -> str:
        """The report as "terminal" text, "json", "markdown" or "html"."""
        if format == "json":
            return json.dumps(self.to_dict(), indent=2) + "\n"
        renderers = {"terminal": as_text, "markdown": as_markdown, "html": as_html}
        if format not in renderers:
            raise InvalidInputError(f"format must be 'terminal', 'json', 'markdown' or 'html', not {format!r}")
        return renderers[format](self.document())

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the report, by default in the format that the path's suffix names."""
        atomic.write_text(path, self.render(format or format_of(path)))

    def __str__(self) -> str:
        return self.render()


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in _FORMAT_OF:
        raise InvalidInputError(f"cannot tell a report's format from {path}; end it in {', '.join(_FORMAT_OF)}")
    return _FORMAT_OF[suffix]
