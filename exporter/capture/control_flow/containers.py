"""Comparing, indexing and searching Python's containers with dynamic numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import as_value, choose, condition_of
from exporter.capture.control_flow.formatting import formatted
from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.sequences import NUMBERS, DynamicSequence, TensorList, dynamic_sequence
from exporter.capture.control_flow.state import DynamicKey
from exporter.capture.symbolic import SYMBOLIC, expect, unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.program import expressions as ex
from exporter.program import symbols
from exporter.program.expressions import Expr

_SEQUENCES = (tuple, list, torch.Size)


def holds_symbol(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) or (type(value) in _SEQUENCES and any(map(holds_symbol, value)))


def _are_compared_by_member(first: Any, second: Any) -> bool:
    are_alike = (
        type(first) in _SEQUENCES and type(second) in _SEQUENCES and (type(first) is list) == (type(second) is list)
    )
    return are_alike and len(first) == len(second) and (holds_symbol(first) or holds_symbol(second))


def eq(first: Any, second: Any) -> object:
    if not _are_compared_by_member(first, second):
        return first == second
    return as_value(ex.both(*(condition_of(eq(*pair)) for pair in zip(first, second, strict=True))))


def ne(first: object, second: object) -> object:
    return torch.sym_not(eq(first, second)) if _are_compared_by_member(first, second) else first != second


def is_same(first: object, second: object) -> bool:
    if first is not second and isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and active.get():
        tracer = current_tracer()
        storages = [tracer.variable(tensor).storage for tensor in (first, second)]
        for merged, other in (storages, storages[::-1]):
            if tracer.sites.get(merged) and other in tracer.known.shared:
                tracer.give_up(tracer.sites[merged], "`is` then asks which tensor it gave")
    return first is second


def _keys(container: Iterable[object]) -> list[tuple[object, object]]:
    """Each as it is stored, and as it was given."""
    current = (key for key in container if not isinstance(key, DynamicKey) or key.tracer is active.get())
    return [(key, key.key if isinstance(key, DynamicKey) else key) for key in current]


def is_in(value: Any, container: Any) -> bool | torch.SymBool:
    if isinstance(container, torch.Tensor):
        return as_value(condition_of((container == value).any()))
    if type(container) is range and isinstance(value, torch.SymInt) and container:
        least, most = sorted((container[0], container[-1]))
        return (value >= least) & (value <= most) & ((value - least) % abs(container.step) == 0)
    if (sequence := dynamic_sequence(container)) is not None:
        return _is_among(value, sequence)
    is_listed = type(container) in _SEQUENCES and (holds_symbol(container) or isinstance(value, torch.Tensor))
    if not (is_listed or (holds_symbol(value) and isinstance(container, (*_SEQUENCES, set, frozenset, dict)))):
        return value in container
    return as_value(ex.either(*(value is key or condition_of(eq(value, key)) for _, key in _keys(container))))


def _is_among(value: object, sequence: DynamicSequence) -> bool | torch.SymBool:
    found = False

    def look(member: object) -> None:
        nonlocal found
        found = as_value(condition_of(eq(value, member)))

    for_loop(None, sequence, look, lambda: [found])
    return found


def not_in(value: object, container: object) -> bool | torch.SymBool:
    return torch.sym_not(is_in(value, container))


def key_in(container: object, key: object) -> object:
    """The key to assign to."""
    if not (isinstance(container, dict) and holds_symbol(key)):
        return key
    stored = (held for held, given in _keys(container) if condition_of(eq(key, given)) is True)
    return next(stored, DynamicKey(key, active.get()))


def item(container: Any, key: object) -> Any:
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


def _entry(container: Any, key: object, candidates: Sequence[tuple[object, object]]) -> object:
    if not candidates:
        raise KeyError(key)
    (stored, given), *others = candidates
    matches = eq(key, given)
    if not others:
        expect(condition_of(matches), "there is no such key")
        return container[stored]
    return choose(None, matches, lambda: container[stored], functools.partial(_entry, container, key, others))


def _get(container: dict[object, object], key: object, default: object = None) -> object:
    if not holds_symbol(key):
        return container.get(key, default)
    return choose(None, is_in(key, container), lambda: item(container, key), lambda: default)


def _index(container: Sequence[object], value: object, *bounds: int) -> object:
    if bounds or not holds_symbol([value, container]):
        return container.index(value, *bounds)
    return _entry(range(len(container)), value, list(enumerate(container)))


def repeated(items: list[object], count: int) -> list[object]:
    """`[item] * count`."""
    is_dynamic = isinstance(count, torch.SymInt) and len(items) == 1 and isinstance(items[0], (torch.Tensor, *NUMBERS))
    return TensorList(DynamicSequence(torch.sym_max(count, 0), lambda _: items[0])) if is_dynamic else items * count


def concatenate(*parts: Iterable[object]) -> list[object]:
    """`[first, *others]`."""
    joined = TensorList() if any(isinstance(part, DynamicSequence) for part in parts) else []
    for part in parts:
        joined.extend(part)
    return joined


METHODS: dict[tuple[type, str], Callable[..., object]] = {
    (str, "format"): formatted,
    (dict, "get"): _get,
    (list, "index"): _index,
    (tuple, "index"): _index,
}
