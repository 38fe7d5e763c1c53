"""When Python's arithmetic raises, as conditions on dynamic numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator

from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.functions import ROUNDINGS
from exporter.program.intervals import ANY, Range, image, magnitude
from exporter.program.symbols import bounds

_LARGEST_OPERANDS = {"exp": 709.782712893384, "sinh": 710.4758600739439, "cosh": 710.4758600739439}
_INT64 = 2**63


def requirements(op: str, *operands: Number) -> Iterator[tuple[Condition, Exception]]:
    """Each condition without which Python raises or gives a complex number, with its error."""
    first, last, outside = operands[0], operands[-1], ValueError("math domain error")
    if op in ("truediv", "floordiv", "mod"):
        yield _is_not_zero(last), ZeroDivisionError("division by zero")
    elif op == "fmod":
        yield ex.both(_is_not_zero(last), ex.negate(_is_infinite(first))), outside
    elif op in ROUNDINGS and any(symbol.kind is float for symbol in ex.symbols_in(operands)):
        yield ex.equal(first, first), ValueError("cannot convert float NaN to integer")
        yield ex.negate(_is_infinite(first)), OverflowError("cannot convert float infinity to integer")
    elif op == "sqrt":
        yield ex.negate(_less(first, 0)), outside
    elif op in ("log", "log2", "log10"):
        yield ex.both(ex.negate(_less(first, 0)), _is_not_zero(first)), outside
    elif op in ("asin", "acos"):
        yield ex.negate(ex.either(_less(first, -1), _less(1, first))), outside
    elif op in ("sin", "cos", "tan"):
        yield ex.negate(_is_infinite(first)), outside
    elif op in _LARGEST_OPERANDS:
        is_large = _less(_LARGEST_OPERANDS[op], first if op == "exp" else ex.call("abs", first))
        yield ex.either(ex.negate(is_large), _is_infinite(first)), OverflowError("math range error")
    elif op == "float_pow":
        yield ex.either(_is_not_zero(first), ex.negate(_less(last, 0))), ZeroDivisionError("0.0 to a negative power")
        is_whole = ex.kind_of(_plain(last)) is int or ex.equal(ex.call("mod", last, 1.0), 0.0)
        yield ex.either(ex.negate(_less(first, 0)), is_whole), ValueError("a negative number to a fractional power")
        is_infinite = not _cannot_overflow(first, last) and _is_infinite(ex.call(op, first, last))
        yield ex.either(ex.negate(is_infinite), *map(_is_infinite, operands)), OverflowError("math range error")


def _cannot_overflow(base: Number, exponent: Number) -> bool:
    low, high = _range(exponent)
    if 0 <= low <= high <= 1 or (low >= 0 and magnitude(_range(base)) <= 1):
        return True
    return ex.kind_of(_plain(base)) is int and high <= 16


def _plain(number: Number) -> Number:
    return number.args[0] if isinstance(number, Expr) and number.op == "float" else number


def _is_not_zero(number: Number) -> Condition:
    while isinstance(number, Expr) and number.op in ("float", "sqrt", "abs"):
        number = number.args[0]
    low, high = _range(number)
    return low > 0 or high < 0 or ex.truth(number)


def _is_infinite(number: Number) -> Condition:
    return magnitude(_range(number)) == math.inf and ex.equal(ex.call("abs", number), math.inf)


def _less(first: Number, second: Number) -> Condition:
    return _range(first)[0] < _range(second)[1] and ex.less(_plain(first), _plain(second))


def _range(number: Number) -> Range:
    """An int beyond 64 bits is for lowering to notice."""
    if not isinstance(number, Expr):
        return number, number
    ranges: dict[Expr, Range] = {}

    def combine(expression: Expr) -> Range:
        if expression.kind is int:
            low, high = bounds(expression)
            return max(low, -_INT64), min(high, _INT64)
        if expression.kind is bool or expression.op == "symbol":
            return ANY
        return image(expression.op, [ranges[arg] if isinstance(arg, Expr) else (arg, arg) for arg in expression.args])

    return ex.fold(number, combine, ranges)
