"""The tensors that lowerings compute with: ONNX values with a dtype, a shape and Python's operators."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnxscript import evaluator
from onnxscript import opset23 as op

from onnx_ops.core.dtypes import BOOL, DOUBLE, FLOAT, DType, saturates
from onnx_ops.errors import Unsupported
from onnx_ops.kernels.floats import is_float8
from onnx_ops.kernels.inference import infer_shape

# ONNX Runtime's Cast gets numbers just past these wrong, and infinity right.
_MISROUNDED_FROM = {DType.FLOAT8E4M3FN: 480.0, DType.FLOAT8E5M2: 61440.0}


class Value(ir.Value):
    """A real tensor. Operators record nodes, with Python's meaning; `==` stays identity, so use `op.Equal`."""

    __slots__ = ("is_number", "symbol")

    def __init__(self, dtype: DType | None = None, shape: ir.Shape | None = None, **fields: Any) -> None:
        super().__init__(type=None if dtype is None else ir.TensorType(dtype), shape=shape, **fields)
        self.is_number = False  # a Python number in eager, such as a dynamic size: it adopts the dtype it meets
        self.symbol: str | None = None  # the dynamic size that this number equals

    dtype: DType

    @property
    def dims(self) -> tuple[int | ir.SymbolicDim, ...]:
        """What is known of the shape while exporting. Records nothing."""
        shape = infer_shape(self)
        if shape is None:
            raise Unsupported("the rank of an intermediate result is not known")
        return shape.dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def known(self) -> np.ndarray | None:
        """The elements, if this is a constant."""
        return None if self.const_value is None or self.is_graph_input() else self.const_value.numpy()

    def size(self, axis: int) -> Size:
        """The length of an axis: an int where it is static, else a number computed in the graph."""
        dim = self.dims[axis]
        return dim if isinstance(dim, int) else evaluator.default().size_of(self, axis % self.rank)

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def static_size(self, axis: int) -> int:
        dim = self.dims[axis]
        if not isinstance(dim, int):
            raise Unsupported(f"axis {axis} must have a static size")
        return dim

    def numel(self) -> Size:
        return volume(self.sizes())

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        if not is_float8(dtype) or saturates(dtype):
            return op.Cast(self, to=dtype).shaped_like(self)
        wide = self.to(FLOAT)
        if dtype in _MISROUNDED_FROM:
            wide = wide * op.Where(abs(wide) < _MISROUNDED_FROM[dtype], 1.0, math.inf).to(FLOAT)
        return op.Cast(wide, to=dtype, saturate=0).shaped_like(self)

    def shaped_like(self, other: Value) -> Value:
        """Declare a shape that ONNX cannot infer."""
        self.shape = other.shape
        return self

    def shaped(self, sizes: Iterable[Size | str | ir.SymbolicDim | None]) -> Value:
        """Declare a shape that ONNX cannot infer, from sizes; None stands for an unknown one."""
        self.shape = ir.Shape([size.symbol if isinstance(size, Value) else size for size in sizes])
        return self

    def as_number(self) -> Value:
        self.is_number, self.shape = True, ir.Shape(())
        return self

    def __bool__(self) -> bool:
        is_recording = hasattr(evaluator.default(), "size_of")  # afterwards, onnx_ir tests values for None this way
        if is_recording and (self.is_number or self.dtype == BOOL):
            raise Unsupported("the lowering would have to branch on a value that is known only at run time")
        return True

    def __neg__(self) -> Value:
        return _arithmetic(op.Neg, self)

    def __abs__(self) -> Value:
        return _arithmetic(op.Abs, self)

    def __invert__(self) -> Value:
        return _arithmetic(op.Not if self.dtype == BOOL else op.BitwiseNot, self)

    def __add__(self, other: Scalar) -> Value:
        return self if self.is_number and other == 0 and type(other) is int else _arithmetic(op.Add, self, other)

    def __radd__(self, other: Scalar) -> Value:
        return self + other

    def __sub__(self, other: Scalar) -> Value:
        return _arithmetic(op.Sub, self, other)

    def __rsub__(self, other: Scalar) -> Value:
        return _arithmetic(op.Sub, other, self)

    def __mul__(self, other: Scalar) -> Value:
        return self if other == 1 and type(other) is int else _arithmetic(op.Mul, self, other)

    def __rmul__(self, other: Scalar) -> Value:
        return self * other

    def __truediv__(self, other: Scalar) -> Value:
        return _arithmetic(op.Div, _real(self), _real(other))

    def __rtruediv__(self, other: Scalar) -> Value:
        return _arithmetic(op.Div, other, _real(self))

    def __floordiv__(self, other: Scalar) -> Value:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Scalar) -> Value:
        return _floor_divide(other, self)

    def __mod__(self, other: Scalar) -> Value:
        """For integers only."""
        return _arithmetic(op.Mod, self, other)

    def __rmod__(self, other: Scalar) -> Value:
        return _arithmetic(op.Mod, other, self)

    def __matmul__(self, other: Value) -> Value:
        return op.MatMul(self, other) if isinstance(other, Value) else NotImplemented

    def __and__(self, other: Scalar) -> Value:
        return _arithmetic(op.And if self.dtype == BOOL else op.BitwiseAnd, self, other)

    def __or__(self, other: Scalar) -> Value:
        return _arithmetic(op.Or if self.dtype == BOOL else op.BitwiseOr, self, other)

    def __xor__(self, other: Scalar) -> Value:
        return _arithmetic(op.Xor if self.dtype == BOOL else op.BitwiseXor, self, other)

    def __lt__(self, other: Scalar) -> Value:
        return _arithmetic(op.Less, self, other)

    def __le__(self, other: Scalar) -> Value:
        return _arithmetic(op.LessOrEqual, self, other)

    def __gt__(self, other: Scalar) -> Value:
        return _arithmetic(op.Greater, self, other)

    def __ge__(self, other: Scalar) -> Value:
        return _arithmetic(op.GreaterOrEqual, self, other)


Size: TypeAlias = int | Value  # ATen's SymInt
Scalar: TypeAlias = bool | int | float | Value  # ATen's Scalar


def is_number(operand: object) -> bool:
    return operand.is_number if isinstance(operand, Value) else isinstance(operand, (int, float, complex))


def volume(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def smallest(*sizes: Size) -> Size:
    return min(sizes) if _all_static(sizes) else functools.reduce(functools.partial(_arithmetic, op.Min), sizes)


def largest(*sizes: Size) -> Size:
    return max(sizes) if _all_static(sizes) else functools.reduce(functools.partial(_arithmetic, op.Max), sizes)


def _all_static(sizes: tuple[Size, ...]) -> bool:
    return not any(isinstance(size, Value) for size in sizes)


def _arithmetic(operation: Callable[..., Value], *operands: Scalar) -> Value:
    if not all(isinstance(operand, (Value, int, float, np.generic, np.ndarray)) for operand in operands):
        return NotImplemented
    if not all(map(is_number, operands)):
        return operation(*operands)
    if any(map(_is_float, operands)):
        operands = tuple(map(_real, operands))
    return operation(*operands).as_number()


def _is_float(operand: Scalar) -> bool:
    return operand.dtype.is_floating_point() if isinstance(operand, Value) else isinstance(operand, float)


def _real(operand: Scalar) -> Scalar:
    """A number as a Python float; a tensor as it is."""
    return operand.to(DOUBLE).as_number() if isinstance(operand, Value) and operand.is_number else operand


def _floor_divide(dividend: Scalar, divisor: Scalar) -> Value:
    if _is_float(dividend) or _is_float(divisor):
        return _arithmetic(op.Floor, dividend / divisor)
    return _arithmetic(op.Div, dividend - dividend % divisor, divisor)
