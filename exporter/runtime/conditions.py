"""The expressions over axis names that a file stores. They are interpreted, since a file must never run code."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping

from exporter.interface.metadata import Assumption
from exporter.program.functions import FUNCTIONS

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that a tower of powers overflows at once
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: function.compute for name, function in FUNCTIONS.items()},
    "int": int,
    "isnan": math.isnan,
    "sym_float": float,
    "sym_max": max,
    "sym_min": min,
}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}
_NOT_AXES = {"and", "or", "not", "if", "else", *_CONSTANTS}


def evaluate(expression: str, sizes: Mapping[str, int]) -> float | None:
    """The value at these sizes, or None if the expression needs an axis or a function that is not known."""
    try:
        return sizes[expression] if expression in sizes else _value(_parse(expression), sizes)
    except (SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None


def names_in(expression: str) -> list[str]:
    """The axis names that an expression uses, in order."""
    names = re.findall(r"\b[^\W\d]\w*\b(?![.(])", expression)
    return [name for name in dict.fromkeys(names) if name not in _NOT_AXES]


def broken(assumptions: Iterable[Assumption], sizes: Mapping[str, int]) -> list[Assumption]:
    return [assumption for assumption in assumptions if evaluate(assumption.condition, sizes) is False]


@functools.lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return sizes[name] if name in sizes else _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.BoolOp(op=op, values=values):
            return (all if isinstance(op, ast.And) else any)(_value(value, sizes) for value in values)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _value(body if _value(test, sizes) else orelse, sizes)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
            return _FUNCTIONS[name](*(_value(argument, sizes) for argument in args))
    raise LookupError(node)
