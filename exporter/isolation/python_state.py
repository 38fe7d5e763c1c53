"""The Python state that running code may touch, saved just before it can, so that changes are found and put back.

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
import inspect
import io
import itertools
import os
import random
import re
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from exporter.isolation import holders
from exporter.isolation.appends import Appends
from exporter.isolation.code_usage import Home, Usage, home_of_class, home_of_module, is_native, usage_of
from exporter.isolation.holders import UNDEFINED, Contents, contents_of, differ, fill
from exporter.isolation.running_code import Watcher, watching
from exporter.isolation.silence import warnings_ignored
from exporter.isolation.threads import have_slept, other_threads
from exporter.torch_internals import untraced

Changes = dict[int, Contents]  # by the holder's id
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
    enum.Enum,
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
_WRAPPERS = (property, staticmethod, classmethod, functools.partial, types.MethodType)
_MEMOIZED = type(functools.cache(len))
_CODE = (types.ModuleType, types.FunctionType, type)  # followed only by name, or they would lead to every library
_TABLES = ("_modules", "_parameters", "_buffers")  # their entries read as attributes of the module
_ALWAYS_FOLLOWED = (*_TABLES, "state", "param_groups")  # and those of an optimizer
MUTATORS = frozenset(name for kind in (dict, *holders.LISTED) for name in vars(kind)) - {
    *("get", "keys", "values", "items", "copy", "index", "count", "__getitem__", "__contains__", "__len__")
}
_TABLE_KINDS = (dict, collections.OrderedDict, set)
_LARGE = 1000  # the members of a larger container are followed only if the code spells out its name
_HEAP_TYPE = 1 << 9


class Followed:
    """Marks those of our own classes whose attributes hold values of the model's."""


class Change(NamedTuple):
    """Of one attribute, variable or entry of a dict; or, with the key None, of all the members of a container."""

    holder: Any
    key: Any
    before: Any
    after: Any


class PythonState(Watcher):
    def __init__(self, *roots: object, everything: bool = False, within: PythonState | None = None) -> None:
        """With `everything`, no attribute waits for its name. `within` is the state of the whole call."""
        self.saved: dict[int, tuple[Any, Any]] = {}  # each holder with its contents
        self.usages: dict[Usage, dict[str, object]] = {}  # of the code that has run, with its globals
        self.natives: dict[int, tuple[Any, object]] = {}  # each with its position, if that can be read
        self._roots, self._follows_everything, self._outermost = roots, everything, within or self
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
        self._used: dict[int, object] = {}  # natives whose position cannot be read
        self._mutated: set[int] = set()  # containers whose methods this thread has called
        self._appends = within._appends if within else Appends()
        self._of_optimizers: set[int] = set()  # PyTorch's own code writes to these, in ways that no name shows
        self._threads = other_threads()
        self.memoized: dict[Memoized, bool] = {}  # the user's functions under `lru_cache`, with whether that was empty
        self._add_native(_DEFAULTS, None)
        if within:  # a whole call sets its own
            self.natives[id(_MODES)] = _MODES, holders.position_of(_MODES)
        for name, member in _PROCESS_WIDE:
            self._waiting[name].append((member, (None, name)))
        self._walk()

    def __contains__(self, value: object) -> bool:
        """Whether it was there before."""
        return id(value) in self._seen

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return watching(self)

    @contextlib.contextmanager
    def restored(self) -> Iterator[PythonState]:
        try:
            with self.watched():
                yield self
        finally:
            self.restore()

    def again(self) -> PythonState:
        """What the same roots and the same code reach now."""
        state = PythonState(*self._roots, everything=self._follows_everything, within=self._outermost)
        state.include(self.usages)
        return state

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
        path, parts = self._paths.get(id(holder)), [] if key is None or _is_single(holder) else [key]
        while path is not None:
            path, part = path
            parts.append(part)
        return ".".join(str(part) for part in reversed(parts) if not (isinstance(part, str) and part in _TABLES))

    def changes(self) -> Changes:
        """Those that this thread has made."""
        self._appends.settle()
        now = (
            (key, contents_of(held), before)
            for key, (held, before) in list(self.saved.items())
            if before or _may_hold(held)
        )
        changes = {key: contents for key, contents, before in now if differ(contents, before)}
        is_alone = not changes or (have_slept(self._threads) and "_bootstrap" not in self._names)
        for key in list(changes):
            holder, before = self.saved[key]
            is_new = key not in self._outermost.saved  # nothing that the call has made is shared
            is_private = is_alone or is_new or key in self._outermost._of_optimizers
            if self.is_namespace(holder) or not is_private:
                self.saved[key] = holder, (before := self._with_writes_of_others(key, changes[key], is_private))
                if not differ(changes[key], before):
                    del changes[key]
        return changes

    def entries(self) -> Iterator[Change]:
        """The changes, entry by entry where the holder's entries have names or it keeps its length."""
        for key, after in self.changes().items():
            holder, before = self.saved[key]
            if self.is_namespace(holder) or _is_single(holder) or _has_same_keys(holder, before, after):
                old, new = (side if type(side) is dict else dict(enumerate(side)) for side in (before, after))
                found = (Change(holder, key, old.get(key, UNDEFINED), new.get(key, UNDEFINED)) for key in old | new)
                yield from (change for change in found if change.before is not change.after)
            else:
                yield Change(holder, None, before, after)

    def unread(self) -> list[Change]:
        """The changes to what the code only stores or adds to, such as a log."""
        changes, found = list(self.entries()), []
        if not changes or any(usage.reads_by_name and usage.home is Home.USER for usage in self.usages):
            return []
        counts = self.holder_counts()
        for change in changes:
            is_variable = self.is_namespace(change.holder) or type(change.holder) is types.CellType
            name = self.name_of(change.holder, change.key if is_variable else None).rpartition(".")[2]
            usages = [usage for usage in self.usages if name in usage.names]
            is_written = any(
                name in usage.added_to or (is_variable and name in usage.stored) for usage in usages if usage.is_models
            )
            if (
                is_written
                and not any(name in usage.read for usage in usages)
                and (is_variable or counts[id(change.holder)] == 1)
            ):
                found.append(change)
        return found

    def holder_counts(self) -> collections.Counter[int]:
        """In how many places each object was."""
        counts = collections.Counter[int]()
        for _, contents in list(self.saved.values()):
            members = list(contents.values() if type(contents) is dict else contents)
            members += [inner for member in members if issubclass(type(member), tuple) for inner in member]
            counts.update(map(id, members))
        return counts

    def keep(self, holder: object) -> None:
        """It stays as it is now."""
        self.saved[id(holder)] = holder, contents_of(holder)

    def replaced_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each `.grad` that was there, with the one that has taken its place."""
        with untraced():
            pairs = [(old, tensor.grad) for tensor, _, old in self._tensors if old is not None]
        return [(old, new) for old, new in pairs if new is not None and new is not old]

    def moved(self) -> list[Any]:
        """The arrays, iterators, generators of random numbers and other native objects that may have changed."""
        known = [pair for pair in self.natives.values() if pair[1] is not None]
        moved = [native for native, position in known if holders.position_of(native) != position]
        return [*moved, *self._used.values()]

    def empty_filled_caches(self) -> None:
        for function, was_empty in self.memoized.items():
            if was_empty:
                function.cache_clear()

    def write(self, changes: Changes) -> None:
        for key, contents in changes.items():
            self._appends.note_filling(self.saved[key][0], contents)
            fill(self.saved[key][0], contents)

    def restore(self) -> None:
        """An iterator that cannot be rewound is replaced by a copy, if one was taken."""
        self.write({key: self.saved[key][1] for key in self.changes()})
        # `private_randomness` sees to the generators that every thread draws from.
        moved = [native for native in self.moved() if id(native) not in self._used and not is_process_wide(native)]
        with untraced() if moved or self._tensors else contextlib.nullcontext():
            stuck = [native for native in moved if not holders.rewind(native, self.natives[id(native)][1])]
            for tensor, alias, grad in self._tensors:
                if _memory_of(tensor) != _memory_of(alias):
                    tensor.data = alias
                if tensor.is_leaf and tensor.grad is not grad:
                    tensor.grad = grad
        if stuck and self._twins:
            self.replace(self._twins)

    def replace(self, replacements: Mapping[int, object]) -> None:
        """Put other objects in place of those with these ids."""
        for holder, _ in list(self.saved.values()):
            before = contents_of(holder)
            if type(before) is dict:
                after: Contents = {key: replaced(member, replacements) for key, member in before.items()}
            else:
                after = [replaced(member, replacements) for member in before]
            if differ(after, before):
                self._outermost._mutated.add(id(holder))
                fill(holder, after)

    def ran(self, frame: types.FrameType) -> None:
        if frame in self._generators:
            self._used[id(self._generators[frame])] = self._generators[frame]
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and (usage := usage_of(frame.f_code)) not in self.usages:
            self._use(usage, frame.f_globals)

    def called(self, owner: object, method: str, caller: types.FrameType) -> None:
        if id(owner) in self.saved:
            if method in MUTATORS:
                self._mutated.add(id(owner))
                self._appends.note(owner, method)
        elif id(owner) in self.natives and self.natives[id(owner)][1] is None and usage_of(caller.f_code).is_models:
            self._used[id(owner)] = owner

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """What an import changes, such as a registry, stays changed."""
        earlier = self.changes()
        yield
        self.saved |= {key: (self.saved[key][0], now) for key, now in self.changes().items() if key not in earlier}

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

    def _with_writes_of_others(self, key: int, now: Any, is_alone: bool) -> Contents:
        """A holder's saved contents, with what an import or another thread has put there since."""
        (holder, before), mutated = self.saved[key], self._outermost._mutated
        if self.is_namespace(holder):
            is_any_ours = is_alone or key in mutated or any(usage.stores_by_name for usage in self.usages)
            kept = dict(before)
            for name in before | now:
                new = now.get(name, UNDEFINED)
                if new is not before.get(name, UNDEFINED):
                    is_pythons = type(new) is types.ModuleType or name in ("__warningregistry__", "__builtins__")
                    if (is_pythons and name not in before) or not (is_any_ours or self._stores(name)):
                        kept[name] = new
            return {name: member for name, member in kept.items() if name in now or member is not UNDEFINED}
        name = (self._paths.get(key) or (None, None))[1]
        has_grown = type(now) is list and not _is_single(holder) and not differ(now[: len(before)], before)
        is_log = not any(name in usage.read for usage in self.usages)
        if is_log and (without_ours := self._appends.undone(holder, before, now)) is not None:
            return without_ours
        by_item = any(usage.stores_items and (usage.is_models or name in usage.names) for usage in self.usages)
        by_item = (by_item and not has_grown) or not self._names.isdisjoint(("heappush", "heappop", "insort"))
        is_ours = key in mutated or self._stores(name) or (by_item and not _is_single(holder))
        return before if is_ours or type(holder) is contextvars.ContextVar else now

    def _stores(self, name: object) -> bool:
        return any(name in usage.names and name in usage.stored for usage in self.usages)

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
            if self._outermost is self and kind in (torch.Tensor, torch.nn.Parameter):
                self._unsaved_tensors.append(value)
        elif holders.base_of(value) or kind in (types.CellType, contextvars.ContextVar):
            if path and isinstance(path[1], str) and path[1] in _TABLES:
                self._namespaces.add(id(value))
            self.saved[id(value)] = value, (contents := contents_of(value))
            if _is_single(value):
                self._follow(contents[0], path)
            elif contents and id(value) not in self._shallow:
                self._add_members(contents, path)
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
        if self._outermost is self:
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


def replaced(value: Any, replacements: Mapping[int, object]) -> object:
    if not issubclass(type(value), tuple):
        return replacements.get(id(value), value)
    members = [replaced(member, replacements) for member in value]
    return holders.like(value, members) if differ(members, list(value)) else value


@holders.cached_by_class
def _is_leaf(kind: type) -> bool:
    if issubclass(kind, (*_LEAVES, *_STATELESS)) or str(kind.__module__).partition(".")[0] in _SHARED:
        return True
    return home_of_class(kind) is Home.OURS and not issubclass(
        kind, (Followed, torch.Tensor, torch.nn.Module, tuple, dict)
    )


def _may_hold(holder: Any) -> bool:
    """Most of a module's tables are empty, and stay so."""
    return type(holder) not in _TABLE_KINDS or bool(holder)


def _is_single(holder: object) -> bool:
    return type(holder) in (types.CellType, contextvars.ContextVar)


def _has_same_keys(holder: object, before: Iterable[object], after: Iterable[object]) -> bool:
    if type(before) is dict:
        return not differ(list(before), list(after))
    return isinstance(holder, list) and len(list(before)) == len(list(after))


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
