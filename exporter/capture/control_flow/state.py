"""The Python values that a block can reach and change: variables, attributes, and the members of containers."""

from __future__ import annotations

import collections
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from exporter.capture.control_flow.rewriting import BLOCK
from exporter.capture.control_flow.sequences import NUMBERS, UNDEFINED, DynamicSequence
from exporter.capture.tracer import Tracer
from exporter.program.tensors import Variable

Contents = dict[Any, Any] | list[Any]  # a cell's are a list of one
Changes = dict[int, Contents]  # by the holder's id

_OPAQUE = (str, type(None), *NUMBERS, torch.Tensor, type, ModuleType, logging.Logger, Tracer, Variable, torch.fx.Graph)
_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hook" in name)
_DEPTH = 4  # how far to follow objects that are not modules


class Unmergeable(Exception):
    """Why a block cannot become part of an If or a Loop."""


class State:
    def __init__(self, *roots: object) -> None:
        self.saved: dict[int, tuple[Any, Contents]] = {}
        self.reads_iterator = False  # whose position cannot be saved
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen: dict[int, object] = {}
        for root in roots:
            self._visit(root, _DEPTH)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def changes(self) -> Changes:
        now = ((key, contents_of(holder), before) for key, (holder, before) in self.saved.items())
        return {key: contents for key, contents, before in now if _differ(contents, before)}

    def write(self, changes: Changes) -> None:
        for key, contents in changes.items():
            _fill(self.saved[key][0], contents)

    def restore(self) -> None:
        self.write({key: self.saved[key][1] for key in self.changes()})
        changed = [(array, before) for array, before in self._arrays if array.tobytes() != before.tobytes()]
        for array, before in changed:
            array[...] = before
        if changed:
            raise Unmergeable("it writes to a NumPy array")

    def replace(self, replacements: Mapping[int, Any]) -> None:
        """Put other objects in place of those with these ids."""

        def replaced(value: Any) -> Any:
            if not isinstance(value, tuple):
                return replacements.get(id(value), value)
            members = list(map(replaced, value))
            return like(value, members) if _differ(members, list(value)) else value

        for holder, _ in self.saved.values():
            before = contents_of(holder)
            after = (
                {k: replaced(v) for k, v in before.items()} if isinstance(before, dict) else [*map(replaced, before)]
            )
            if _differ(after, before):
                _fill(holder, after)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, _OPAQUE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, set, collections.deque, CellType)) and not isinstance(value, DynamicSequence):
            self.saved[id(value)] = value, (contents := contents_of(value))
            members = [v for k, v in contents.items() if k not in _HOOKS] if isinstance(contents, dict) else contents
        elif isinstance(value, np.ndarray):
            self._arrays += [(value, value.copy())] if value.flags.writeable else []
            members = []
        elif isinstance(value, tuple):
            members = list(value)
        elif isinstance(value, FunctionType):
            members = self._reached_by(value)
        elif isinstance(value, MethodType):
            members = [value.__self__]
        elif isinstance(value, functools.partial):
            members = [value.func, value.args, value.keywords]
        else:
            depth = _DEPTH if isinstance(value, torch.nn.Module) else depth - 1
            members = [vars(value)] if depth >= 0 and hasattr(value, "__dict__") else []
        for member in members:
            self._visit(member, depth)

    def _reached_by(self, function: FunctionType) -> list[Any]:
        cells, namespace = function.__closure__ or (), function.__globals__
        if function.__name__.startswith(BLOCK):
            self.reads_iterator |= any(isinstance(contents_of(cell)[0], Iterator) for cell in cells)
            self.saved.setdefault(id(namespace), (namespace, contents_of(namespace)))
        named = [namespace.get(name) for name in _names_in(function.__code__)]
        callees = (value for value in named if isinstance(value, FunctionType) and value.__globals__ is namespace)
        return [
            *cells,
            *callees,
            *(value for value in named if isinstance(value, (list, dict, np.ndarray, torch.nn.Module))),
        ]


def cells_of(*functions: Callable[..., Any]) -> dict[str, CellType]:
    closures = ((getattr(f, "__code__", None), getattr(f, "__closure__", None)) for f in functions)
    return {
        name: cell
        for code, cells in closures
        if code and cells
        for name, cell in zip(code.co_freevars, cells, strict=True)
    }


def unbind(cells: Mapping[str, CellType], names: tuple[str, ...]) -> None:
    for name in cells.keys() & names:
        _fill(cells[name], [UNDEFINED])


def contents_of(holder: Any) -> Contents:
    if not isinstance(holder, CellType):
        return dict(holder) if isinstance(holder, dict) else list(holder)
    try:
        return [holder.cell_contents]
    except ValueError:
        return [UNDEFINED]


def like(sequence: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    return sequence._make(members) if hasattr(sequence, "_make") else type(sequence)(members)


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, type(code)) else ()


def _differ(first: Contents, second: Contents) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() != second.keys() or any(member is not second[key] for key, member in first.items())
    return len(first) != len(second) or any(map(operator.is_not, first, second))


def _fill(holder: Any, contents: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = contents[0]
        if contents[0] is UNDEFINED:
            del holder.cell_contents
    elif isinstance(holder, dict):
        for key in [key for key in holder if key not in contents]:
            del holder[key]
        for key, member in contents.items():
            if key not in holder or holder[key] is not member:
                holder[key] = member
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
