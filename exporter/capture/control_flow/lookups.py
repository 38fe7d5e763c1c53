"""Indexing Python's containers with dynamic numbers.

A dict or a set takes a dynamic key only on a path where that is known to differ from all of its other keys.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.branches import as_value, choose, condition_of
from exporter.capture.control_flow.containers import (
    KEYED,
    SEQUENCES,
    eq,
    has_dynamic_keys,
    holds_symbol,
    is_in,
    with_plain_keys,
)
from exporter.capture.control_flow.list_methods import distinct
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList, checked_index, dynamic_sequence
from exporter.capture.control_flow.text import Text
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.reach import Followed
from exporter.program import expressions as ex
from exporter.program import symbols
from exporter.program.expressions import Expr
from onnx_ops.core.arguments import leaves

_INDEXED = (list, tuple, str, range, collections.deque, nn.ModuleList, nn.Sequential, nn.ParameterList)
_OF_TWO_SETS = ("update", "union", "intersection", "difference", "symmetric", "is")
_HASHABLE = {kind: type(kind.__name__, (kind,), {"__hash__": lambda self: id(self.node)}) for kind in SYMBOLIC}


def subscripted(container: Any) -> Any:
    if isinstance(container, torch.Tensor) or active.get() is None or isinstance(container, DynamicSequence):
        return container
    if isinstance(container, _INDEXED):
        return _Indexed(container)
    return _Keyed(container) if isinstance(container, KEYED) else container


class _Indexed(Followed):
    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        items, index = self.items, self._index(key)
        return item_at(items, index)

    def __setitem__(self, key: Any, value: object) -> None:
        items, index = self.items, self._index(key)
        lookalikes.of(current_tracer()).note_change(items)
        if isinstance(index, Expr):
            _among(index, 0, len(items), lambda place: items.__setitem__(place, value))
        else:
            items[index] = value

    def __delitem__(self, key: Any) -> None:
        del self.items[current_tracer().wrapped(self._index(key))]

    def _index(self, key: Any) -> Any:
        if isinstance(key, slice):
            return slice(self._bound(key.start), self._bound(key.stop), key.step)
        index = _number_in(key)
        return checked_index(index, len(self.items)) if isinstance(index, Expr) else index

    def _bound(self, key: object) -> object:
        """Within the length, so that each of its values can get a side."""
        bound, length = _number_in(key), len(self.items)
        if not isinstance(bound, Expr):
            return bound
        return current_tracer().wrapped(symbols.maximum(symbols.minimum(bound, length), -length - 1))


def item_at(items: Any, index: Any) -> Any:
    """For an index that is known to be in range."""
    if isinstance(items, DynamicSequence):
        return items.frozen().item(index)
    if not isinstance(place := unwrapped(index), Expr):
        return items[index]
    if _are_alike(items):
        return TensorList(items).frozen().item(current_tracer().wrapped(place))
    return _among(place, 0, len(items), items.__getitem__)


def _number_in(key: Any) -> Any:
    is_scalar = isinstance(tensor := tensor_of(key), torch.Tensor) and not tensor.is_floating_point()
    return unwrapped(key.item() if is_scalar else key)


def _are_alike(items: Any) -> bool:
    if type(items) not in SEQUENCES or not all(isinstance(member, torch.Tensor) for member in items):
        return False
    return len({(member.ndim, member.dtype) for member in items}) == 1


def _among(index: Expr, start: int, stop: int, action: Callable[[int], object]) -> object:
    if stop - start == 1:
        return action(start)
    middle = (start + stop) // 2
    sides = (lambda: _among(index, start, middle, action)), lambda: _among(index, middle, stop, action)
    return choose(None, as_value(index < middle), *sides)


class _Keyed(Followed):
    def __init__(self, entries: Any) -> None:
        self.entries = entries

    def __getitem__(self, key: object) -> Any:
        entries = self.entries
        if not _is_open(entries, key):
            return entries[key]
        if hasattr(entries, "__missing__"):
            return entries[_resolved(entries, key)]
        if not current_tracer().conditions.passes(condition_of(is_in(key, entries))):
            raise KeyError(key)
        return _found(_candidates(entries, key), entries.__getitem__)

    def __setitem__(self, key: object, value: object) -> None:
        lookalikes.of(current_tracer()).note_change(self.entries)
        self.entries[_resolved(self.entries, key)] = value

    def __delitem__(self, key: object) -> None:
        del self.entries[_resolved(self.entries, key)]


def _is_open(entries: object, key: object) -> bool:
    if isinstance(key, Traced):
        lookalikes.of(current_tracer()).check_which_tensor(key)
    return holds_symbol(key) or has_dynamic_keys(entries)


def _candidates(keys: Iterable[object], key: object) -> list[tuple[object, ex.Condition]]:
    """In the same order in each run, which that of a set is not."""
    ordered = sorted(keys, key=_age) if isinstance(keys, set) else list(keys)
    matches = ((held, key is held or condition_of(eq(key, held))) for held in ordered)
    return [(held, is_match) for held, is_match in matches if is_match is not False]


def _age(key: object) -> list[int]:
    parts = [part.value for part in key.parts if not isinstance(part, str)] if isinstance(key, Text) else leaves(key)
    return [number.serial for number in map(unwrapped, parts) if isinstance(number, Expr)]


def _found(candidates: Sequence[tuple[object, ex.Condition]], value_of: Callable[[Any], object]) -> object:
    """That of the first match. There is one."""
    if len(candidates) == 1:
        return value_of(candidates[0][0])
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    is_in_first = as_value(ex.either(*(is_match for _, is_match in first)))
    return choose(None, is_in_first, lambda: _found(first, value_of), lambda: _found(second, value_of))


def _resolved(keys: Iterable[object], key: object) -> object:
    """The key that is there and equals this one, or else this one in a form that has a hash."""
    if not _is_open(keys, key):
        return key
    tracer = current_tracer()
    for held, is_match in _candidates(keys, key):
        if tracer.conditions.either_way(is_match, False):
            return held
    if holds_symbol(key):
        tracer.notes[has_dynamic_keys] = True
    return _with_hash(key)


def _with_hash(key: Any) -> object:
    if isinstance(key, Text):
        key = Text(key.parts)
        key.is_key = True
    elif isinstance(key, SYMBOLIC):
        return next(hashable(key.node) for kind, hashable in _HASHABLE.items() if isinstance(key, kind))
    return tuple(map(_with_hash, key)) if type(key) in (tuple, torch.Size) else key


def new_dict(*sources: Any, **named: object) -> dict[object, object]:
    if len(sources) != 1 or isinstance(sources[0], Mapping) or hasattr(sources[0], "keys") or active.get() is None:
        return dict(*sources, **named)
    entries: dict[object, object] = {}
    for key, value in sources[0]:
        entries[_resolved(entries, key)] = value
    return entries | named


def new_set(members: Iterable[object] = ()) -> object:
    if (sequence := dynamic_sequence(members)) is not None and not isinstance(members, torch.Tensor):
        return distinct(sequence)
    found: set[object] = set()
    for member in members:
        found.add(_resolved(found, member))
    return found


def _get(entries: Any, key: object, default: object = None) -> object:
    if not _is_open(entries, key):
        return entries.get(key, default)
    candidates = _candidates(entries, key)
    return choose(None, is_in(key, entries), lambda: _found(candidates, entries.__getitem__), lambda: default)


def _index(items: Sequence[object], value: object, *bounds: int) -> object:
    if bounds or not holds_symbol([value, items]):
        return items.index(value, *bounds)
    if not current_tracer().conditions.passes(condition_of(is_in(value, items))):
        raise ValueError("the value is not in the list")
    matches = (value is member or condition_of(eq(value, member)) for member in items)
    return _found([pair for pair in enumerate(matches) if pair[1] is not False], lambda place: place)


def _count(items: Sequence[object], value: object) -> object:
    if not holds_symbol([value, items]):
        return items.count(value)
    return current_tracer().wrapped(
        sum(ex.where(value is member or condition_of(eq(value, member)), 1, 0) for member in items)
    )


def _by_key(name: str) -> Callable[..., object]:
    return lambda held, *args: getattr(held, name)(*[_resolved(held, key) for key in args[:1]], *args[1:])


def _by_hashes(name: str) -> Callable[..., object]:
    return lambda held, *others, **named: getattr(with_plain_keys(held), name)(*map(with_plain_keys, others), **named)


def attribute_name(holder: object, name: str) -> object:
    """For `getattr` and `hasattr`. It is one that the holder lacks, where the text matches none."""
    if not isinstance(name, Text):
        return name
    found = _resolved(dir(holder), name)
    return str.__str__(found) if isinstance(found, Text) else found


METHODS: dict[tuple[type, str], Callable[..., object]] = {
    **{(kind, name): _by_key(name) for kind in (dict, collections.OrderedDict) for name in ("setdefault", "pop")},
    **{(set, name): _by_key(name) for name in ("add", "discard", "remove")},
    **{(kind, name): version for kind in (list, tuple) for name, version in (("index", _index), ("count", _count))},
    (collections.OrderedDict, "move_to_end"): _by_key("move_to_end"),
    (dict, "get"): _get,
    (dict, "update"): _by_hashes("update"),
    **{(set, name): _by_hashes(name) for name in vars(set) if name.startswith(_OF_TWO_SETS)},
}
