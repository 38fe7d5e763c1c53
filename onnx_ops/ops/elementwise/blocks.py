"""The pieces that elementwise formulas are made of."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from onnx_ops.core import BOOL, DOUBLE, INT64, Complex, DType, Scalar, Value, op, partwise
from onnx_ops.core.arguments import map_leaves

Result = TypeVar("Result")


def piecewise(*cases: tuple[Value, Scalar], otherwise: Scalar) -> Value:
    """The value of the first case whose condition holds.

    ONNX Runtime's Where keeps the sign of a zero only in its last input, so -0.0 belongs in `otherwise`.
    """
    for condition, value in reversed(cases):
        otherwise = op.Where(condition, value, otherwise)
    return otherwise  # type: ignore[return-value]


def known_number(value: Value) -> Any:
    """The Python number that a 0-d constant holds, else None."""
    return None if value.known is None or value.rank else value.known.item()


def is_unsigned(dtype: DType) -> bool:
    return dtype == BOOL or not dtype.is_signed()


def anywhere(condition: Value) -> Value:
    """Whether a condition holds for any element."""
    return op.ReduceSum(condition.to(INT64), keepdims=0) > 0


def signbit(x: Value) -> Value:
    """Only the reciprocal tells -0.0 from 0.0. Nothing tells the sign of a NaN."""
    return x + op.Reciprocal(x) < 0 if x.dtype.is_floating_point() else x < 0


def with_sign_of(source: Value, magnitude: Value) -> Value:
    return magnitude * (1 - signbit(source).to(magnitude.dtype) * 2)


def in_float64(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compute in float64, and round to the precision of the first tensor."""

    def convert(dtype: DType, leaf: object) -> object:
        is_inexact = isinstance(leaf, Complex) or (isinstance(leaf, Value) and leaf.dtype.is_floating_point())
        return partwise(Value.to, leaf, dtype) if is_inexact else leaf

    @functools.wraps(function)
    def rounded(*args: object, **kwargs: object) -> Result:
        first = next(arg for arg in args if isinstance(arg, (Value, Complex)))
        result = function(*map_leaves(functools.partial(convert, DOUBLE), args), **kwargs)
        return map_leaves(functools.partial(convert, getattr(first, "real", first).dtype), result)

    return rounded


def unless_float64(native: Callable[[Value], Value]) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    """Use this ONNX op, and the decorated formula only for float64, for which ONNX Runtime has no kernel."""

    def decorate(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
        return functools.wraps(formula)(lambda x: formula(x) if x.dtype == DOUBLE else native(x))

    return decorate
