"""Each function on dynamic numbers in ONNX, with Python's result.

None of them stops a run: a number may be computed on a path where Python skips it. Guards stand for its errors.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from exporter.program.functions import FUNCTIONS
from onnx_ops.core import DOUBLE, INT64, Unsupported, Value, constant, largest, op, smallest
from onnx_ops.core.dtypes import DType
from onnx_ops.core.values import Scalar
from onnx_ops.ops.elementwise import trigonometry

_EXACT_POWERS_OF_TEN = 22
_HIGHEST_EXPONENT = 63


def wrapped(number: int) -> int:
    """Modulo 2**64."""
    return (number + 2**63) % 2**64 - 2**63


def choose(condition: Value, first: Scalar, second: Scalar) -> Value:
    dtype = _common(first, second)
    return op.Where(condition, constant(first, dtype), constant(second, dtype)).as_number()


def divided(dividend: Scalar, divisor: Scalar) -> tuple[Value, Value]:
    """`divmod` of any ints. ONNX Runtime raises on a divisor of 0, and -2**63 divided by -1 ends the process."""
    top, bottom = _as(dividend, INT64), _as(divisor, INT64)
    is_unit = (bottom >= -1) & (bottom <= 1)
    safe = choose(is_unit, 1, bottom)
    truncated, remainder = op.Div(top, safe).as_number(), top % safe
    floored = choose(_equal(truncated * safe + remainder, top), truncated, truncated - 1)
    return choose(is_unit, top * bottom, floored), remainder


def _as(number: Scalar, dtype: DType) -> Value:
    value = number.to(dtype) if isinstance(number, Value) else constant(number, dtype)
    return value if value.is_number else op.Identity(value).as_number()


def _unary(name: str, dtype: DType = DOUBLE) -> Callable[[Scalar], Value]:
    return lambda number: getattr(op, name)(constant(number, DOUBLE)).to(dtype).as_number()


def _in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    """For one that ONNX Runtime has only in float32."""
    return lambda *numbers: function(*(op.Identity(constant(n, DOUBLE)) for n in numbers)).as_number()


def _add(first: Scalar, second: Scalar) -> Scalar:
    """Optimizers drop the addition of a zero, which takes the sign off -0.0."""
    for number, other in ((first, second), (second, first)):
        if not isinstance(other, Value) and repr(other) in ("0", "0.0"):
            return choose(_equal(number, 0.0), 0.0, _as(number, DOUBLE))
    return first + second


def _equal(first: Scalar, second: Scalar) -> Value:
    dtype = _common(first, second)
    return op.Equal(constant(first, dtype), constant(second, dtype)).as_number()


def _common(*numbers: Scalar) -> DType:
    return DOUBLE if any(getattr(n, "dtype", type(n)) in (DOUBLE, float) for n in numbers) else INT64


def _float_power(base: Scalar, exponent: Scalar) -> Value:
    return op.Pow(constant(base, DOUBLE), constant(exponent, DOUBLE)).as_number()


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    """ONNX Runtime's Pow goes through floats, which hold 53 bits."""
    if isinstance(exponent, Value):  # beyond the highest, only 0, 1 and -1 have powers that fit
        exponent = smallest(largest(exponent, 0), _HIGHEST_EXPONENT - 1 + exponent % 2)
    if isinstance(base, int):
        powers = [wrapped(base**count) for count in range(_HIGHEST_EXPONENT + 1)]
        return op.Gather(constant(powers, INT64), exponent).as_number()
    result: Scalar = 1
    for bit in range((_HIGHEST_EXPONENT if isinstance(exponent, Value) else int(exponent)).bit_length()):
        is_set = exponent // 2**bit % 2
        result = result * (choose(_equal(is_set, 1), base, 1) if isinstance(is_set, Value) else base if is_set else 1)
        base = base * base
    return result


def _logarithm(base: float, number: Value) -> Value:
    """Exact at powers of the base, where a floor or a ceiling often follows."""
    estimate = _unary("Log")(number) / math.log(base)
    nearest = _unary("Round")(estimate)
    return choose(_equal(_float_power(base, nearest), number), nearest, estimate)


def _fmod(dividend: Scalar, divisor: Scalar) -> Value:
    return op.Mod(constant(dividend, DOUBLE), constant(divisor, DOUBLE), fmod=1).as_number()


def _has_other_sign(remainder: Value, divisor: Scalar) -> Value:
    return remainder * choose(_as(divisor, DOUBLE) < 0.0, -1.0, 1.0) < 0.0


def _remainder(dividend: Scalar, divisor: Scalar) -> Scalar:
    if _common(dividend, divisor) == INT64:
        return dividend % divisor
    remainder = _fmod(dividend, divisor)
    return choose(_has_other_sign(remainder, divisor), remainder + divisor, remainder)


def _floor_divide(dividend: Scalar, divisor: Scalar) -> Scalar:
    """`1.0 // 0.02` is 49, though `1.0 / 0.02` rounds to 50."""
    if _common(dividend, divisor) == INT64:
        return dividend // divisor
    remainder = _fmod(dividend, divisor)
    return _unary("Round")((dividend - remainder) / divisor) - choose(_has_other_sign(remainder, divisor), 1.0, 0.0)


def _halves(number: Any) -> tuple[Any, Any]:
    """Two floats of 26 bits each that add up to it, so that their products are exact (Veltkamp)."""
    scaled = number * (2.0**27 + 1)
    high = scaled - (scaled - number)
    return high, number - high


def _error_of_product(first: Value, second: float, rounded: Value) -> Value:
    (a, b), (c, d) = _halves(first), _halves(second)
    return a * c - rounded + a * d + b * c + b * d


def _round_digits(number: Value, digits: object) -> Value:
    """Scaling may round a number onto a tie, as with `0.15 * 10`. What it lost then decides."""
    if not isinstance(digits, int) or abs(digits) > _EXACT_POWERS_OF_TEN:
        raise Unsupported(f"round() of a dynamic float needs a fixed number of digits, {_EXACT_POWERS_OF_TEN} at most")
    scale = 10.0 ** abs(digits)
    if digits >= 0:
        scaled = number * scale
        lost = _error_of_product(number, scale, scaled)
    else:
        scaled = number / scale
        lost = number - (again := scaled * scale) - _error_of_product(scaled, scale, again)
    below = _unary("Floor")(scaled)
    is_false_tie = _equal(scaled - below, 0.5) & ~_equal(lost, 0.0)
    whole = choose(is_false_tie, choose(lost > 0.0, below + 1.0, below), _unary("Round")(scaled))
    return choose(abs(scaled) < 2.0**53, whole / scale if digits >= 0 else whole * scale, number)


def _bitwise(function: Callable[[Value, Value], Value]) -> Callable[[Scalar, Scalar], Value]:
    return lambda first, second: function(_as(first, INT64), _as(second, INT64))


LOWERINGS: dict[str, Callable[..., Any]] = {
    # Python's operators work on values as they are.
    **{name: FUNCTIONS[name].compute for name in ("sub", "mul", "truediv", "lt", "le", "abs", "nonnegative")},
    **{name: _bitwise(FUNCTIONS[name].compute) for name in ("and_", "or_", "xor")},
    **{name: _unary(name.capitalize()) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{
        name: _in_float64(getattr(trigonometry, name))
        for name in ("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh")
    },
    "log2": functools.partial(_logarithm, 2.0),
    "log10": functools.partial(_logarithm, 10.0),
    "add": _add,
    "zero": lambda number: _equal(number, 0),
    "eq": _equal,
    "not": operator.invert,
    "and": lambda *conditions: functools.reduce(operator.and_, conditions),
    "where": choose,
    "broadcast": lambda *sizes: functools.reduce(lambda size, other: choose(_equal(size, 1), other, size), sizes),
    "max": largest,
    "min": smallest,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "float_pow": _float_power,
    "float": functools.partial(_as, dtype=DOUBLE),
    "trunc": functools.partial(_as, dtype=INT64),
    "floor": _unary("Floor", INT64),
    "ceil": _unary("Ceil", INT64),
    "round": _unary("Round", INT64),
    "round_digits": _round_digits,
}
