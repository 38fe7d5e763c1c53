"""The symbols of one program, with the facts and the sample values of the block that is being traced or lowered."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number, Size
from exporter.program.facts import Facts
from exporter.program.intervals import ANY, Range
from exporter.program.printing import Printer
from exporter.program.samples import Sample, satisfying

SIZE: Range = (0, math.inf)


@dataclasses.dataclass
class Scope:
    facts: Facts
    sample: Sample  # a general case: it meets the facts, with no size of 0 or 1 where that can be avoided
    memo: dict[Hashable, Any]  # whatever was worked out from these facts
    is_outermost: bool = True

    def child(self) -> Scope:
        return Scope(self.facts.copy(), dict(self.sample), dict(self.memo), is_outermost=False)


class Symbols(ex.InternTable):
    def __init__(self) -> None:
        super().__init__()
        self.scope = Scope(Facts({}), {}, {})
        self.declared_facts = Facts(self.scope.facts.declared)  # no more than the symbols' ranges
        self.printer = Printer()
        self._names: set[str] = set()

    def new(self, name: str, kind: type, sample: Any, bounds: Range = ANY) -> Expr:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(len(self._names))))
        name = next(candidate for candidate in candidates if candidate not in self._names)
        self._names.add(name)
        symbol = self.intern("symbol", (name,), kind)
        self.printer.name(symbol, name)
        self.scope.facts.declared[symbol] = bounds
        self.scope.sample[symbol] = self.defaults[symbol] = sample
        return symbol

    def label(self, size: Size) -> int | str:
        """A size as a shape in the file holds it."""
        return self.printer.text(size) if isinstance(size, Expr) else size

    def assume(self, condition: Condition) -> None:
        if not isinstance(condition, Expr):
            return
        scope = self.scope
        for part in condition.args if condition.op == "and" else [condition]:
            if not ex.evaluate(part, scope.sample):
                scope.sample = next(satisfying(part, scope.sample, scope.facts), scope.sample)
            scope.facts.assume(part)

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer


def _scope_of(expression: Expr) -> Scope:
    return expression.table.scope  # type: ignore[attr-defined]


def is_outermost(expression: Expr) -> bool:
    """Whether what is assumed of it now holds for the whole program."""
    return _scope_of(expression).is_outermost


def sample(number: Any) -> Any:
    return ex.evaluate(number, _scope_of(number).sample) if isinstance(number, Expr) else number


def simplified(number: Any) -> Any:
    return _scope_of(number).facts.simplified(number) if isinstance(number, Expr) else number


def decide(condition: Condition) -> bool | None:
    return _scope_of(condition).facts.decide(condition) if isinstance(condition, Expr) else condition


def holds(condition: Condition) -> bool:
    """Whether the condition is proved, which it cannot be if it fails at the sample."""
    return bool(sample(condition)) and decide(condition) is True


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal whatever the inputs."""
    return first == second or (sample(first) == sample(second) and decide(ex.equal(first, second)) is True)


def bounds(size: Size) -> Range:
    return _scope_of(size).facts.bounds(simplified(size)) if isinstance(size, Expr) else (size, size)


def choose(condition: Condition, first: Number, second: Number) -> Any:
    known = decide(condition)
    return ex.where(condition if known is None else known, first, second)


def maximum(first: Number, second: Number) -> Any:
    if float in map(ex.kind_of, (first, second)):  # with a NaN, Python keeps the first
        return ex.where(ex.less(first, second), *map(ex.to_float, (second, first)))
    return _extreme("max", first, second, first >= second, first <= second)


def minimum(first: Number, second: Number) -> Any:
    if float in map(ex.kind_of, (first, second)):
        return ex.where(ex.less(second, first), *map(ex.to_float, (second, first)))
    return _extreme("min", first, second, first <= second, first >= second)


def _extreme(op: str, first: Number, second: Number, first_wins: Condition, second_wins: Condition) -> Number:
    if holds(first_wins):
        return first
    if holds(second_wins):
        return second
    return ex.call(op, *sorted((first, second), key=lambda number: getattr(number, "serial", math.inf)))


def implies(premise: Condition, conclusion: Condition) -> bool:
    if (known := decide(premise)) is not None or not isinstance(premise, Expr):
        return not known or decide(conclusion) is True
    facts = _scope_of(premise).facts.copy()
    facts.assume(premise)
    return facts.decide(conclusion) is True
