"""The changes that running code makes to Python's state: finding them, and putting them back."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from exporter.isolation import holders
from exporter.isolation.appends import Appends
from exporter.isolation.code_usage import Home, usage_of
from exporter.isolation.holders import UNDEFINED, Contents, contents_of, differ, fill
from exporter.isolation.reach import Reach, is_process_wide, is_single
from exporter.isolation.running_code import Watcher, watching
from exporter.isolation.threads import have_slept, other_threads
from exporter.torch_internals import untraced

Changes = dict[int, Contents]  # by the holder's id

MUTATORS = frozenset(name for kind in (dict, *holders.LISTED) for name in vars(kind)) - {
    *("get", "keys", "values", "items", "copy", "index", "count", "__getitem__", "__contains__", "__len__")
}
_TABLE_KINDS = (dict, collections.OrderedDict, set)


class Change(NamedTuple):
    """Of one attribute, variable or entry of a dict; or, with the key None, of all the members of a container."""

    holder: Any
    key: Any
    before: Any
    after: Any


class PythonState(Reach, Watcher):
    def __init__(self, *roots: object, everything: bool = False, within: PythonState | None = None) -> None:
        """`within` is the state of the whole call."""
        self._roots, self._outermost = roots, within or self
        self._used: dict[int, object] = {}  # natives whose position cannot be read
        self._mutated: set[int] = set()  # containers whose methods this thread has called
        self._appends: Appends = within._appends if within else Appends()
        self._threads = other_threads()
        super().__init__(roots, everything=everything, is_whole_call=within is None)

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
            if self.is_namespace(holder) or is_single(holder) or _has_same_keys(holder, before, after):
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
            is_variable, name = self._is_of_a_variable(change), self.spelling_of(change)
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

    def spelling_of(self, change: Change) -> str:
        """The name by which code reads what has changed."""
        return self.name_of(change.holder, change.key if self._is_of_a_variable(change) else None).rpartition(".")[2]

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
            if isinstance(holder, collections.defaultdict):
                holder.default_factory = replaced(holder.default_factory, replacements)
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

    def _is_of_a_variable(self, change: Change) -> bool:
        return self.is_namespace(change.holder) or type(change.holder) is types.CellType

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
        has_grown = type(now) is list and not is_single(holder) and not differ(now[: len(before)], before)
        is_log = not any(name in usage.read for usage in self.usages)
        if is_log and (without_ours := self._appends.undone(holder, before, now)) is not None:
            return without_ours
        by_item = any(usage.stores_items and (usage.is_models or name in usage.names) for usage in self.usages)
        by_item = (by_item and not has_grown) or not self._names.isdisjoint(("heappush", "heappop", "insort"))
        is_ours = key in mutated or self._stores(name) or (by_item and not is_single(holder))
        return before if is_ours or type(holder) is contextvars.ContextVar else now

    def _stores(self, name: object) -> bool:
        return any(name in usage.names and name in usage.stored for usage in self.usages)


def replaced(value: Any, replacements: Mapping[int, object]) -> Any:
    if type(value) is types.MethodWrapperType and id(value.__self__) in replacements:  # such as `count().__next__`
        return getattr(replacements[id(value.__self__)], value.__name__)
    if not issubclass(type(value), tuple):
        return replacements.get(id(value), value)
    members = [replaced(member, replacements) for member in value]
    return holders.like(value, members) if differ(members, list(value)) else value


def _may_hold(holder: Any) -> bool:
    """Most of a module's tables are empty, and stay so."""
    return type(holder) not in _TABLE_KINDS or bool(holder)


def _has_same_keys(holder: object, before: Iterable[object], after: Iterable[object]) -> bool:
    if type(before) is dict:
        return not differ(list(before), list(after))
    return isinstance(holder, list) and len(list(before)) == len(list(after))


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
