"""A document as one HTML page that loads nothing, and reads in full without its script."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import itertools

import jinja2
from markupsafe import Markup

from exporter.reports.document import Document
from exporter.text import printable


def as_html(document: Document) -> str:
    folder = importlib.resources.files("exporter.reports") / "page"
    template, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    runs = itertools.groupby(document.table.columns, lambda column: column.group)
    return environment.from_string(template).render(
        document=document,
        groups=[(group, len(list(columns))) for group, columns in runs],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
