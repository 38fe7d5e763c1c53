"""The Python values that a block can reach and change: variables, attributes, and the members of containers."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import NUMBERS, UNDEFINED, DynamicSequence
from exporter.capture.syntax.rewriting import BLOCK
from exporter.capture.tracer import Tracer
from exporter.isolation.function_code import codes_in
from exporter.program.tensors import Variable

Contents = dict[Any, Any] | list[Any]  # a cell's are a list of one
Changes = dict[int, Contents]  # by the holder's id

_LEAVES = (str, NoneType, *NUMBERS, torch.Tensor, OneSided, Variable)
_OPAQUE = (*_LEAVES, ModuleType, logging.Logger, Tracer, torch.fx.Graph)
_LISTED = (list, set, collections.deque)
_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hook" in name)
_DEPTH = 8  # how far to follow objects that are not modules


class Unmergeable(Exception):
    """Why a block cannot become part of an If or a Loop."""


@dataclasses.dataclass(frozen=True, eq=False)
class DynamicKey:
    """Stands in a dict for a key that holds a dynamic number, and so has no hash."""

    key: object
    tracer: Tracer | None


class PythonState:
    """What the roots can reach, saved so that it can be compared and put back."""

    def __init__(self, *roots: object) -> None:
        self.saved: dict[int, tuple[object, Contents]] = {}
        self.reads_iterator = False  # whose position cannot be saved
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen: dict[int, object] = {}
        self._namespaces: set[int] = set()
        for root in roots:
            self._visit(root, _DEPTH)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def is_namespace(self, holder: object) -> bool:
        """Whether a dict holds an object's attributes or a module's globals."""
        return id(holder) in self._namespaces

    def undoing(self, changes: Changes) -> Callable[[], None]:
        """Takes these changes back out of the dicts and attributes, which may outlive the trace."""
        changed = [(*self.saved[key], after) for key, after in changes.items()]

        def undo() -> None:
            for holder, before, after in changed:
                if isinstance(before, dict) and isinstance(after, dict):
                    kept = {k: v for k, v in dict(contents_of(holder)).items() if after.get(k) is before.get(k)}
                    _fill(holder, kept | {k: v for k, v in before.items() if after.get(k) is not v})

        return undo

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

    def replace(self, replacements: Mapping[int, object]) -> None:
        """Put other objects in place of those with these ids."""

        def replaced(value: object) -> object:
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
        if isinstance(value, (dict, CellType, *_LISTED)) and not isinstance(value, DynamicSequence):
            self.saved[id(value)] = value, (contents := contents_of(value))
            members = [v for k, v in contents.items() if k not in _HOOKS] if isinstance(contents, dict) else contents
        elif issubclass(type(value), np.ndarray):  # a traced array only says that it is one
            self._arrays += [(value, value.copy())] if value.flags.writeable else []
            members = []
        elif isinstance(value, tuple):
            members = list(value)
        elif isinstance(value, FunctionType):
            members = [*self._reached_by(value), self._namespace(vars(value))]
        elif isinstance(value, MethodType):
            members = [value.__self__]
        elif isinstance(value, functools.partial):
            members = [value.func, value.args, value.keywords]
        elif isinstance(value, type):
            members = [*self._save_attributes(value), *value.__bases__] if _is_the_models(value) else []
        else:
            depth = _DEPTH if isinstance(value, torch.nn.Module) else depth - 1
            members = self._parts_of(value) if depth >= 0 else []
        for member in members:
            self._visit(member, depth)

    def _parts_of(self, value: object) -> list[object]:
        slots = self._save_attributes(value) if _slots_of(type(value)) else []
        return [*slots, type(value), self._namespace(vars(value)) if hasattr(value, "__dict__") else None]

    def _save_attributes(self, holder: object) -> list[object]:
        self.saved[id(holder)] = holder, (contents := _attributes_of(holder))
        return list(contents.values())

    def _namespace(self, attributes: dict[str, object]) -> dict[str, object]:
        self._namespaces.add(id(attributes))
        return attributes

    def _reached_by(self, function: FunctionType) -> list[object]:
        cells, namespace = function.__closure__ or (), function.__globals__
        if function.__name__.startswith(BLOCK):
            self.reads_iterator |= any(isinstance(value_in(cell), Iterator) for cell in cells)
            self.saved.setdefault(id(self._namespace(namespace)), (namespace, contents_of(namespace)))
        named = (namespace.get(name) for code in codes_in(function.__code__) for name in code.co_names)
        own = (value for value in named if not isinstance(value, FunctionType) or value.__globals__ is namespace)
        return [*cells, *own]


def cells_of(*functions: Callable[..., object]) -> dict[str, CellType]:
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


def contents_of(holder: object) -> Contents:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, CellType):
        return [value_in(holder)]
    return list(holder) if isinstance(holder, _LISTED) else _attributes_of(holder)


def value_in(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNDEFINED


def like(sequence: Any, members: list[object]) -> tuple[object, ...]:
    return sequence._make(members) if hasattr(sequence, "_make") else type(sequence)(members)


def _is_the_models(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package not in ("torch", "exporter") and package not in sys.stdlib_module_names


def _slots_of(kind: type) -> list[str]:
    bases = filter(_is_the_models, kind.__mro__) if hasattr(kind, "__slots__") else ()
    return [name for base in bases for name, member in vars(base).items() if type(member) is MemberDescriptorType]


def _attributes_of(holder: object) -> dict[str, object]:
    """Those that are in no dict of its own: a class's, or slots."""
    if isinstance(holder, type):
        return {k: v for k, v in vars(holder).items() if not k.startswith("__") and not hasattr(type(v), "__get__")}
    return {name: getattr(holder, name) for name in _slots_of(type(holder)) if hasattr(holder, name)}


def _differ(first: Contents, second: Contents) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() != second.keys() or any(member is not second[key] for key, member in first.items())
    return len(first) != len(second) or any(map(operator.is_not, first, second))


def _fill(holder: object, contents: Any) -> None:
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
    elif isinstance(holder, _LISTED):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
    else:
        base, before = type if isinstance(holder, type) else object, _attributes_of(holder)
        for name in before.keys() - contents.keys():
            base.__delattr__(holder, name)
        for name, member in contents.items():
            if before.get(name, UNDEFINED) is not member:
                base.__setattr__(holder, name, member)
