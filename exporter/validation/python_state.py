"""What a model keeps in Python from call to call, and a file cannot: counters, and NumPy's or `random`'s draws."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import linecache
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from exporter.snapshot import GENERATORS, Assignment, Snapshot

_RANDOM_MODULES = ("random", "secrets", "numpy.random")
_LIBRARIES = ("exporter", "numpy", "random", "secrets", "torch")


class Variables:
    """The closures, globals and class attributes that a model's code names. They are watched, and never restored."""

    def __init__(self, model: Callable[..., Any], modules: torch.nn.Module) -> None:
        kinds = dict.fromkeys(map(type, (model, *modules.modules())))
        self._classes = [kind for kind in kinds if not _is_library(kind.__module__)]
        functions = [model, *(getattr(kind, name, None) for kind in self._classes for name in ("forward", "__call__"))]
        self._functions = [inspect.unwrap(one) for one in functions if inspect.isfunction(one) or inspect.ismethod(one)]
        self._before = self._values()
        self._snapshot = Snapshot(self._before)

    def changed_numbers(self) -> list[str]:
        rebound = (Assignment(name, self._before.get(name), value) for name, value in self._values().items())
        return changed_numbers([*rebound, *self._snapshot.assignments()])

    def drew(self) -> bool:
        return self._snapshot.drew()

    def _values(self) -> dict[str, object]:
        values = {f"{kind.__name__}.{name}": value for kind in self._classes for name, value in vars(kind).items()}
        for function in self._functions:
            if not _is_library(getattr(function, "__module__", None) or ""):
                with contextlib.suppress(TypeError, ValueError):  # a builtin, or a cell that is still empty
                    variables = inspect.getclosurevars(function)
                    values |= {**variables.globals, **variables.nonlocals}
        return {name: value for name, value in values.items() if not isinstance(value, torch.nn.Module)}


def changed_numbers(assignments: Iterable[Assignment]) -> list[str]:
    """Each as "'steps' from 0 to 1"."""
    numbers = (one for one in assignments if all(isinstance(side, int | float | np.number) for side in one[1:]))
    return [f"{name!r} from {before} to {after}" for name, before, after in numbers if str(before) != str(after)]


def global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


@contextlib.contextmanager
def lines_that_draw() -> Iterator[list[str]]:
    """Collects the lines that this thread runs and that use a generator of Python's or NumPy's. It slows the block."""
    found: list[str] = []

    def on_call(frame: FrameType, *_: object) -> Any:
        return None if _is_library(frame.f_globals.get("__name__", "")) else on_line

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        chains = _names_by_line(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ()
        if any(_leads_to_generator(frame, chain) for chain in chains):
            path, number = frame.f_code.co_filename, frame.f_lineno
            line = f"{Path(path).name}:{number}: {linecache.getline(path, number).strip()}".removesuffix(": ")
            found.extend({line} - set(found))
        return on_line

    previous = sys.gettrace()
    try:
        sys.settrace(on_call)
        yield found
    finally:
        sys.settrace(previous)


@functools.lru_cache(maxsize=1024)
def _names_by_line(code: CodeType) -> dict[int | None, list[list[str]]]:
    """The dotted names that each line reads, such as ["np", "random", "rand"]."""
    lines: dict[int | None, list[list[str]]] = {}
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")):
            chain = [instruction.argval if isinstance(instruction.argval, str) else instruction.argval[-1]]
            lines.setdefault(instruction.positions and instruction.positions.lineno, []).append(chain)
        else:
            chain = []
    return lines


def _leads_to_generator(frame: FrameType, chain: list[str]) -> bool:
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0]))
    for name in chain[1:]:
        if _is_generator(value):
            return True
        value = inspect.getattr_static(value, name, None)
    return _is_generator(value) and not isinstance(value, GENERATORS)  # one that is only passed on draws elsewhere


def _is_generator(value: object) -> bool:
    if inspect.ismodule(value):
        return value.__name__ in _RANDOM_MODULES
    if inspect.isroutine(value):
        owner, home = getattr(value, "__self__", None), getattr(value, "__module__", None) or ""
        return isinstance(owner, GENERATORS) or home.startswith("numpy.random")
    return isinstance(value, GENERATORS)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in (*_LIBRARIES, *sys.stdlib_module_names) and module != "__main__"
