"""Python's ints have no end, and a graph's have 64 bits. This finds the condition on which the two agree.

Sums and products are right modulo 2**64, so they are right if the result fits, which an estimate in floats tells.
The same estimate lets a comparison, `min`, `max` and `float` take an int that does not fit.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Monomial, Number, Size
from exporter.program.facts import Facts
from exporter.program.functions import ROUNDINGS
from exporter.program.intervals import ANY, Range, image, magnitude, product

LARGEST = 2**63 - 1
MOST_ELEMENTS = 2**40  # of one tensor, and the most rounds of all loops in one run: no machine reaches either
_FITS_BELOW = 2.0**63 * (1 - 2.0**-40)
_CANCELS_FROM = 2.0**70
_MAY_OVERFLOW = ("sum", "pow", "min", "max", "where", *ROUNDINGS)
TAKING_ANY_INT = ("zero", "nonnegative", "min", "max", "float", "truediv")


def fits_a_float(number: Number) -> Condition:
    """Whether a float holds it exactly."""
    is_read = ex.kind_of(number) is int and ex.is_from_elements(number)
    return not is_read or ex.both(ex.at_most(-(2**53), number), ex.at_most(number, 2**53))


class Overflow:
    """For one block."""

    def __init__(self, facts: Facts, outer: Overflow | None = None) -> None:
        self._facts = facts  # the declared ones alone, since a guard computes with numbers at which the others fail
        self._shapes: set[Sequence[Size]] = set(outer._shapes) if outer else set()
        self._limits: dict[Expr, Range] = dict(outer._limits) if outer else {}
        self._ranges: dict[Expr, Range] = {}
        self._soundness: dict[Expr, Condition] = {}

    def note_shapes(self, shapes: Iterable[Sequence[Size]]) -> None:
        """Of tensors that exist whenever the block runs."""
        for shape in set(shapes) - self._shapes:
            self._shapes.add(shape)
            for size in shape:
                if isinstance(size, Expr):
                    self._limits[size] = 0, MOST_ELEMENTS
                    if (rest := ex.primitive(size)[1]).op == "symbol":
                        self._limits.setdefault(rest, (-MOST_ELEMENTS, MOST_ELEMENTS))

    def note_range(self, symbol: Expr, ends: Range) -> bool:
        """Says whether that is news."""
        if symbol.kind is not int or (narrower := _within(ends, known := self.range_of(symbol))) == known:
            return False
        self._limits[symbol] = narrower
        self._ranges.clear()
        return True

    def range_of(self, number: Number) -> Range:
        return ex.fold(number, self._range, self._ranges) if isinstance(number, Expr) else (number, number)

    def may_overflow(self, number: Number) -> bool:
        if ex.kind_of(number) is not int or (isinstance(number, Expr) and number.op not in _MAY_OVERFLOW):
            return False
        low, high = self.range_of(number)
        return low < -LARGEST - 1 or high > LARGEST

    def is_exact(self, number: Number) -> Condition:
        """Whether the graph's value is Python's."""
        return ex.both(self._is_sound(number), not self.may_overflow(number) or self.fits(number))

    def fits(self, number: Number) -> Condition:
        return ex.less(ex.call("abs", self.estimate(number)), _FITS_BELOW)

    def estimate(self, number: Number) -> Number:
        """Of an int that may overflow."""
        if not isinstance(number, Expr):
            return float(number)
        op, args = number.op, number.args
        if op == "sum":
            return functools.reduce(ex.add, _terms_as_floats(number))
        if op == "where":
            return ex.where(args[0], *map(ex.to_float, args[1:]))
        return args[0] if op in ROUNDINGS else ex.call("float_pow" if op == "pow" else op, *map(ex.to_float, args))

    def _is_sound(self, number: Number) -> Condition:
        return ex.fold(number, self._soundness_of, self._soundness) if isinstance(number, Expr) else True

    def _soundness_of(self, expression: Expr) -> Condition:
        """Whether the value is right, but perhaps for not fitting. What Python skips may be wrong."""
        op = expression.op
        if op == "where":
            condition, first, second = map(self._is_sound, expression.args)
            return ex.both(condition, ex.where(expression.args[0], first, second))
        if op == "and":
            sound = list(map(self._is_sound, expression.args))
            if (all_sound := ex.both(*sound)) is True:
                return True
            return ex.either(all_sound, *map(ex.both, sound, map(ex.negate, expression.args)))
        if op == "sum":
            # A float that does not fit is not cast modulo 2**64, which shows where another term cancels it.
            casts = [part for part in expression.operands if part.op in ROUNDINGS and len(expression.operands) > 1]
            sound = [*map(self._is_sound, expression.operands), *map(self.is_exact, casts)]
            return ex.both(*sound, self._is_well_estimated(expression))
        is_masked = op == "and_" and any(type(mask) is int and 0 <= mask <= LARGEST for mask in expression.args)
        if op in TAKING_ANY_INT or is_masked:
            return ex.both(*map(self._is_sound, expression.operands))
        if op == "symbol":
            return True
        first, last = expression.args[0], expression.args[-1]
        is_negated = op == "abs" or (op == "floordiv" and self.range_of(last)[0] < 0 and ex.equal(last, -1))
        can_wrap = is_negated is not False and expression.kind is int and self.range_of(first)[0] < -LARGEST
        wraps = can_wrap and ex.both(is_negated, ex.less(first, -LARGEST))
        return ex.both(*map(self.is_exact, expression.args), ex.negate(wraps))

    def _is_well_estimated(self, total: Expr) -> Condition:
        """Not if huge terms cancel."""
        huge = [c for atoms, c in total.args if abs(c) * magnitude(self._range_of_product(atoms)) > _CANCELS_FROM]
        if len(huge) < 2 or not self.may_overflow(total):
            return True
        gross = functools.reduce(ex.add, (ex.call("abs", term) for term in _terms_as_floats(total)))
        return ex.less(gross, ex.add(ex.multiply(ex.call("abs", self.estimate(total)), 2.0**20), _CANCELS_FROM))

    def _range(self, expression: Expr) -> Range:
        op = expression.op
        if expression.kind is bool:
            return 0, 1
        if op == "sum":
            terms = [product((c, c), self._range_of_product(atoms)) for atoms, c in expression.args]
            ends: Range = sum(low for low, _ in terms), sum(high for _, high in terms)
            may_be_remainder = len(terms) > 1 and any(atom.op == "floordiv" for atom in expression.operands)
            if may_be_remainder or magnitude(ends) > LARGEST:  # its terms may cancel
                ends = _within(ends, self._facts.bounds(expression))
        elif op == "symbol":
            ends = self._facts.declared.get(expression, ANY)
        else:
            ends = self._image(expression, list(map(self.range_of, expression.args)))
        if expression.kind is int and op not in _MAY_OVERFLOW:
            ends = _within(ends, (-LARGEST - 1, LARGEST))
        return _within(ends, self._limits.get(expression, ANY))

    def _image(self, expression: Expr, ranges: Sequence[Range]) -> Range:
        """A divisor that is an int is at least 1, or Python raises."""
        ends, op = image(expression.op, ranges), expression.op
        divisor = expression.args[-1]
        is_whole = ex.kind_of(divisor) is int or (isinstance(divisor, Expr) and divisor.op == "float")
        if op in ("floordiv", "truediv", "mod") and is_whole:
            most = magnitude(ranges[op == "mod"])
            return _within(ends, (-most, most))
        if op == "fmod":  # or NaN, of which Python makes no int
            return -magnitude(ranges[1]), magnitude(ranges[1])
        if op in ("and_", "or_", "xor") and (natural := [high for low, high in ranges if low >= 0]):
            return (0, min(natural)) if op == "and_" else (0, 2 * max(natural)) if len(natural) == 2 else ANY
        return ends

    def _range_of_product(self, atoms: Monomial) -> Range:
        ends = product(*map(self.range_of, atoms))
        if len(atoms) > 1 and magnitude(ends) > MOST_ELEMENTS:
            counts = collections.Counter(atoms)
            if any(counts <= factors for shape in self._shapes for factors in _factors_of(shape)):
                return _within(ends, (-MOST_ELEMENTS, MOST_ELEMENTS))
        return ends


def _terms_as_floats(total: Expr) -> Iterable[Number]:
    return (functools.reduce(ex.multiply, map(ex.to_float, atoms), float(c)) for atoms, c in total.args)


def _factors_of(shape: Sequence[Size]) -> Iterable[collections.Counter[Expr]]:
    return map(collections.Counter, ex.terms_of(ex.product(shape)))


def _within(ends: Range, limits: Range) -> Range:
    low, high = ends
    return low if low > limits[0] else limits[0], high if high < limits[1] else limits[1]
