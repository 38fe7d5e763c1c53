"""Searching for values of the symbols at which conditions hold, or fail."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.facts import Facts

Sample = dict[Expr, Any]  # for `evaluate`: each symbol's value, and those of other expressions as they are asked for

_LARGEST = 2**33


def satisfying(condition: Expr, start: Sample, facts: Facts) -> Iterator[Sample]:
    """Samples near `start` at which the condition holds, and the facts too. Sizes of 0 and 1 come last."""
    kept = [fact for fact in facts.conditions if ex.evaluate(fact, start)]
    base = {symbol: ex.evaluate(symbol, start) for symbol in ex.symbols_in([condition, facts.simplified(condition)])}
    base |= {symbol: value for symbol, value in start.items() if symbol.op == "symbol"}
    for changes in _moves(condition, base, facts):
        if all(facts.declared[symbol][0] <= value <= facts.declared[symbol][1] for symbol, value in changes.items()):
            sample = _moved(base, changes, facts)
            if ex.evaluate(condition, sample) and all(ex.evaluate(fact, sample) for fact in kept):
                yield sample


def _moved(base: Sample, changes: Mapping[Expr, float], facts: Facts) -> Sample:
    sample = base | dict(changes)
    followers = [atom for atom in facts.replacements if atom.op == "symbol"]
    scratch = dict(sample)
    return sample | {symbol: ex.evaluate(facts.simplified(symbol), scratch) for symbol in followers}


def _moves(condition: Expr, base: Sample, facts: Facts) -> Iterator[Sample]:
    simpler = facts.simplified(condition)
    symbols = ex.by_age(ex.symbols_in([simpler]))[::-1]
    sizes = [symbol for symbol in symbols if symbol.kind is int]
    if not symbols:
        return
    parts: dict[Expr, None] = {}
    ex.fold(simpler, lambda _: None, parts)
    compared = [part.args[0] for part in parts if part.op in ("zero", "nonnegative")][-4:]
    divisors = {part.args[1] for part in parts if part.op == "floordiv" and type(part.args[1]) is int}
    yield from ({symbol: not base[symbol]} for symbol in symbols if symbol.kind is bool)
    for symbol in sizes:
        now = base[symbol]
        edges = [edge + step for number in compared for edge in _sign_change(number, symbol, base) for step in (0, -1)]
        multiples = [(now // divisor + 1) * divisor for divisor in sorted(divisors)]
        values = dict.fromkeys([now + 1, *edges, *multiples, 2 * now, 64 * now + 1, 2, 3, *range(now + 2, now + 9)])
        yield from ({symbol: value} for value in values if value > 1)
    for value in (1, 0, -1):
        yield from ({symbol: value} for symbol in sizes)
    for count, value in itertools.product(range(2, min(len(sizes), 4) + 1), (1, 2, 0)):
        yield from (dict.fromkeys(some, value) for some in itertools.combinations(sizes[:6], count))


def _sign_change(number: Expr, symbol: Expr, base: Sample) -> list[int]:
    """Where a number that grows or falls with the symbol reaches zero, and where it leaves it."""
    if symbol not in number.symbols:
        return []
    others = {other: base[other] for other in number.symbols}

    def at(value: int) -> float:
        return ex.evaluate(number, others | {symbol: value})

    first, last = at(1), at(_LARGEST)
    if math.isnan(first) or math.isnan(last) or first * last > 0:
        return []
    sign = 1 if last > first else -1
    searches: tuple[Any, ...] = bisect.bisect_left, bisect.bisect_right
    return [search(range(_LARGEST), 0, lo=1, key=lambda value: sign * at(value)) for search in searches]
