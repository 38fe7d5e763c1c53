"""Giving live functions other code, and their modules other globals, for a while. Every thread sees both."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

_FROZEN_BY_PYTHON = 1000  # at most: some versions keep their immortal objects there


def functions_in(files: set[str]) -> list[FunctionType]:
    """`gc.freeze()`, which servers call before they fork, hides objects from the search."""
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    gc.unfreeze()
    found = [live for live in gc.get_objects() if type(live) is FunctionType and live.__code__.co_filename in files]
    if is_frozen:
        gc.freeze()
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Itself, and that of each function in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def replace_code(function: FunctionType, code: CodeType, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = code


def replace_globals(namespace: dict[str, object], values: Mapping[str, object], undo: contextlib.ExitStack) -> None:
    """A new name hides the builtin, in this module alone."""
    undo.callback(namespace.update, {name: namespace[name] for name in values if name in namespace})
    for name in values.keys() - namespace.keys():
        undo.callback(namespace.pop, name)
    namespace.update(values)
