"""The program's dynamic numbers, such as `x.shape[0] // 2`, as values in the graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from exporter.lowering.numbers import LOWERINGS, choose, divided, wrapped
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Number
from exporter.program.intervals import magnitude
from exporter.program.overflow import LARGEST, TAKING_ANY_INT, Overflow
from exporter.program.statements import Block, variables_in
from exporter.program.symbols import Symbols
from exporter.program.tensors import Variable
from onnx_ops.core import BOOL, DOUBLE, INT64, Complex, Tensor, Unsupported, Value, op
from onnx_ops.core.dtypes import DType
from onnx_ops.core.recorder import Recorder
from onnx_ops.core.values import Scalar

_DTYPES = {bool: BOOL, int: INT64, float: DOUBLE}


def dtype_of_number(number: ex.Number) -> DType:
    return _DTYPES[ex.kind_of(number)]


class Sizes:
    """Knows where each symbol can be read, and computes the rest from those."""

    guard_overflow: Callable[[Expr], None]

    def __init__(self, recorder: Recorder, symbols: Symbols) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._readers: collections.ChainMap[Expr, Callable[[], Value]] = collections.ChainMap()
        self.overflow = Overflow(symbols.declared_facts)

    def number(self, number: object) -> Any:
        """A value for an expression; anything else as it is."""
        if not isinstance(number, Expr):
            return number
        if number not in self._readers and (is_exact := self.overflow.is_exact(number)) is not True:
            if not isinstance(is_exact, Expr):
                raise Unsupported("it computes with an int beyond 64 bits")
            if (key := (Overflow, is_exact)) not in self._recorder.memo:
                self._recorder.memo[key] = self.unchecked(is_exact)
                self.guard_overflow(is_exact)
        return self.unchecked(number)

    def unchecked(self, number: Number) -> Any:
        """With an int modulo 2**64."""
        if not isinstance(number, Expr):
            return wrapped(number) if type(number) is int else number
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
        self.overflow.note_shapes([variable.shape])
        for axis, size in enumerate(variable.shape):
            if isinstance(size, Expr) and not self.is_known(size):
                self._learn(size, functools.partial(value.size, axis))
                self._recorder.size_sources.setdefault(str(self._symbols.label(size)), (value, axis))

    def expect_tensors(self, block: Block) -> None:
        """Their sizes are known to fit, even before the ops that make them."""
        results = variables_in([getattr(statement, "results", ()) for statement in block.statements])
        self.overflow.note_shapes(variable.shape for variable in results)

    def learn_number(self, value: Value, number: Expr) -> None:
        self._learn(number, lambda: value)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A block's symbols mean nothing outside it."""
        recorder = self._recorder
        outer = self._readers, dict(recorder.size_sources), self.overflow
        self._readers = self._readers.new_child()
        self.overflow = Overflow(self._symbols.declared_facts, self.overflow)
        try:
            yield
        finally:
            self._readers, recorder.size_sources, self.overflow = outer

    def _learn(self, expression: Expr, read: Callable[[], Any]) -> None:
        unknown = [symbol for symbol in expression.symbols if symbol not in self._readers]
        self._readers.setdefault(expression, read)
        if len(unknown) == 1 and expression.op == "sum" and (factor := ex.terms_of(expression).get((unknown[0],))):
            rest = expression - factor * unknown[0]
            if unknown[0] not in ex.symbols_in([rest]):
                self._readers[unknown[0]] = lambda: (read() - self.unchecked(rest)) // factor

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
            terms: Iterator[Any] = (math.prod(map(self.unchecked, atoms)) * wrapped(c) for atoms, c in expression.args)
            return functools.reduce(operator.add, terms)
        name, args = expression.op, expression.args
        if name in ("floordiv", "mod") and expression.kind is int:
            return self._divided(name, *args)
        read = self.unchecked
        if name in TAKING_ANY_INT:
            read = self._as_float if name in ("float", "truediv") else self._saturated
        return LOWERINGS[name](*map(read, args))

    def _divided(self, name: str, dividend: ex.Size, divisor: ex.Size) -> Value:
        """In as few nodes as the operands' ranges allow."""
        top, bottom = self.unchecked(dividend), self.unchecked(divisor)
        low, high = self.overflow.range_of(divisor)
        is_positive = low > 0 and not self.overflow.may_overflow(divisor)
        if self._is_never_negative(dividend, divisor) and not self.overflow.may_overflow(divisor):
            bottom = bottom if is_positive else LOWERINGS["max"](bottom, 1)
            return op.Div(top, bottom).as_number() if name == "floordiv" else LOWERINGS[name](top, bottom)
        is_plain = (is_positive or high < -1) and not isinstance(divisor, Expr)
        if is_plain and magnitude(self.overflow.range_of(dividend)) + magnitude((low, high)) < LARGEST:
            return LOWERINGS[name](top, bottom)
        quotient, remainder = divided(top, bottom)
        return quotient if name == "floordiv" else remainder

    def _saturated(self, number: Number) -> Scalar:
        if not self.overflow.may_overflow(number):
            return self.unchecked(number)
        if not isinstance(number, Expr):
            return LARGEST if number > 0 else -LARGEST
        nearest = choose(self.unchecked(self.overflow.estimate(number)) > 0.0, LARGEST, -LARGEST)
        return choose(self.unchecked(self.overflow.fits(number)), self.unchecked(number), nearest)

    def _as_float(self, number: Number) -> Scalar:
        if not self.overflow.may_overflow(number):
            return self.unchecked(number)
        if not isinstance(number, Expr):
            return float(number)
        exact, estimate = LOWERINGS["float"](self.unchecked(number)), self.unchecked(self.overflow.estimate(number))
        return choose(self.unchecked(self.overflow.fits(number)), exact, estimate)

    def _is_never_negative(self, *numbers: ex.Size) -> bool:
        """By the declared ranges alone, since a guard computes with sizes at which the other facts fail."""
        facts = self._symbols.declared_facts
        return all(facts.least(number, 1) >= 0 for number in numbers)
