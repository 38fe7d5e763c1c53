"""The variables of the model's running functions."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Mapping
from types import CellType, FrameType

from exporter.capture.sources import model_frames
from exporter.capture.tracer import Tracer
from exporter.isolation.code_usage import is_models
from exporter.isolation.holders import UNDEFINED, fill
from exporter.isolation.python_state import PythonState, replaced
from exporter.isolation.running_code import unwatched

Names = tuple[str, ...]
Cells = Mapping[str, CellType]


def cells_of(*functions: object) -> dict[str, CellType]:
    plain = (function.args[0] if isinstance(function, functools.partial) else function for function in functions)
    closures = ((getattr(f, "__code__", None), getattr(f, "__closure__", None)) for f in plain)
    return {
        name: cell
        for code, cells in closures
        if code and cells
        for name, cell in zip(code.co_freevars, cells, strict=True)
    }


def unbind(cells: Cells, names: Names) -> None:
    for name in cells.keys() & names:
        fill(cells[name], [UNDEFINED])


def _frames() -> list[FrameType]:
    return [frame for frame in model_frames() if is_models(frame.f_code)]


def in_reach(tracer: Tracer, *more: object) -> PythonState:
    """All that the running functions can still get at."""
    values = [value for frame in _frames() for value in frame.f_locals.values()]

    def saved() -> PythonState:
        state = PythonState(*values, *more, everything=True, within=tracer.python)
        state.include(tracer.python.usages)
        return state

    return unwatched(saved)


def named_values() -> dict[tuple[str, int], object]:
    """A closure's variable and that of the function around it count as one."""
    return {(name, id(value)): value for frame in _frames() for name, value in frame.f_locals.items()}


def replace_everywhere(tracer: Tracer, old: object, new: object, *roots: object) -> bool:
    """Whether that could be done. An iterator or a bound method keeps what it has."""
    tracer.python.follow_everything()
    in_reach(tracer, *roots).replace({id(old): new})
    for frame in _frames():
        variables = frame.f_locals
        for name, value in list(variables.items()):
            if (other := replaced(value, {id(old): new})) is not value:
                variables[name] = other
                if sys.version_info < (3, 13):
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return old not in in_reach(tracer, *roots)
