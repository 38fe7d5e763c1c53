"""Complex tensors. ONNX Runtime has none, so one is a pair of real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir
from onnxscript import opset23 as op

from onnx_ops.core.dtypes import COMPLEX_OF, DType
from onnx_ops.core.values import Scalar, Size, Value
from onnx_ops.errors import Unsupported


@dataclasses.dataclass(frozen=True, eq=False)
class Complex:
    """Two values of one shape and dtype."""

    real: Value
    imag: Value

    @classmethod
    def from_pairs(cls, pairs: Value) -> Complex:
        """From a real tensor with a last axis of 2."""
        return cls(op.Gather(pairs, 0, axis=-1), op.Gather(pairs, 1, axis=-1))

    def to_pairs(self) -> Value:
        return op.Concat(op.Unsqueeze(self.real, [-1]), op.Unsqueeze(self.imag, [-1]), axis=-1)

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    @property
    def dtype(self) -> DType:
        if self.real.dtype not in COMPLEX_OF:
            raise Unsupported(f"ONNX has no complex type with {self.real.dtype} parts")
        return COMPLEX_OF[self.real.dtype]

    @property
    def dims(self) -> tuple[int | ir.SymbolicDim, ...]:
        return self.real.dims

    @property
    def rank(self) -> int:
        return self.real.rank

    def size(self, axis: int) -> Size:
        return self.real.size(axis)

    def sizes(self) -> list[Size]:
        return self.real.sizes()

    def numel(self) -> Size:
        return self.real.numel()

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Tensor | complex) -> Complex:
        real, imag = _parts(other)
        return Complex(self.real + real, self.imag + imag)

    def __sub__(self, other: Tensor | complex) -> Complex:
        real, imag = _parts(other)
        return Complex(self.real - real, self.imag - imag)

    def __rsub__(self, other: Tensor | complex) -> Complex:
        return -self + other

    def __mul__(self, other: Tensor | complex) -> Complex:
        return self._product(other, lambda left, right: left * right)

    def __matmul__(self, other: Tensor) -> Complex:
        return self._product(other, lambda left, right: left @ right)

    def __rmatmul__(self, other: Value) -> Complex:
        return self.map(lambda part: other @ part)

    def __truediv__(self, other: Tensor | complex) -> Complex:
        if not isinstance(other, (Complex, complex)):
            return self.map(lambda part: part / other)
        return self * (1 / other)

    def __rtruediv__(self, other: Tensor | complex) -> Complex:
        # Scaled first, so that the squares neither overflow nor vanish.
        scale = op.Max(abs(self.real), abs(self.imag))
        unit = self / scale
        return unit.conj() * other / ((unit.real * unit.real + unit.imag * unit.imag) * scale)

    __radd__ = __add__
    __rmul__ = __mul__

    def _product(self, other: Tensor | complex, times: Callable[[Value, Any], Value]) -> Complex:
        if not isinstance(other, (Complex, complex)):
            return self.map(lambda part: times(part, other))
        return Complex(
            times(self.real, other.real) - times(self.imag, other.imag),
            times(self.real, other.imag) + times(self.imag, other.real),
        )


Tensor: TypeAlias = Value | Complex
SameKind = TypeVar("SameKind", Value, Complex)


def partwise(function: Callable[..., Value], *arguments: object, **options: object) -> Any:
    """Apply a function that only moves or adds up elements to real tensors, or to each part of complex ones."""
    if not any(isinstance(argument, Complex) for argument in arguments):
        return function(*arguments, **options)
    parts = ([getattr(x, part) if isinstance(x, Complex) else x for x in arguments] for part in ("real", "imag"))
    return Complex(*(function(*part, **options) for part in parts))


def to_parts(tensors: Iterable[Tensor]) -> list[Value]:
    """Real tensors as they are, and the two parts of each complex one."""
    return [part for x in tensors for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def _parts(operand: Tensor | complex) -> tuple[Scalar, Scalar]:
    if isinstance(operand, Value):
        return operand, 0 if operand.is_number else op.Expand(op.CastLike(0, operand), op.Shape(operand))
    return operand.real, operand.imag
