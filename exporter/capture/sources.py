"""The user's source line and module behind a call."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import torch

from exporter.torch_internals import module_call_code

TORCH = os.path.dirname(torch.__file__) + os.sep
EXPORTER = str(Path(__file__).parents[1]) + os.sep
_TORCH_LAYERS = os.path.join(TORCH, "nn", "modules", "")
_STANDARD = (functools.__file__, contextlib.__file__, "<frozen", "<eval_with_key")
_PLUMBING = (TORCH, EXPORTER, *_STANDARD)

Location = tuple[str, int]

# The source line and the module of the node of an ExportedProgram that is being replayed.
replayed: contextvars.ContextVar[tuple[str, str] | None] = contextvars.ContextVar("replayed", default=None)


def enter_model(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The frames below this one are the model's."""
    return function(*args, **kwargs)


def model_frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not enter_model.__code__:
        yield frame
        frame = frame.f_back


def current_source() -> str:
    return source_of((frame.f_code.co_filename, frame.f_lineno) for frame in model_frames())


def user_location() -> Location:
    frames = (frame for frame in model_frames() if not frame.f_code.co_filename.startswith(_PLUMBING))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in frames), ("", 0))


class SourceLocator:
    def __init__(self, root: torch.nn.Module) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._call = module_call_code()

    def __call__(self) -> tuple[str, str]:
        """The source line and the module path of the running call."""
        if (given := replayed.get()) is not None:
            return given
        modules = (frame.f_locals["self"] for frame in model_frames() if frame.f_code is self._call)
        return current_source(), next((self._paths[id(module)] for module in modules if id(module) in self._paths), "")


def source_in_stack_trace(text: str) -> str:
    return source_of((file, int(line)) for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', text)))


def source_of(innermost_first: Iterable[Location]) -> str:
    """The innermost line outside PyTorch; for a model made only of its layers, the line in the layer."""
    layer = None
    for file, line in innermost_first:
        if not file.startswith(_PLUMBING):
            return describe(file, line)
        if layer is None and file.startswith(_TORCH_LAYERS):
            layer = file, line
    return describe(*layer) if layer else ""


def describe(file: str, line: int) -> str:
    return f"{_short(file)}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


@functools.cache
def _short(file: str) -> str:
    """The path from its import root, so that a model's file tells nothing of the machine that wrote it."""
    path = Path(file)
    roots = [root for root in map(Path, map(os.path.abspath, sys.path)) if root in path.parents]
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix() if roots else path.name
