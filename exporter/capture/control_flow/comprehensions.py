"""Running a comprehension or a generator expression, given as a function that fills a collector."""

from __future__ import annotations

from collections.abc import Callable

import torch

from exporter.capture.control_flow.branches import as_value, condition_of
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import current_tracer
from exporter.isolation.holders import UNDEFINED
from exporter.isolation.reach import Followed
from exporter.program import expressions as ex


class Collector(Followed):
    """Takes the values of a comprehension."""

    def __init__(self) -> None:
        self.items: list[object] = []

    def add(self, value: object) -> None:
        self.items.append(value)

    def stops(self) -> list[object]:
        return []


class _Search(Collector):
    """Takes values as `any`, `all` or `next` does, up to the one that settles the result."""

    def __init__(self, function: Callable[..., object], default: object = UNDEFINED) -> None:
        self.function, self.first = function, default
        self.is_settled: bool | torch.SymBool = False

    def add(self, value: object) -> None:
        if self.function is next:
            self.first, self.is_settled = value, True
        else:
            truth = condition_of(value)
            self.is_settled = as_value(truth if self.function is any else ex.negate(truth))

    def stops(self) -> list[object]:
        return [self.is_settled]


def comprehension(fill: Callable[[Collector], object]) -> list[object]:
    fill(collector := Collector())
    return collector.items


def search(function: Callable[..., object], fill: Callable[[Collector], object], *default: object) -> object:
    if function not in (any, all, next):  # the name is the model's own
        return function(iter(comprehension(fill)), *default)
    fill(collector := _Search(function, *default))
    is_settled = collector.is_settled
    if function is not next:
        return is_settled if function is any else torch.sym_not(is_settled)
    if (
        default
        or is_settled is True
        or (is_settled is not False and current_tracer().conditions.passes(unwrapped(is_settled)))
    ):
        return collector.first
    raise StopIteration
