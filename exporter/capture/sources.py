"""The user's source line behind a call."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_EXPORTER = str(Path(__file__).parents[1]) + os.sep
_ENTRY = os.path.join(_EXPORTER, "capture", "flat_model.py")
_PLUMBING = (_TORCH, _EXPORTER, functools.__file__, os.path.join(os.path.dirname(os.__file__), "contextlib"), "<frozen")

Location = tuple[str, int]


def current_source() -> str:
    return source_of(_callers(sys._getframe(1)))


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _ENTRY:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            return frame
        frame = frame.f_back
    return None


def source_in_stack_trace(text: str) -> str:
    return source_of((file, int(line)) for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', text)))


def source_of(innermost_first: Iterable[Location]) -> str:
    """The innermost line outside PyTorch; for a model made only of its layers, the line in the layer."""
    layer = None
    for file, line in innermost_first:
        if file == _ENTRY:
            break
        if not file.startswith(_PLUMBING) and not file.startswith("<eval_with_key"):
            return _describe(file, line)
        if layer is None and file.startswith(_TORCH_LAYERS):
            layer = file, line
    return _describe(*layer) if layer else ""


def _callers(frame: FrameType | None) -> Iterator[Location]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def _describe(file: str, line: int) -> str:
    return f"{_short(file)}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


@functools.cache
def _short(file: str) -> str:
    """The path from its import root, so that a model's file tells nothing of the machine that wrote it."""
    path = Path(file)
    roots = [root for root in map(Path, map(os.path.abspath, sys.path)) if root in path.parents]
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix() if roots else path.name
