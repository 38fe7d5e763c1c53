"""What a list with a dynamic length does by way of a Loop or of tensors: searching, sorting, and its extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.control_flow.branches import as_value, condition_of
from exporter.capture.control_flow.containers import eq, is_in, matches, ne
from exporter.capture.control_flow.loops import as_tensor_list, for_loop
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import current_tracer
from exporter.isolation.holders import UNDEFINED
from exporter.program import expressions as ex

Key = Callable[[Any], object]


def numbers_in(tensor: torch.Tensor, kind: type = list) -> DynamicSequence:
    """Of a vector that nothing writes."""
    numbers = DynamicSequence(tensor.shape[0], lambda index: tensor[index].item(), kind)
    numbers.tensor = tensor
    return numbers


def vector_of(items: DynamicSequence) -> torch.Tensor:
    """Its numbers, or its tensors of one element."""
    if items.tensor is not None and items.tensor.ndim == 1:
        return items.tensor
    held = as_tensor_list(items).copy()
    if held.variable is UNDEFINED or any(size != 1 for size in held.variable.shape):
        raise Refusal("the items of a list with a dynamic length are compared, and they are not numbers")
    held.holds, like = torch.Tensor, held.variable.type
    held.append(torch.zeros(like.shape, dtype=like.dtype, device=like.device))  # type: ignore[arg-type]
    return held.joined(0, stack=True)[:-1].flatten()  # an empty list could not be stacked


def _without_nan(numbers: torch.Tensor) -> torch.Tensor:
    """Python's order of NaNs, and its set of them, depend on how it goes about it."""
    if numbers.is_floating_point():
        current_tracer().conditions.require(ex.negate(condition_of(numbers.isnan().any())))
    return numbers.long() if numbers.dtype == torch.bool else numbers


def distinct(items: DynamicSequence) -> DynamicSequence:
    if isinstance(items, TensorList) and items.holds is not int:
        raise Refusal("a set with a dynamic length can hold only numbers")
    return numbers_in(_without_nan(vector_of(items)).unique(), set)


def in_order(items: DynamicSequence, key: Key | None = None, reverse: bool = False) -> DynamicSequence:
    items = items.as_kind(list)
    if key is None and items.tensor is not None and items.tensor.ndim == 1 and items.tensor.dtype != torch.bool:
        return numbers_in(_without_nan(items.tensor).sort(descending=reverse).values)
    held = as_tensor_list(items).frozen()
    scores = as_tensor_list(DynamicSequence(held.length, lambda at: key(held.item(at))) if key else items)
    order = torch.arange(held.length)
    for column in reversed([scores] if scores.columns is UNDEFINED else scores.columns):
        numbers = _without_nan(vector_of(column))
        order = order.to(numbers.device)
        order = order[numbers[order].sort(descending=reverse, stable=True).indices]
    return DynamicSequence(held.length, lambda at: held.item(order[at].item()))


def extreme_number(numbers: torch.Tensor, is_largest: bool) -> torch.Tensor:
    """Python keeps a NaN that comes first, and passes over any other."""
    reduce = torch.amax if is_largest else torch.amin
    if not numbers.is_floating_point():
        return reduce(numbers, 0)
    best = reduce(numbers.masked_fill(numbers.isnan(), -math.inf if is_largest else math.inf), 0)
    return torch.where(numbers[0].isnan(), numbers[0], best)


def _index(items: DynamicSequence, value: object, start: int = 0, stop: int | None = None) -> object:
    place: Any = items[:start].length
    found: Any = False

    def look(member: object) -> None:
        nonlocal found, place
        found, place = as_value(matches(value, member)), place + 1

    for_loop(None, items[start:stop], look, lambda: [found])
    if not current_tracer().conditions.passes(condition_of(found)):
        raise ValueError("the value is not in the list")
    return place - 1


def _count(items: DynamicSequence, value: object) -> object:
    count: Any = 0

    def look(member: object) -> None:
        nonlocal count
        count = current_tracer().wrapped(unwrapped(count) + ex.where(matches(value, member), 1, 0))

    for_loop(None, items, look)
    return count


def _sort(items: DynamicSequence, *, key: Key | None = None, reverse: bool = False) -> None:
    ordered = in_order(items, key, reverse)
    items.clear()
    items.extend(ordered)


def _times(items: DynamicSequence, count: Any) -> DynamicSequence:
    whole = items.ordered()
    return DynamicSequence(whole.length * torch.sym_max(count, 0), lambda at: whole.item(at % whole.length), whole.kind)


_METHODS: dict[str, Callable[..., object]] = {
    "__contains__": lambda items, value: is_in(value, items),
    "__eq__": eq,
    "__ne__": ne,
    "__mul__": _times,
    "__rmul__": _times,
    "count": _count,
    "index": _index,
    "remove": lambda items, value: items.__delitem__(_index(items, value)),
    "sort": _sort,
}
LIST_METHODS: dict[object, Callable[..., object]] = {
    (DynamicSequence, name): version for name, version in _METHODS.items()
}
