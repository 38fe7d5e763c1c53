"""What is known about symbolic numbers at one place in a program, and what follows from that."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number, Size
from exporter.program.intervals import ANY, Range, image, product

_DEPTH = 3  # of the search for a proof
_LATEST = 12  # how many relations between sizes a proof looks at


class Facts:
    """Every answer is a proof: `decide` says None where it finds none."""

    def __init__(self, declared: dict[Expr, Range]) -> None:
        self.declared = declared  # the range of each symbol wherever it exists
        self.conditions: list[Expr] = []
        self.replacements: dict[Expr, Size] = {}  # atoms that equal something older
        self._replacing: set[Expr] = set()
        self._truths: dict[Expr, bool] = {}
        self._ranges: dict[Expr, Range] = {}  # by `primitive` part
        self._relations: list[Expr] = []  # sums of several atoms that are not negative
        self._simplified: dict[Expr, Number] = {}
        self._intervals: dict[Expr, Range] = {}
        self._least: dict[tuple[Expr, int], float] = {}

    def copy(self) -> Facts:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(field) for name, field in vars(self).items() if name != "declared"})
        return twin

    def simplified(self, number: Any) -> Any:
        if not self.replacements or not isinstance(number, Expr):
            return number
        return ex.fold(number, self._replaced, self._simplified)

    def decide(self, condition: Condition) -> bool | None:
        if not isinstance(condition, Expr):
            return condition
        if condition in self._truths:
            return self._truths[condition]
        if (simpler := self.simplified(condition)) is not condition:
            return self.decide(simpler)
        answers = [self.decide(part) for part in condition.args] if condition.op in ("not", "and") else []
        match condition.op:
            case "not":
                return None if answers[0] is None else not answers[0]
            case "and":
                return False if False in answers else None if None in answers else True
            case "nonnegative":
                (number,) = condition.args
                return True if self.least(number) >= 0 else False if self.least(-number) > 0 else None
            case "zero":
                low, high = self.bounds(condition.args[0])
                return True if low == high == 0 else False if low > 0 or high < 0 else None
        return None

    def bounds(self, number: Size) -> Range:
        return self.least(number), -self.least(-number)

    def least(self, number: Size, depth: int = _DEPTH) -> float:
        """A lower bound of an int."""
        if not isinstance(number, Expr):
            return number
        if (number, depth) not in self._least:
            best = self._interval(number)[0]
            for scale, alternatives in self._relaxations(number) if depth else ():
                if math.isfinite(bound := min(self.least(other, depth - 1) for other in alternatives)):
                    best = max(best, -(-bound // scale))
            self._least[number, depth] = best
        return self._least[number, depth]

    def assume(self, condition: Condition) -> None:
        if isinstance(condition, Expr):
            self.conditions.append(condition)
            self._learn(condition)

    def _learn(self, stated: Condition) -> None:
        for form in (stated, condition := self.simplified(stated)):
            if isinstance(form, Expr):
                self._truths[form], self._truths[ex.negate(form)] = True, False
        if not isinstance(condition, Expr):
            return
        holds = condition.op != "not"
        test = condition if holds else condition.args[0]
        match test.op, holds:
            case "and", True:
                for part in test.args:
                    self._learn(part)
            case "nonnegative", _:
                self._not_negative(test.args[0] if holds else -test.args[0] - 1)
            case "zero", True:
                self._is_zero(test.args[0])
            case "zero", False:
                self._is_not_zero(test.args[0])

    def _not_negative(self, number: Size) -> None:
        if not isinstance(number, Expr):
            return
        factor, rest, constant = ex.primitive(number)
        low, high = self._interval(rest)
        if factor > 0:
            low = max(low, -(constant // factor))
        else:
            high = min(high, constant // -factor)
        self._ranges[rest] = self._intervals[rest] = low, high
        self._least.clear()
        if rest.op == "symbol":
            self._intervals.clear()
        else:
            self._relations.append(number)
        if rest.op in ("min", "max"):  # a bound on it is one on each operand, or on the only one that can reach it
            sign, bound = (1, int(low)) if factor > 0 else (-1, int(high))
            able = [arg for arg in rest.args if isinstance(arg, Expr) or sign * (arg - bound) >= 0]
            for arg in able if (rest.op == "min") == (sign > 0) or len(able) == 1 else ():
                self._not_negative(sign * (arg - bound))
        if rest.op == "floordiv" and type(divisor := rest.args[1]) is int:
            dividend = rest.args[0]
            self._not_negative(
                dividend - int(low) * divisor if factor > 0 else (int(high) + 1) * divisor - 1 - dividend
            )
        if low == high and rest.op != "sum":
            self._replace(rest, int(low))

    def _is_zero(self, number: Expr) -> None:
        terms = ex.terms_of(number)
        monomial, coefficient = next(iter(terms.items()))  # the newest, so the others can be computed wherever it can
        negative = [term for term in terms.items() if term[0] and term[1] < 0]
        if len(terms) > 2 and len(negative) == 1 and number.symbols <= number.table.example_axes.keys():
            monomial, coefficient = negative[0]  # `total = past + new` is simpler than `past = total - new`
        atom, others = monomial[0], number - coefficient * ex.product(monomial)
        if len(monomial) == 1 and abs(coefficient) == 1 and isinstance(others, Expr) and not _mentions(others, atom):
            self._replace(atom, -coefficient * others)
        else:
            self._not_negative(number)
            self._not_negative(-number)

    def _is_not_zero(self, number: Expr) -> None:
        (monomial, _), *others = ex.terms_of(number).items()
        for part in (number,) if others else (number, *monomial):
            low, high = self.bounds(part)
            if low == 0 or high == 0:
                self._not_negative((part if low == 0 else -part) - 1)

    def _replace(self, atom: Expr, other: Size) -> None:
        if atom in self.replacements:
            return
        low, high = self._interval(atom)
        self.replacements[atom] = other
        self._simplified.clear()
        for gap in (other - int(low) if low > -math.inf else 0, int(high) - other if high < math.inf else 0):
            if self.least(gap) < 0:
                self._not_negative(gap)
        for condition in self.conditions[:-1]:
            if atom.symbols <= condition.symbols:
                self._learn(condition)

    def _replaced(self, expression: Expr) -> Number:
        if expression in self._replacing:  # two replacements may lead to each other
            return expression
        if expression in self.replacements:
            self._replacing.add(expression)
            try:
                return self.simplified(self.replacements[expression])
            finally:
                self._replacing.remove(expression)
        return ex.rebuilt(expression, self._simplified)

    def _relaxations(self, number: Expr) -> Iterator[tuple[int, Sequence[Size]]]:
        """Pairs `(scale, alternatives)` such that `scale * number` is no less than the least of the alternatives."""
        linear = {monomial[0]: c for monomial, c in ex.terms_of(number).items() if len(monomial) == 1}
        for atom, factor in list(linear.items())[:2]:
            rest = number - factor * atom
            if atom.op in ("max", "min", "where", "broadcast"):
                cases = [rest + factor * case for case in atom.args[atom.op == "where" :]]
                is_monotone = atom.op == ("max" if factor > 0 else "min")
                yield from ((1, [case]) for case in cases) if is_monotone else [(1, cases)]
            elif atom.op == "floordiv" and type(divisor := atom.args[1]) is int:
                yield divisor, [divisor * rest + factor * (atom.args[0] - (divisor - 1 if factor > 0 else 0))]
            elif atom.op == "mod" and factor < 0 and self._interval(atom.args[1])[0] > 0:
                yield 1, [rest + factor * (atom.args[1] - 1)]
        for atom, factor in list(linear.items())[:1]:
            for relation in self._relations[-_LATEST:]:
                if (theirs := ex.terms_of(relation).get((atom,), 0)) * factor > 0:
                    yield abs(theirs), [abs(theirs) * number - abs(factor) * relation]

    def _interval(self, number: Number) -> Range:
        if not isinstance(number, Expr):
            return number, number
        low, high = ex.fold(number, self._combined, self._intervals)
        if number.op != "sum":
            return low, high
        factor, rest, constant = ex.primitive(number)
        known = product((factor, factor), self._ranges.get(rest, ANY))
        return max(low, known[0] + constant), min(high, known[1] + constant)

    def _combined(self, expression: Expr) -> Range:
        if expression.op == "sum":
            terms = [product((c, c), *map(self._intervals.__getitem__, monomial)) for monomial, c in expression.args]
            low, high = (sum(ends) for ends in zip(*terms, strict=True))
        elif expression.op == "symbol":
            low, high = self.declared.get(expression, ANY)
        else:
            low, high = image(expression.op, [self._interval(arg) for arg in expression.args])
        known = self._ranges.get(expression, ANY)
        return max(low, known[0]), min(high, known[1])


def _mentions(number: Expr, atom: Expr) -> bool:
    return atom in number.symbols or any(atom in monomial for monomial in ex.terms_of(number))
