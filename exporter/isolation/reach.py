"""The objects that running code can reach, each with its contents saved just before it can.

An object that was there before is reached from the roots, or from the globals of a function that runs, by way of names
that the running code spells out. So a function's first call saves what its names lead to. Only saved contents are
followed, so an object that is made meanwhile is never saved, and neither is one that no code names.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import io
import itertools
import os
import random
import re
import threading
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from exporter.isolation import holders
from exporter.isolation.code_usage import Home, Usage, home_of_class, home_of_module, is_native
from exporter.isolation.holders import contents_of
from exporter.isolation.silence import warnings_ignored
from exporter.torch_internals import untraced

Path = tuple["Path | None", object]  # the way to an object: that to its holder, and its name or key there

Memoized: TypeAlias = "functools._lru_cache_wrapper[object]"

_ATOMS: frozenset[type] = frozenset(
    (str, bytes, int, float, complex, bool, type(None), range, slice, torch.dtype, torch.device)
)
_LEAVES: tuple[type, ...] = (
    *_ATOMS,
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
    torch.fx.Graph,
    np.generic,
    np.dtype,
)
_STATELESS: tuple[type, ...] = (
    re.Pattern,
    io.TextIOWrapper,
    type(threading.Lock()),
    type(threading.RLock()),
    random.SystemRandom,
)
_SHARED = ("threading", "concurrent", "multiprocessing", "asyncio", "logging", "tqdm", "typing", "sympy", "_pytest")
_VIEWS: tuple[type, ...] = (weakref.ref, types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_WRAPPERS = (property, staticmethod, classmethod, functools.partial, types.MethodType, types.MethodWrapperType)
_MEMOIZED = type(functools.cache(len))
_CODE = (types.ModuleType, types.FunctionType, type)  # followed only by name, or they would lead to every library
_TABLES = ("_modules", "_parameters", "_buffers")  # their entries read as attributes of the module
_ALWAYS_FOLLOWED = (*_TABLES, "state", "param_groups")  # and those of an optimizer
_LARGE = 1000  # the members of a larger container are followed only if the code spells out its name
_HEAP_TYPE = 1 << 9


class Followed:
    """Marks those of our own classes whose attributes hold values of the model's."""


class Reach:
    def __init__(self, roots: Sequence[object], *, everything: bool, is_whole_call: bool) -> None:
        """With `everything`, no attribute waits for its name."""
        self.saved: dict[int, tuple[Any, Any]] = {}  # each holder with its contents
        self.usages: dict[Usage, dict[str, object]] = {}  # of the code that has run, with its globals
        self.natives: dict[int, tuple[Any, object]] = {}  # each with its position, if that can be read
        self.memoized: dict[Memoized, bool] = {}  # the user's functions under `lru_cache`, with whether that was empty
        self._follows_everything, self._is_whole_call = everything, is_whole_call
        self._seen: dict[int, object] = {}
        self._paths: dict[int, Path | None] = {}
        self._namespaces: set[int] = set()
        self._names: set[object] = set(_ALWAYS_FOLLOWED)
        self._waiting: dict[object, list[tuple[object, Path | None]]] = collections.defaultdict(list)
        self._shallow: dict[int, object] = {}
        self._pending: list[tuple[object, Path | None]] = [(root, None) for root in reversed(roots)]
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._unsaved_tensors: list[torch.Tensor] = []
        self._twins: dict[int, object] = {}  # of iterators
        self._generators: dict[types.FrameType, object] = {}
        self._of_optimizers: set[int] = set()  # PyTorch's own code writes to these, in ways that no name shows
        self._add_native(_DEFAULTS, None)
        if not is_whole_call:  # which sets its own
            self.natives[id(_MODES)] = _MODES, holders.position_of(_MODES)
        for name, member in _PROCESS_WIDE:
            self._waiting[name].append((member, (None, name)))
        self._walk()

    def __contains__(self, value: object) -> bool:
        """Whether it was there before."""
        return id(value) in self._seen

    def include(self, usages: Mapping[Usage, dict[str, object]]) -> None:
        """As if that code had run."""
        for usage, namespace in usages.items():
            self._use(usage, namespace)

    def follow_everything(self) -> None:
        if not self._follows_everything:
            self._follows_everything = True
            for member, path in itertools.chain.from_iterable(self._waiting.values()):
                self._follow(member, path, is_named=False)
            self._walk()

    def is_namespace(self, holder: object) -> bool:
        """Whether it holds attributes or globals."""
        return id(holder) in self._namespaces

    def name_of(self, holder: object, key: object = None) -> str:
        """Such as "encoder.layers.0.cache". It starts below a root."""
        path, parts = self._paths.get(id(holder)), [] if key is None or is_single(holder) else [key]
        while path is not None:
            path, part = path
            parts.append(part)
        return ".".join(str(part) for part in reversed(parts) if not (isinstance(part, str) and part in _TABLES))

    def holder_counts(self) -> collections.Counter[int]:
        """In how many places each object was."""
        counts = collections.Counter[int]()
        for _, contents in list(self.saved.values()):
            members = list(contents.values() if type(contents) is dict else contents)
            members += [inner for member in members if issubclass(type(member), tuple) for inner in member]
            counts.update(map(id, members))
        return counts

    def _use(self, usage: Usage, namespace: dict[str, object]) -> None:
        self.usages = self.usages | {usage: namespace}  # a new dict, as our own loop over it may be what has called
        new = usage.names - self._names
        self._names |= new
        for name in new & self._waiting.keys():
            for member, path in self._waiting.pop(name):
                self._follow(member, path)
        if usage.is_models:
            self._add_namespace(namespace, None)
        self._walk()
        if usage.reads_by_name:
            self.follow_everything()

    def _follow(self, member: Any, path: Path | None, *, is_named: bool = True) -> None:
        if not is_named and (issubclass(type(member), _CODE) or is_process_wide(member)):
            return
        base = holders.base_of(member)
        if base and not is_named and id(member) not in self._seen and base.__len__(member) > _LARGE:
            self._shallow[id(member)] = member
        elif is_named and self._shallow.pop(id(member), None) is not None and id(member) in self.saved:
            self._add_members(self.saved[id(member)][1], path)
        self._pending.append((member, path))

    def _walk(self) -> None:
        pending, seen = self._pending, self._seen
        while pending:
            value, path = pending.pop()
            if id(value) not in seen and not _is_leaf(type(value)):
                seen[id(value)], self._paths[id(value)] = value, path
                if type(value) is collections.OrderedDict and not value:  # quickly, as each module has ten
                    self.saved[id(value)] = value, {}
                else:
                    self._visit(value, path)
        if self._unsaved_tensors:
            with untraced():
                dense = [t for t in self._unsaved_tensors if t.layout == torch.strided and not t.is_nested]
                self._tensors += [(t, t.detach(), t.grad if t.is_leaf else None) for t in dense]
            self._unsaved_tensors = []

    def _visit(self, value: Any, path: Path | None) -> None:
        kind = type(value)
        if issubclass(kind, torch.optim.Optimizer):
            state, groups = vars(value).get("state", {}), vars(value).get("param_groups", [])
            self._of_optimizers.update(map(id, (state, *state.values(), *groups)))
        if issubclass(kind, Followed):
            self._add_namespace(vars(value), path, is_whole=True)
        elif issubclass(kind, torch.Tensor):
            if kind is not torch.nn.Parameter:
                self._add_namespace(vars(value), path)
            if kind is torch.nn.Parameter:
                self.natives[id(value)] = value, holders.position_of(value)
            if self._is_whole_call and kind in (torch.Tensor, torch.nn.Parameter):
                self._unsaved_tensors.append(value)
        elif holders.base_of(value) or kind in (types.CellType, contextvars.ContextVar):
            if path and isinstance(path[1], str) and path[1] in _TABLES:
                self._namespaces.add(id(value))
            self.saved[id(value)] = value, (contents := contents_of(value))
            if is_single(value):
                self._follow(contents[0], path)
            elif contents and id(value) not in self._shallow:
                self._add_members(contents, path)
            if issubclass(kind, collections.defaultdict):
                self._pending.append((value.default_factory, path))
            if kind.__flags__ & _HEAP_TYPE:
                self._add_attributes(value, path)
        elif issubclass(kind, (tuple, frozenset)):
            self._add_members(list(value), path)
        elif kind is types.FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            self._pending += [(cell, (None, name)) for name, cell in cells]
            self._pending += [(value.__defaults__, path), (value.__kwdefaults__, path)]
            self._add_namespace(vars(value), path)
        elif issubclass(kind, type):
            self._add_class(value, path)
        elif issubclass(kind, types.ModuleType):
            if home_of_module(vars(value).get("__name__")) >= Home.PACKAGE:
                self._add_namespace(vars(value), path)
        elif kind is memoryview:
            with contextlib.suppress(ValueError):  # it has been released
                self._pending.append((value.obj, path))
        elif kind is _MEMOIZED and home_of_module(getattr(value, "__module__", None)) is Home.USER:
            self._add_memoized(value, path)
        elif issubclass(kind, (*_VIEWS, *_WRAPPERS)) or kind is types.BuiltinMethodType:
            parts = [value()] if issubclass(kind, weakref.ref) else gc.get_referents(value)
            self._pending += [(part, path) for part in parts]
        else:
            self._add_native(value, path)
            self._add_attributes(value, path)

    def _add_members(self, contents: Any, path: Path | None) -> None:
        entries = contents.items() if type(contents) is dict else enumerate(contents)
        if type(contents) is dict and not _ATOMS.issuperset(map(type, contents)):
            self._pending += [(key, path) for key in contents]
        self._pending += reversed([(member, (path, key)) for key, member in entries if type(member) not in _ATOMS])

    def _add_namespace(self, holder: Any, path: Path | None, *, is_whole: bool = False) -> None:
        if id(holder) in self._namespaces:
            return
        self._namespaces.add(id(holder))
        self._seen[id(holder)], self._paths[id(holder)] = holder, path
        contents = self.saved.setdefault(id(holder), (holder, contents_of(holder)))[1]
        for name, member in reversed(contents.items()):
            if type(member) in _ATOMS or name == "__builtins__":
                continue
            if is_whole or name in self._names:
                self._follow(member, (path, name))
            else:
                self._waiting[name].append((member, (path, name)))
                if self._follows_everything:
                    self._follow(member, (path, name), is_named=False)

    def _add_attributes(self, value: object, path: Path | None) -> None:
        kind = type(value)
        if holders.slots_of(kind) and not holders.base_of(value):
            self._add_namespace(value, path)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            base = threading.local if issubclass(kind, threading.local) else object
            with contextlib.suppress(AttributeError):
                self._add_namespace(base.__getattribute__(value, "__dict__"), path)
        self._pending.append((kind, None))

    def _add_memoized(self, function: Memoized, path: Path | None) -> None:
        """Its results are followed. Its table, which is linked to C's own, is not saved."""
        count = function.cache_info().currsize
        self.memoized[function] = not count
        for part in gc.get_referents(function):
            may_be_table = type(part) is dict and (len(part) == count or part is vars(function))
            self._pending += [(result, path) for result in (part.values() if may_be_table else [part])]

    def _add_class(self, kind: type, path: Path | None) -> None:
        if home_of_class(kind) >= Home.PACKAGE:
            self._add_namespace(kind, path := (None, kind.__name__))
            special = (member for name, member in vars(kind).items() if name.startswith("__"))
            self._pending += [(member, path) for member in special if type(member) is types.FunctionType]
            self._pending += [(base, None) for base in kind.__bases__]

    def _add_native(self, value: Any, path: Path | None) -> None:
        kind = type(value)
        if issubclass(
            kind, (*holders.BUFFERS, *holders.STREAMS, *holders.GENERATORS, torch.Generator, holders.Defaults)
        ):
            if not issubclass(kind, np.ndarray) or (value.flags.writeable and not value.dtype.hasobject):
                self.natives[id(value)] = value, holders.position_of(value)
        elif kind is types.GeneratorType:
            if value.gi_frame is not None and not value.gi_running:
                self._generators[value.gi_frame] = value
        elif is_native(kind) and not kind.__dictoffset__:
            is_iterator = hasattr(kind, "__next__")
            self.natives[id(value)] = value, holders.position_of(value) if is_iterator else None
            if is_iterator:
                self._pending += [(part, path) for part in gc.get_referents(value)]
                self._keep_twin(value)
        elif not is_native(kind):
            self.natives[id(value)] = value, kind

    def _keep_twin(self, iterator: Iterator[object]) -> None:
        if self._is_whole_call:
            with contextlib.suppress(TypeError), warnings_ignored():
                self._twins[id(iterator)] = holders.copied(iterator)


_DEFAULTS, _MODES = holders.Defaults(), holders.Modes()
PYTHON_GENERATOR, NUMPY_GENERATOR = (getattr(method, "__self__", None) for method in (random.seed, np.random.get_state))
_PROCESS_WIDE: list[tuple[str, object]] = [
    ("random", PYTHON_GENERATOR),
    ("random", NUMPY_GENERATOR),
    ("manual_seed", torch.default_generator),
    ("environ", os.environ),
]
_PROCESS_WIDE_IDS = {id(member) for _, member in _PROCESS_WIDE}


def is_process_wide(native: object) -> bool:
    return id(native) in _PROCESS_WIDE_IDS


@holders.cached_by_class
def _is_leaf(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return home_of_class(kind) is not Home.USER
    if issubclass(kind, (*_LEAVES, *_STATELESS)) or str(kind.__module__).partition(".")[0] in _SHARED:
        return True
    return home_of_class(kind) is Home.OURS and not issubclass(
        kind, (Followed, torch.Tensor, torch.nn.Module, tuple, dict)
    )


def is_single(holder: object) -> bool:
    return type(holder) in (types.CellType, contextvars.ContextVar)
