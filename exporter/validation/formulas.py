"""Evaluate the formulas over axis names that a file holds. A file is not trusted, so nothing reaches `eval`."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

_LONGEST = 2000  # characters
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # overflows at once, where an integer power would fill the memory
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda *terms: all(terms),
    ast.Or: lambda *terms: any(terms),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "ceiling": math.ceil,
    "floor": math.floor,
    "max": max,
    "min": min,
    "mod": operator.mod,
    "trunc": math.trunc,
}


def evaluate(formula: str, sizes: Mapping[str, int]) -> Any:
    """The formula's value at these sizes, or None if it has none."""
    if formula in sizes:
        return sizes[formula]
    try:
        return _value_of(_parse(formula), sizes)
    except (KeyError, ArithmeticError, TypeError, ValueError, RecursionError):
        return None


def names_in(formula: str) -> list[str]:
    names = (node.id for node in ast.walk(_parse(formula)) if isinstance(node, ast.Name))
    return [name for name in dict.fromkeys(names) if name.lower() not in _FUNCTIONS]


def numbers_in(formula: str) -> list[int]:
    constants = (node.value for node in ast.walk(_parse(formula)) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, int)]


@functools.lru_cache(maxsize=1024)
def _parse(formula: str) -> ast.expr:
    try:
        return ast.parse(formula if len(formula) <= _LONGEST else "", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Constant(None)


def _value_of(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    def apply(function: Callable[..., Any], *operands: ast.expr) -> Any:
        return function(*(_value_of(operand, sizes) for operand in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(sign, operand):
            return apply(_OPERATORS[type(sign)], operand)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return apply(_OPERATORS[type(sign)], left, right)
        case ast.BoolOp(sign, terms):
            return apply(_OPERATORS[type(sign)], *terms)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return apply(_FUNCTIONS[name.lower()], *operands)
    raise ValueError("not a formula")
