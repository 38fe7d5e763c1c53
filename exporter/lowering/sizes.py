"""The program's dynamic numbers, such as `x.shape[0] // 2`, as values in the graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import Symbols
from exporter.program.tensors import Variable
from onnx_ops.core import BOOL, DOUBLE, INT64, Complex, Tensor, Unsupported, Value, constant, largest, op, smallest
from onnx_ops.core.dtypes import DType
from onnx_ops.core.recorder import Recorder
from onnx_ops.core.values import Scalar

_DTYPES = {bool: BOOL, int: INT64, float: DOUBLE}


def dtype_of_number(number: ex.Number) -> DType:
    return _DTYPES[ex.kind_of(number)]


def _as(number: Scalar, dtype: DType) -> Value:
    value = constant(number, dtype)
    return value if value.is_number else op.Identity(value).as_number()


def _unary(name: str, dtype: DType = DOUBLE) -> Callable[[Scalar], Value]:
    return lambda number: getattr(op, name)(constant(number, DOUBLE)).to(dtype).as_number()


def _equal(first: Scalar, second: Scalar) -> Value:
    dtype = _common(first, second)
    return op.Equal(constant(first, dtype), constant(second, dtype)).as_number()


def _common(*numbers: Scalar) -> DType:
    return DOUBLE if any(getattr(n, "dtype", type(n)) in (DOUBLE, float) for n in numbers) else INT64


def _choose(condition: Value, first: Scalar, second: Scalar) -> Value:
    dtype = _common(first, second)
    return op.Where(condition, constant(first, dtype), constant(second, dtype)).as_number()


def _power(base: Scalar, exponent: Scalar) -> Value:
    return op.Pow(constant(base, DOUBLE), constant(exponent, DOUBLE)).as_number()


def _logarithm(base: float, number: Value) -> Value:
    """Exact at powers of the base, where a floor or a ceiling often follows."""
    estimate = _unary("Log")(number) / math.log(base)
    nearest = _unary("Round")(estimate)
    return _choose(_equal(_power(base, nearest), number), nearest, estimate)


def _remainder(dividend: Scalar, divisor: Scalar) -> Scalar:
    return dividend % divisor if _common(dividend, divisor) == INT64 else dividend - dividend // divisor * divisor


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ex.FUNCTIONS,  # those of Python's operators work on values as they are
    **{name: _unary(name.capitalize()) for name in ex.MATH if name not in ("log2", "log10")},
    "log2": functools.partial(_logarithm, 2.0),
    "log10": functools.partial(_logarithm, 10.0),
    "zero": lambda number: _equal(number, 0),
    "eq": _equal,
    "not": operator.invert,
    "and": lambda *conditions: functools.reduce(operator.and_, conditions),
    "where": _choose,
    "broadcast": lambda *sizes: functools.reduce(lambda size, other: _choose(_equal(size, 1), other, size), sizes),
    "max": largest,
    "min": smallest,
    "mod": _remainder,
    "pow": lambda base, exponent: _unary("Round", INT64)(_power(base, exponent)),
    "float_pow": _power,
    "float": lambda number: _as(number.to(DOUBLE), DOUBLE),
    "trunc": lambda number: _as(number.to(INT64), INT64),
    "floor": _unary("Floor", INT64),
    "ceil": _unary("Ceil", INT64),
    "round": _unary("Round", INT64),
    "round_digits": lambda number, digits: _unary("Round")(number * 10.0**digits) / 10.0**digits,
}


class Sizes:
    """Knows where each symbol can be read, and computes the rest from those."""

    def __init__(self, recorder: Recorder, symbols: Symbols) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._readers: collections.ChainMap[Expr, Callable[[], Value]] = collections.ChainMap()

    def number(self, number: object) -> Any:
        """A value for an expression; anything else as it is."""
        if not isinstance(number, Expr):
            return number
        memo, pending = self._recorder.memo, [number]
        while number not in memo:  # chains of expressions are too deep to recurse
            expression = pending[-1]
            operands = () if expression in self._readers else expression.operands
            if missing := [operand for operand in operands if operand not in memo]:
                pending += missing
            elif pending.pop() not in memo:
                memo[expression] = self._labelled(expression)
        return memo[number]

    def is_known(self, number: Expr) -> bool:
        return all(symbol in self._readers for symbol in number.symbols)

    def learn_shape(self, tensor: Tensor, variable: Variable) -> None:
        """Note the sizes that this tensor is the first to tell."""
        value = tensor.real if isinstance(tensor, Complex) else tensor
        for axis, size in enumerate(variable.shape):
            if isinstance(size, Expr) and not self.is_known(size):
                self._learn(size, functools.partial(value.size, axis))
                self._recorder.size_sources.setdefault(str(self._symbols.label(size)), (value, axis))

    def learn_number(self, value: Value, number: Expr) -> None:
        self._learn(number, lambda: value)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A block's symbols mean nothing outside it."""
        recorder = self._recorder
        outer = self._readers, dict(recorder.size_sources)
        self._readers = self._readers.new_child()
        try:
            yield
        finally:
            self._readers, recorder.size_sources = outer

    def _learn(self, expression: Expr, read: Callable[[], Any]) -> None:
        unknown = [symbol for symbol in expression.symbols if symbol not in self._readers]
        self._readers.setdefault(expression, read)
        if len(unknown) == 1 and expression.op == "sum" and (factor := ex.terms_of(expression).get((unknown[0],))):
            rest = expression - factor * unknown[0]
            if unknown[0] not in ex.symbols_in([rest]):
                self._readers[unknown[0]] = lambda: (read() - self.number(rest)) // factor

    def _labelled(self, expression: Expr) -> Value:
        if expression.kind is not int:
            return self._computed(expression)
        label, memo = str(self._symbols.label(expression)), self._recorder.memo
        if label not in memo:  # where the op library has read it from a tensor's shape
            memo[label] = result = self._computed(expression)
            result.symbol = result.symbol or label
        return memo[label]

    def _computed(self, expression: Expr) -> Value:
        if expression in self._readers:
            return self._readers[expression]()
        if expression.op == "symbol":
            raise Unsupported(f"the size {self._symbols.label(expression)} cannot be read from any tensor")
        if expression.op == "sum":
            return functools.reduce(
                operator.add, (math.prod(map(self.number, atoms)) * c for atoms, c in expression.args)
            )
        operands = list(map(self.number, expression.args))
        if expression.op == "floordiv" and expression.kind is int and self._is_never_negative(*expression.args):
            return op.Div(*operands).as_number()
        return _FUNCTIONS[expression.op](*operands)

    def _is_never_negative(self, *numbers: ex.Size) -> bool:
        """By the declared ranges alone, since a guard computes with sizes at which the other facts fail."""
        facts = self._symbols.declared_facts
        return all(facts.least(number, 1) >= 0 for number in numbers)
