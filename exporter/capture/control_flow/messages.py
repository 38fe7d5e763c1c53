"""Whether text is only shown to a person, so that a formula may stand for a dynamic number in it."""

from __future__ import annotations

import ast
import functools
import inspect
import io
import itertools
import logging
import re
import sys
from types import FrameType

from exporter.capture import failures
from exporter.capture.assertions import catching_frame, is_raising
from exporter.capture.sources import model_frames
from exporter.capture.syntax.source_files import syntax_tree
from exporter.isolation.code_usage import Home, home_of, is_models, usage_of
from exporter.isolation.holders import base_of

_SHOWING = re.compile(r"print|warn\w*|info\w*|debug|error|exception|critical|write|set_description|record_function")
_CHECKING = re.compile(r"\w*(assert|check)\w*")
_Message = tuple[tuple[int, int], tuple[int, int], ast.Call | None]  # its start and end, and the call that takes it


def is_shown() -> bool:
    """Whether the model's running expression is part of a message."""
    for frame in model_frames():
        if frame.f_globals is vars(failures):
            return True
        if is_models(frame.f_code) and not frame.f_code.co_name.endswith(("repr__", "str__", "repr")):
            return frame.f_globals.get("__name__", "").endswith("logging") or _is_in_message(frame)
    return True


def _is_in_message(frame: FrameType) -> bool:
    messages = _messages(syntax_tree(frame.f_code.co_filename, frame.f_globals))
    if messages is None:
        return is_raising(frame) or any(map(_SHOWING.fullmatch, frame.f_code.co_names))
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    calls = [call for start, end, call in messages if start <= (line or 0, column or 0) <= end]
    if any(call is not None and _only_shows(call, frame) for call in calls):
        return True
    return (None in calls or is_raising(frame)) and not _may_read_error()


def _may_read_error() -> bool:
    """Whether a handler of the user's gives it a name."""
    catcher = catching_frame()
    if catcher is None or (usage := usage_of(catcher.f_code)).home is not Home.USER:
        return False
    names = [step.opname for step in usage.instructions]
    return any(a == "CHECK_EXC_MATCH" and b.startswith("STORE_") for a, b in zip(names, names[2:], strict=False))


def _only_shows(call: ast.Call, frame: FrameType) -> bool:
    """A function of the user's may have such a name too, and a stream in memory may be read."""
    if isinstance(call.func, ast.Attribute) and isinstance(_value_of(call.func.value, frame), logging.Logger):
        return True
    function = _value_of(call.func, frame)
    if inspect.isfunction(function := getattr(function, "__func__", function)):
        return home_of(function.__code__.co_filename) is not Home.USER
    if base_of(getattr(function, "__self__", None)):
        return False
    places = [getattr(call.func, "value", None), *(keyword.value for keyword in call.keywords if keyword.arg == "file")]
    streams = (_value_of(place, frame) for place in places)
    return not any(isinstance(stream, io.StringIO) and stream not in (sys.stdout, sys.stderr) for stream in streams)


def _value_of(node: ast.expr | None, frame: FrameType) -> object:
    """Of a name and its attributes. None for anything else."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, frame), node.attr, None)
    return frame.f_locals.get(node.id, frame.f_globals.get(node.id)) if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=32)
def _messages(tree: ast.Module | None) -> list[_Message] | None:
    if tree is None:
        return None
    found: list[tuple[ast.expr | ast.stmt, ast.Call | None]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise):
            found.append((node, None))
        elif isinstance(node, ast.Assert) and node.msg:
            found.append((node.msg, None))
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            if _SHOWING.fullmatch(name):
                found.append((node, node))
            elif _CHECKING.fullmatch(name):
                found += [(part, node) for part in (*node.args[1:], *(keyword.value for keyword in node.keywords))]
    return [((n.lineno, n.col_offset), (n.end_lineno or 0, n.end_col_offset or 0), call) for n, call in found]
