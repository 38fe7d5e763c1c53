"""The functions on dynamic numbers. Tracing, lowering, printing and reading conditions back all go by this table."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
ROUNDINGS = ("floor", "ceil", "trunc", "round")
_MOST_BITS = 1 << 12


class Function(NamedTuple):
    compute: Callable[..., Any]  # on plain numbers, as Python does
    kind: type | None = None  # of the result; without one, that of the widest operand
    sign: str = ""  # of an operator


def _power(base: int, exponent: int) -> int:
    """Python would spend hours on a tower of powers."""
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MOST_BITS:
        raise OverflowError
    return base**exponent


FUNCTIONS: dict[str, Function] = {
    "zero": Function(lambda number: number == 0, bool),
    "nonnegative": Function(lambda number: number >= 0, bool),
    "not": Function(operator.not_, bool),
    "and": Function(lambda *conditions: all(conditions), bool),
    "where": Function(lambda condition, first, second: first if condition else second),
    "broadcast": Function(lambda *sizes: next((size for size in sizes if size != 1), 1)),
    "add": Function(operator.add, sign="+"),
    "sub": Function(operator.sub, sign="-"),
    "mul": Function(operator.mul, sign="*"),
    "truediv": Function(operator.truediv, float, "/"),
    "floordiv": Function(operator.floordiv, sign="//"),
    "mod": Function(operator.mod, sign="%"),
    "eq": Function(operator.eq, bool, "=="),
    "lt": Function(operator.lt, bool, "<"),
    "le": Function(operator.le, bool, "<="),
    "pow": Function(_power),  # of ints
    "float_pow": Function(math.pow, float),
    "float": Function(float, float),
    "round": Function(round, int),
    "round_digits": Function(round, float),
    **{function.__name__: Function(function) for function in (max, min, abs)},
    **{function.__name__: Function(function) for function in (operator.and_, operator.or_, operator.xor)},
    **{function.__name__: Function(function, int) for function in (math.floor, math.ceil, math.trunc)},
    **{name: Function(getattr(math, name), float) for name in (*MATH, "fmod", "atan2")},
}
