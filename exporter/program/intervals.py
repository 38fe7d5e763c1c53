"""The range of a function's result, from those of its operands. A float with an infinite end may also be NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from exporter.program.functions import FUNCTIONS, ROUNDINGS

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)


def product(*ranges: Range) -> Range:
    low: float = 1
    high: float = 1
    for ends in ranges:
        corners = [a * b if a and b else 0 for a in (low, high) for b in ends]
        low, high = min(corners), max(corners)
    return low, high


def magnitude(ends: Range) -> float:
    return max(-ends[0], ends[1])


def hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def image(op: str, ranges: Sequence[Range]) -> Range:
    """Wherever Python does not raise."""
    ranges = ranges[op == "where" :]
    lows, highs = zip(*ranges, strict=True)
    low, high = ranges[0]
    if any(end != end for end in (*lows, *highs)):
        return ANY
    match op:
        case "max" | "min":
            return FUNCTIONS[op].compute(lows), FUNCTIONS[op].compute(highs)
        case "where" | "broadcast" | "float":
            return hull(ranges)
        case _ if op in ROUNDINGS:
            return _at(math.floor, low), _at(math.ceil, high)
        case "add":
            return sum(lows), sum(highs)
        case "sub":
            return low - highs[1], high - lows[1]
        case "mul":
            return product(*ranges)
        case "floordiv" if lows[1] == highs[1] and 0 < lows[1] < math.inf:
            return _at(lambda end: end // lows[1], low), _at(lambda end: end // lows[1], high)
        case "truediv" if lows[1] > 0 and max(map(magnitude, ranges)) < math.inf:
            quotients = [top / bottom for top in ranges[0] for bottom in ranges[1]]
            return min(quotients), max(quotients)
        case "pow" | "float_pow" if low >= 0 <= lows[1]:
            return int(low >= 1), _at(lambda base: math.pow(base, highs[1]) * (1 + 1e-9), max(high, 1))
        case "floordiv" | "truediv" if min(lows) >= 0:
            return 0, math.inf
        case "pow" | "float_pow" if low >= 0:
            return 0, math.inf
        case "mod" if lows[1] >= 0:
            return 0, highs[1]
        case "abs":
            return max(low, -high, 0), magnitude(ranges[0])
        case "sqrt" | "exp":
            return _at(FUNCTIONS[op].compute, max(low, 0 if op == "sqrt" else -1e3)), _at(FUNCTIONS[op].compute, high)
        case "log" | "log2" | "log10" if high > 0:
            return _at(FUNCTIONS[op].compute, low) if low > 0 else -1075, _at(FUNCTIONS[op].compute, high)
        case "sin" | "cos" | "tanh" if magnitude(ranges[0]) < math.inf:
            return -1, 1
    return ANY


def _at(rising: Callable[[float], float], end: float) -> float:
    try:
        return end if abs(end) == math.inf else rising(end)
    except (OverflowError, ValueError):
        return math.inf
