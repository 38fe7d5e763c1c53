"""A model's draws from NumPy or `random`, and the numbers that it changes in Python."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import linecache
import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import numpy as np

from exporter.isolation.code_usage import is_models
from exporter.isolation.holders import GENERATORS
from exporter.isolation.line_tracing import lines_traced
from exporter.isolation.python_state import PythonState

_RANDOM_MODULES = ("random", "secrets", "numpy.random")


def changed_numbers(state: PythonState) -> list[str]:
    """Each as "'steps' from 0 to 1"."""
    numbers = (change for change in state.entries() if all(isinstance(n, int | float | np.number) for n in change[2:]))
    return [
        f"{state.name_of(holder, key)!r} from {old} to {new}"
        for holder, key, old, new in numbers
        if str(old) != str(new)
    ]


def keep_records(state: PythonState) -> None:
    """A list in a closure that the model only adds to is the caller's record of the calls, and these were made."""
    variables = {name for usage in state.usages for name in usage.code.co_freevars}
    for change in state.unread():
        if change.key is None and state.name_of(change.holder) in variables:
            state.keep(change.holder)


def global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


@contextlib.contextmanager
def lines_that_draw() -> Iterator[list[str]]:
    """Collects the lines that this thread runs and that use a generator of Python's or NumPy's. It slows the block."""
    found: list[str] = []

    def on_event(frame: FrameType, event: str) -> None:
        chains = _names_by_line(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ()
        if any(_leads_to_generator(frame, chain) for chain in chains):
            path, number = frame.f_code.co_filename, frame.f_lineno
            line = f"{Path(path).name}:{number}: {linecache.getline(path, number).strip()}".removesuffix(": ")
            found.extend({line} - set(found))

    with lines_traced(lambda frame: is_models(frame.f_code), on_event):
        yield found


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
