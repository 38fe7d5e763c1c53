"""What converted code calls in place of Python's own syntax. On plain values, each does what that syntax does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.assertions import is_caught
from exporter.capture.control_flow.branches import branch, choose, condition_of
from exporter.capture.control_flow.builtins import callee, item
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr

__all__ = ["branch", "callee", "choose", "for_loop", "item", "while_loop"]

_SEQUENCES = (tuple, list, torch.Size)


def _as_value(condition: Condition) -> Any:
    return current_tracer().wrapped(condition) if isinstance(condition, Expr) else condition


def truth(value: Any) -> Any:
    return _as_value(condition_of(value))


def negate(value: Any) -> Any:
    return _as_value(ex.negate(condition_of(value)))


def both(place: Any, first: Any, second: Callable[[], Any]) -> Any:
    return choose(place, first, second, lambda: False if isinstance(first, torch.SymBool) else first)


def either(place: Any, first: Any, second: Callable[[], Any]) -> Any:
    return choose(place, first, lambda: True if isinstance(first, torch.SymBool) else first, second)


def passes(test: Any, answer: bool) -> bool:
    """For a test whose other answer only raises."""
    condition = condition_of(test)
    if not isinstance(condition, Expr):
        return condition
    conditions, passing = current_tracer().conditions, condition if answer else ex.negate(condition)
    return answer == (conditions.follow(passing, True) if is_caught() else conditions.assume(passing))


def is_certain(test: Any) -> bool:
    """For a test that only decides on a message."""
    return condition_of(test) is True


def _holds_symbol(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) or (type(value) in _SEQUENCES and any(map(_holds_symbol, value)))


def _are_compared_by_member(first: Any, second: Any) -> bool:
    are_alike = (
        type(first) in _SEQUENCES and type(second) in _SEQUENCES and (type(first) is list) == (type(second) is list)
    )
    return are_alike and len(first) == len(second) and (_holds_symbol(first) or _holds_symbol(second))


def eq(first: Any, second: Any) -> Any:
    if not _are_compared_by_member(first, second):
        return first == second
    return _as_value(ex.both(*(condition_of(eq(*pair)) for pair in zip(first, second, strict=True))))


def ne(first: Any, second: Any) -> Any:
    return negate(eq(first, second)) if _are_compared_by_member(first, second) else first != second


def is_in(value: Any, container: Any) -> Any:
    if isinstance(container, torch.Tensor):
        return truth((container == value).any())
    is_dynamic = _holds_symbol(value) or _holds_symbol(container) or isinstance(value, torch.Tensor)
    is_listed = type(container) in _SEQUENCES or (type(container) in (set, frozenset, dict) and _holds_symbol(value))
    if type(container) is range and isinstance(value, torch.SymInt) and container.step == 1:
        return (value >= container.start) & (value < container.stop)
    if not (is_dynamic and is_listed):
        return value in container
    return _as_value(ex.either(*(value is member or condition_of(eq(value, member)) for member in container)))


def not_in(value: Any, container: Any) -> Any:
    return negate(is_in(value, container))


class _Collector:
    def __init__(self) -> None:
        self.items: list[Any] = []


def comprehension(fill: Callable[[_Collector], Any]) -> list[Any]:
    fill(collector := _Collector())
    return collector.items


def collect(collector: _Collector, value: Any) -> None:
    collector.items.append(value)
