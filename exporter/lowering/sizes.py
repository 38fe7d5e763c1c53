"""The program's dynamic numbers, such as `x.shape[0] // 2`, as values in the graph."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from exporter.capture.symbols import SYMBOLIC, Symbols, expression_of
from exporter.torch_internals import example_sizes
from onnx_ops.core import BOOL, DOUBLE, INT64, Complex, Tensor, Unsupported, Value, constant, largest, op, smallest
from onnx_ops.core.recorder import Recorder


def _unary(name: str, dtype: Any = DOUBLE) -> Callable[[Any], Value]:
    return lambda number: getattr(op, name)(constant(number, DOUBLE)).to(dtype).as_number()


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *numbers: functools.reduce(function, numbers)


def _equal(first: Any, second: Any) -> Value:
    return (first <= second) & (first >= second)


def _choose(condition: Value, first: Any, second: Any) -> Value:
    dtype = DOUBLE if any(getattr(n, "dtype", type(n)) in (DOUBLE, float) for n in (first, second)) else INT64
    return op.Where(condition, constant(first, dtype), constant(second, dtype)).as_number()


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and 0 < exponent <= 8:
        return functools.reduce(operator.mul, [base] * exponent)
    return op.Pow(constant(base, DOUBLE), constant(exponent, DOUBLE)).as_number()


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "And": _chained(operator.and_),
    "Or": _chained(operator.or_),
    "Not": operator.invert,
    "Abs": abs,
    "Max": largest,
    "Min": smallest,
    "Identity": lambda number: number,
    "Where": _choose,
    "Equality": _equal,
    "Unequality": lambda first, second: ~_equal(first, second),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
    "PowByNatural": lambda base, exponent: _unary("Round", INT64)(_power(base, exponent)),
    "ToFloat": lambda number: constant(number, DOUBLE).as_number(),
    "TruncToInt": lambda number: constant(number, INT64).as_number(),
    "TruncToFloat": lambda number: constant(number, INT64).to(DOUBLE).as_number(),
    "RoundToInt": _unary("Round", INT64),
    "RoundDecimal": lambda number, digits: _unary("Round")(number * 10.0**digits) / 10.0**digits,
    "OpaqueUnaryFn_log2": lambda number: _log2(number),
    **{f"OpaqueUnaryFn_{name.lower()}": _unary(name) for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
    **dict.fromkeys(("Pow", "FloatPow"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloorToInt", "floor"), _unary("Floor", INT64)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _unary("Ceil", INT64)),
}


def _log2(number: Value) -> Value:
    """Exact at powers of two, where a floor or a ceiling often follows."""
    estimate = _unary("Log")(number) / 0.6931471805599453
    nearest = _unary("Round")(estimate)
    return _choose(_equal(_power(2.0, nearest), number), nearest, estimate)


class Sizes:
    """Knows where each symbol can be read, and computes the rest from those."""

    def __init__(self, recorder: Recorder, symbols: Symbols) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._readers: dict[Any, Callable[[], Value]] = {}

    def number(self, number: Any) -> Any:
        """A Python number if it is fixed, else a value."""
        if not isinstance(number, SYMBOLIC):
            return number
        result = self._evaluate(number.node.expr)
        if isinstance(number, torch.SymFloat):
            return result.to(DOUBLE).as_number() if isinstance(result, Value) else float(result)
        return result

    def is_known(self, number: Any) -> bool:
        examples = example_sizes(self._symbols.shape_env)
        return all(symbol in self._readers or symbol in examples for symbol in expression_of(number).free_symbols)

    def learn_shape(self, tensor: Tensor, fake: torch.Tensor) -> None:
        """Note the symbols that this tensor's sizes are the first to tell."""
        value = tensor.real if isinstance(tensor, Complex) else tensor
        for axis, size in enumerate(fake.shape):
            if not isinstance(size, int) and not size.node.expr.free_symbols <= self._readers.keys():
                self._learn(size.node.expr, functools.partial(value.size, axis))
                self._recorder.size_sources.setdefault(str(value.dims[axis]), (value, axis))

    def learn_number(self, value: Value, number: Any) -> None:
        expression = expression_of(number)
        if expression.is_Equality:  # a bool is traced as `u0 == 1`
            self._learn(expression.lhs, lambda: value.to(INT64).as_number())
        else:
            self._learn(expression, lambda: value)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A body's symbols mean nothing outside it, and other things the next time that it is lowered."""
        recorder = self._recorder
        outer = dict(self._readers), dict(recorder.size_sources), recorder.memo
        recorder.memo = recorder.memo.new_child()
        try:
            yield
        finally:
            self._readers, recorder.size_sources, recorder.memo = outer

    def _learn(self, expression: Any, read: Callable[[], Any]) -> None:
        unknown = expression.free_symbols - self._readers.keys()
        self._readers.setdefault(expression, read)
        if len(unknown) == 1 and not expression.is_Symbol:
            (symbol,) = unknown
            factor = expression.expand().coeff(symbol)
            rest = (expression - factor * symbol).expand()
            if factor.is_Integer and factor != 0 and symbol not in rest.free_symbols:
                self._readers[symbol] = lambda: (read() - self._evaluate(rest)) // int(factor)

    def _evaluate(self, expression: Any) -> Any:
        if expression.is_number or isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return int(expression) if expression.is_Integer else (float if expression.is_number else bool)(expression)
        label, memo = self._symbols.label_of(expression), self._recorder.memo
        if label not in memo:
            result = self._compute(expression)
            if not isinstance(result, Value):
                return result
            if result.symbol is None and result.dtype == INT64:
                result.symbol = str(label)
            memo[label] = result
        return memo[label]

    def _compute(self, expression: Any) -> Any:
        if expression in self._readers:
            return self._readers[expression]()
        if expression.is_Symbol:
            examples = example_sizes(self._symbols.shape_env)
            if expression not in examples:
                raise Unsupported(f"the size {self._symbols.label_of(expression)} cannot be read from any tensor")
            return int(examples[expression])  # a stride or an offset of an example input
        if expression.is_Piecewise:
            *cases, (last, _) = expression.args
            choices = [(self._evaluate(condition), self._evaluate(result)) for result, condition in reversed(cases)]
            return functools.reduce(lambda other, case: _choose(case[0], case[1], other), choices, self._evaluate(last))
        if (expression.is_Add or expression.is_Mul) and all(s.is_integer for s in expression.free_symbols):
            numerator, denominator = expression.as_numer_denom()
            if denominator != 1 and numerator.is_integer and expression.is_integer:
                return self._evaluate(numerator) // self._evaluate(denominator)
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise Unsupported(f"the size expression {self._symbols.label_of(expression)} has no form in ONNX")
        return function(*map(self._evaluate, expression.args))


def dtype_of_number(number: Any) -> Any:
    if isinstance(number, (bool, torch.SymBool)):
        return BOOL
    return INT64 if isinstance(number, (int, torch.SymInt)) else DOUBLE
