"""What converted code calls in place of Python's own syntax. On plain values, each does what that syntax does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.assertions import is_caught
from exporter.capture.control_flow.branches import as_value, branch, choose, condition_of, if_statement
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.containers import concatenate, eq, is_in, item, key_in, ne, not_in
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr

__all__ = [
    "branch",
    "callee",
    "choose",
    "concatenate",
    "eq",
    "for_loop",
    "if_statement",
    "is_in",
    "item",
    "key_in",
    "ne",
    "not_in",
    "while_loop",
]


def truth(value: Any) -> Any:
    return as_value(condition_of(value))


def negate(value: Any) -> Any:
    return as_value(ex.negate(condition_of(value)))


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


class _Collector:
    def __init__(self) -> None:
        self.items: list[Any] = []


def comprehension(fill: Callable[[_Collector], Any]) -> list[Any]:
    fill(collector := _Collector())
    return collector.items


def collect(collector: _Collector, value: Any) -> None:
    collector.items.append(value)
