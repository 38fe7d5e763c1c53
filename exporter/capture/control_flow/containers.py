"""Comparing and searching Python's containers with dynamic numbers."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Mapping, Set, ValuesView
from types import NoneType
from typing import Any

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.branches import as_value, condition_of
from exporter.capture.control_flow.iterators import can_push
from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.sequences import (
    NUMBERS,
    DynamicSequence,
    TensorList,
    is_dynamic,
    spend,
)
from exporter.capture.control_flow.text import Text
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.program import expressions as ex

SEQUENCES = (tuple, list, torch.Size)
KEYED = (Mapping, Set, KeysView, torch.nn.ModuleDict, torch.nn.ParameterDict)


def holds_symbol(value: Any) -> bool:
    return isinstance(value, (*SYMBOLIC, Text)) or (type(value) in SEQUENCES and any(map(holds_symbol, value)))


def has_dynamic_keys(container: Any) -> bool:
    tracer = active.get()
    return tracer is not None and has_dynamic_keys in tracer.notes and any(map(holds_symbol, container))


def with_plain_keys(value: object) -> object:
    """For an operand that Python would match with another by their hashes."""
    if isinstance(value, (dict, Set)) and has_dynamic_keys(value):
        raise Refusal("a dict or a set with dynamic keys is combined or compared with another.", "Go key by key.")
    return value


def _comparison(first: Any, second: Any) -> ex.Condition | None:
    """None where Python's own `==` serves."""
    if isinstance(first, (dict, Set)) and isinstance(second, (dict, Set)):
        with_plain_keys(first)
        with_plain_keys(second)
    if isinstance(first, Text) or isinstance(second, Text):
        text, other = (first, second) if isinstance(first, Text) else (second, first)
        return isinstance(other, str) and text.equals(other)
    if isinstance(first, DynamicSequence) or isinstance(second, DynamicSequence):
        return _are_equal_lists(*((first, second) if isinstance(first, DynamicSequence) else (second, first)))
    if type(first) in SEQUENCES and type(second) in SEQUENCES and (holds_symbol(first) or holds_symbol(second)):
        if (type(first) is list) != (type(second) is list) or len(first) != len(second):
            return False
        return ex.both(*(a is b or condition_of(eq(a, b)) for a, b in zip(first, second, strict=True)))
    return None


def _are_equal_lists(first: DynamicSequence, second: Any) -> ex.Condition:
    if first.kind is not (
        second.kind if isinstance(second, DynamicSequence) else tuple if type(second) is torch.Size else type(second)
    ):
        return False
    whole, length = first.ordered(), second.length if is_dynamic(second) else len(second)
    if not current_tracer().conditions.either_way(unwrapped(whole.length == length)):
        return False
    if not is_dynamic(second):
        return ex.both(*(matches(whole.item(place), member) for place, member in enumerate(second)))
    others = second.frozen()
    differences = DynamicSequence(
        whole.length, lambda at: as_value(ex.negate(matches(whole.item(at), others.item(at))))
    )
    return ex.negate(unwrapped(_is_among(True, differences)))


def eq(first: Any, second: Any) -> object:
    return first == second if (same := _comparison(first, second)) is None else as_value(same)


def ne(first: object, second: object) -> object:
    return first != second if (same := _comparison(first, second)) is None else as_value(ex.negate(same))


def precedes(first: Any, second: Any) -> object:
    """`first < second`, which Python would settle member by member for two tuples."""
    is_open = type(first) is type(second) is tuple and all(
        isinstance(m, (torch.Tensor, *NUMBERS)) for m in first + second
    )
    if not is_open:
        return first < second
    result: ex.Condition = len(first) < len(second)
    for ours, theirs in reversed(list(zip(first, second, strict=False))):
        result = ex.where(ours is theirs or matches(ours, theirs), result, condition_of(ours < theirs))
    return as_value(result)


def matches(value: object, member: object) -> ex.Condition:
    """As a list compares its items. It takes a NaN for itself, and a dynamic list cannot tell which NaN it has."""
    if isinstance(value, torch.SymFloat) and isinstance(member, torch.SymFloat):
        current_tracer().conditions.require(ex.either(*(condition_of(eq(one, one)) for one in (value, member))))
    return condition_of(eq(value, member))


def is_same(first: object, second: object) -> object:
    if first is second or first is None or second is None or (tracer := active.get()) is None:
        return first is second
    marks = lookalikes.of(tracer)
    marks.check_type(first)
    marks.check_type(second)
    marks.check_identity(first, second)
    if isinstance(first, SYMBOLIC) or isinstance(second, SYMBOLIC):
        are_numbers = isinstance(first, NUMBERS) and isinstance(second, NUMBERS)
        return are_numbers and ex.kind_of(unwrapped(first)) is ex.kind_of(unwrapped(second)) and first == second
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        storages = [tracer.variable(tensor).storage for tensor in (first, second)]
        for merged, other in (storages, storages[::-1]):
            if tracer.sites.get(merged) and (other in tracer.known.shared or tracer.sites.get(other)):
                tracer.give_up(tracer.sites[merged], "`is` then asks which tensor it gave")
    return False


def is_in(value: Any, container: Any) -> bool | torch.SymBool:
    if active.get() is None:
        return value in container
    if isinstance(container, torch.Tensor):
        return as_value(condition_of((container == value).any()))
    if isinstance(container, str) and isinstance(value, Text):
        return value.read() in container
    if type(container) is range and isinstance(value, torch.SymInt) and container:
        least, most = sorted((container[0], container[-1]))
        return (value >= least) & (value <= most) & ((value - least) % abs(container.step) == 0)
    if isinstance(container, DynamicSequence):
        numbers = container.tensor
        if (
            numbers is not None
            and (numbers.ndim, numbers.dtype) == (1, torch.int64)
            and type(value) in (int, torch.SymInt)
        ):
            return as_value(condition_of((numbers == value).any()))
        items = container.as_kind(list)
        spend(container)
        return _is_among(value, items)
    if type(container) in SEQUENCES or isinstance(container, ValuesView):
        is_open = holds_symbol(value) or isinstance(value, torch.Tensor) or any(map(holds_symbol, container))
    else:
        lookalikes.of(current_tracer()).check_which_tensor(value)
        is_open = isinstance(container, KEYED) and (holds_symbol(value) or has_dynamic_keys(container))
    if not is_open:
        return value in container
    return as_value(ex.either(*(value is key or condition_of(eq(value, key)) for key in container)))


def _is_among(value: object, sequence: DynamicSequence) -> bool | torch.SymBool:
    found = False

    def look(member: object) -> None:
        nonlocal found
        found = as_value(matches(value, member))

    for_loop(None, sequence, look, lambda: [found])
    return found


def not_in(value: object, container: object) -> bool | torch.SymBool:
    return torch.sym_not(is_in(value, container))


def repeated(items: list[object], count: Any) -> list[object]:
    """`[item] * count`."""
    if not isinstance(count, torch.SymInt) or len(items) != 1:
        return items * count
    if not (items[0] is None or isinstance(items[0], (torch.Tensor, *NUMBERS))):
        return items * count
    repetition = DynamicSequence(torch.sym_max(count, 0), lambda _: items[0])
    if type(items[0]) not in (NoneType, int, float):
        return repetition
    blanks = TensorList(repetition)
    blanks.blank, blanks.is_all_blank = items[0], True
    return blanks


def as_list(generator: Iterable[object]) -> list[object]:
    items: list[object] = []
    for_loop(None, generator, lambda item: items.append(item))
    return items


def concatenate(*parts: Iterable[object]) -> list[object]:
    """`[first, *others]`."""
    parts = tuple(as_list(part) if can_push(part) else part for part in parts)
    joined = TensorList() if any(map(is_dynamic, parts)) else []
    for part in parts:
        joined.extend(part)
    return joined
