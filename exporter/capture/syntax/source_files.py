"""The syntax trees of the files that a model's code comes from."""

from __future__ import annotations

import ast
import functools
import linecache


def source_text(file: str, namespace: dict[str, object]) -> str:
    linecache.checkcache(file)  # it may have been edited and run again
    return "".join(linecache.getlines(file, namespace))


def syntax_tree(file: str, namespace: dict[str, object]) -> ast.Module | None:
    """None if the source is lost. The tree is shared, so copy what is to be changed."""
    return _parsed(source_text(file, namespace))


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text) if text else None
    except SyntaxError:  # the file has changed since it was imported
        return None
