"""Comparing, indexing and searching Python's containers with dynamic numbers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import as_value, choose, condition_of
from exporter.capture.control_flow.sequences import NUMBERS, DynamicSequence, TensorList
from exporter.capture.symbolic import SYMBOLIC, expect, unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.program import expressions as ex
from exporter.program import symbols
from exporter.program.expressions import Expr

_SEQUENCES = (tuple, list, torch.Size)


@dataclasses.dataclass(frozen=True, eq=False)
class _Key:
    """Stands in a dict for a key that holds a dynamic number, and so has no hash."""

    key: Any
    tracer: object


def holds_symbol(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) or (type(value) in _SEQUENCES and any(map(holds_symbol, value)))


def _are_compared_by_member(first: Any, second: Any) -> bool:
    are_alike = (
        type(first) in _SEQUENCES and type(second) in _SEQUENCES and (type(first) is list) == (type(second) is list)
    )
    return are_alike and len(first) == len(second) and (holds_symbol(first) or holds_symbol(second))


def eq(first: Any, second: Any) -> Any:
    if not _are_compared_by_member(first, second):
        return first == second
    return as_value(ex.both(*(condition_of(eq(*pair)) for pair in zip(first, second, strict=True))))


def ne(first: Any, second: Any) -> Any:
    return torch.sym_not(eq(first, second)) if _are_compared_by_member(first, second) else first != second


def _keys(container: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each as it is stored, and as it was given."""
    current = (one for one in container if not isinstance(one, _Key) or one.tracer is active.get())
    return [(one, one.key if isinstance(one, _Key) else one) for one in current]


def is_in(value: Any, container: Any) -> Any:
    if isinstance(container, torch.Tensor):
        return as_value(condition_of((container == value).any()))
    if type(container) is range and isinstance(value, torch.SymInt) and container.step == 1:
        return (value >= container.start) & (value < container.stop)
    is_listed = type(container) in _SEQUENCES and (holds_symbol(container) or isinstance(value, torch.Tensor))
    if not (is_listed or (holds_symbol(value) and isinstance(container, (*_SEQUENCES, set, frozenset, dict)))):
        return value in container
    return as_value(ex.either(*(value is key or condition_of(eq(value, key)) for _, key in _keys(container))))


def not_in(value: Any, container: Any) -> Any:
    return torch.sym_not(is_in(value, container))


def key_in(container: Any, key: Any) -> Any:
    """The key to assign to."""
    if not (isinstance(container, dict) and holds_symbol(key)):
        return key
    stored = (one for one, given in _keys(container) if condition_of(eq(key, given)) is True)
    return next(stored, _Key(key, active.get()))


def item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and holds_symbol(key):
        return _entry(container, key, _keys(container)[::-1])
    if type(container) not in _SEQUENCES or not isinstance(key, (torch.SymInt, torch.Tensor)) or not active.get():
        return container[key]
    index = unwrapped(key.item() if isinstance(key, torch.Tensor) else key)
    if not isinstance(index, Expr) or not container:
        return container[key]
    expect(ex.both(index < len(container), index >= -len(container)), "the index is out of range")
    index = symbols.choose(index < 0, index + len(container), index)
    if all(isinstance(member, torch.Tensor) for member in container):
        return TensorList(container)[current_tracer().wrapped(index)]
    if all(isinstance(member, NUMBERS) for member in container):
        return _entry(container, current_tracer().wrapped(index), _keys(range(len(container))))
    return container[key]


def _entry(container: Any, key: Any, candidates: Sequence[tuple[Any, Any]]) -> Any:
    if not candidates:
        raise KeyError(key)
    (stored, given), *others = candidates
    matches = eq(key, given)
    if not others:
        expect(condition_of(matches), "there is no such key")
        return container[stored]
    return choose(None, matches, lambda: container[stored], functools.partial(_entry, container, key, others))


def concatenate(*parts: Iterable[Any]) -> list[Any]:
    """`[first, *others]`."""
    joined = TensorList() if any(isinstance(part, DynamicSequence) for part in parts) else []
    for part in parts:
        joined.extend(part)
    return joined
