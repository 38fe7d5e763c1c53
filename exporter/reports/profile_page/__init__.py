"""A profile as one HTML page that loads nothing. Its script draws the modules with d3-hierarchy, which is kept here."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from exporter.text import printable


def as_page(profile: Mapping[str, Any], titles: Sequence[str]) -> str:
    folder = importlib.resources.files(__name__)
    template, style, own, library, licence = (
        (folder / name).read_text("utf-8")
        for name in ("page.html", "page.css", "page.js", "d3-hierarchy.min.js", "d3-hierarchy.LICENSE")
    )
    script = f"/*\n{licence}*/\n{library}\n{own}"
    files = [
        {key: value for key, value in file.items() if not key.startswith("by_")} | {"title": title}
        for file, title in zip(profile["files"], titles, strict=True)
    ]
    data = json.dumps(_printable({**profile, "files": files}), separators=(",", ":"))
    return jinja2.Template(template, autoescape=True).render(
        title=printable(", ".join(titles)),
        style=Markup(style),
        data=Markup(data.replace("<", "\\u003c")),  # so that no name can end the element
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _printable(data: object) -> object:
    if isinstance(data, dict):
        return {printable(key): _printable(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data
