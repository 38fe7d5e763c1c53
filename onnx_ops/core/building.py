"""The building blocks that most lowerings need. Each skips what would do nothing, and keeps the shape known."""

import math
from collections.abc import Sequence
from typing import Any, overload

import onnx_ir as ir
from onnxscript import opset23 as op

from onnx_ops.core.complex import Complex, Tensor
from onnx_ops.core.dtypes import BOOL, INT64, PART_OF, DType
from onnx_ops.core.recorder import active
from onnx_ops.core.values import Scalar, Size, Value
from onnx_ops.errors import Unsupported

END = 2**63 - 1  # a slice's stop that lies past any axis


def opset_version() -> int:
    return active().opset


def emit(op_type: str, *inputs: object, **attributes: object) -> Sequence[Value]:
    """Record a node whose form in the chosen opset differs from the one that `op` offers."""
    return active().emit(op_type, inputs, attributes)


def constant(elements: object, dtype: DType) -> Value:
    """A number, a list of numbers or an array as a tensor. The numbers may be dynamic sizes."""
    if isinstance(elements, float) and not dtype.is_floating_point():
        elements = bool(elements) if dtype == BOOL else int(elements)
    return elements.to(dtype) if isinstance(elements, Value) else active().value(elements, dtype)


def cast(operand: Tensor | Scalar | complex, dtype: DType) -> Any:
    """A tensor or a number as a tensor of any dtype, complex ones included."""
    if isinstance(operand, (Complex, complex)):
        if dtype in PART_OF:
            return Complex(cast(operand.real, PART_OF[dtype]), cast(operand.imag, PART_OF[dtype]))
        return cast(operand.real, BOOL) | cast(operand.imag, BOOL) if dtype == BOOL else cast(operand.real, dtype)
    if dtype in PART_OF:
        real = cast(operand, PART_OF[dtype])
        return Complex(real, full_like(real, 0))
    return constant(operand, dtype)


@overload
def static(argument: Size, name: str) -> int: ...  # type: ignore[overload-overlap]
@overload
def static(argument: Scalar, name: str) -> float: ...
@overload
def static(argument: Sequence[Size], name: str) -> list[int]: ...
def static(argument: Scalar | Sequence[Size], name: str) -> float | list[int]:
    """An argument that must be known while exporting."""
    if isinstance(argument, Sequence):
        return [static(item, name) for item in argument]
    if not isinstance(argument, Value):
        return argument
    if argument.known is None:
        raise Unsupported(f"{name} must be a constant, but is known only at run time")
    return argument.known.item()


def axis_of(tensor: Tensor, dim: int) -> int:
    """A dim counted from the front. A 0-d tensor takes 0 and -1, as in PyTorch."""
    return dim % max(tensor.rank, 1)


def same_size(tensor: Tensor, axis: int, size: Size) -> bool:
    """Whether an axis is known to have this size. Records nothing."""
    dim = tensor.dims[axis]
    return dim == size if isinstance(size, int) else size.symbol is not None and dim == size.symbol


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    """One size may be -1."""
    if len(sizes) == value.rank and all(same_size(value, axis, size) for axis, size in enumerate(sizes)):
        return value
    given = math.prod(size for size in sizes if isinstance(size, int) and size != -1)
    dynamic = [size for size in sizes if isinstance(size, Value)]
    if -1 in sizes and given and not dynamic and all(isinstance(dim, int) for dim in value.dims):
        sizes = [value.numel() // given if size == -1 else size for size in sizes]
    target = sizes
    if len(dynamic) == 1 and given and -1 not in sizes:
        target, dynamic = [-1 if isinstance(size, Value) else size for size in sizes], []
    result = op.Reshape(value, target, allowzero=int(bool(dynamic) or any(size == 0 for size in target)))
    return result.shaped([None if size == -1 else size for size in sizes])


def flatten(value: Value) -> Value:
    return value if value.rank == 1 else reshape(value, [-1])


def expand(value: Value, sizes: Sequence[Size]) -> Value:
    """Broadcast to these sizes, which are those of the result."""
    added = len(sizes) - value.rank
    for axis, size in enumerate(sizes[added:]):
        if size == 0:  # ONNX Runtime's optimizer drops an Expand from 1 to 0
            value = narrow(value, axis, 0, 0)
    target = [1 if axis >= added and same_size(value, axis - added, size) else size for axis, size in enumerate(sizes)]
    if not added and all(size == 1 for size in target):
        return value
    return op.Expand(value, target).shaped(sizes)


def permute(value: Value, order: Sequence[int]) -> Value:
    order = [axis % value.rank for axis in order]
    if order == sorted(order):
        return value
    return op.Transpose(value, perm=order).shaped([value.dims[axis] for axis in order])


def move_axis(value: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(value.rank) if axis != source % value.rank]
    order.insert(destination % value.rank, source)
    return permute(value, order)


def unsqueeze(value: Value, axes: Sequence[int]) -> Value:
    return op.Unsqueeze(value, list(axes)) if axes else value


def squeeze(value: Value, axes: Sequence[int]) -> Value:
    return op.Squeeze(value, list(axes)) if axes else value


def narrow(value: Value, axis: int, start: Size = 0, stop: Size = END, step: Size = 1) -> Value:
    """Python's `start:stop:step` along an axis, for a positive step."""
    if start == 0 and step == 1 and (stop == END or same_size(value, axis, stop)):
        return value
    dims: list[int | ir.SymbolicDim | None] = list(value.dims)
    length, bounds = dims[axis], [bound for bound in (start, stop, step) if isinstance(bound, int)]
    dims[axis] = len(range(length)[slice(*bounds)]) if isinstance(length, int) and len(bounds) == 3 else None
    return op.Slice(value, [start], [stop], [axis], None if step == 1 else [step]).shaped(dims)


def full(sizes: Sequence[Size], fill: Scalar, dtype: DType) -> Value:
    filler = constant(fill, dtype)
    return op.Expand(filler, list(sizes)).shaped(sizes) if sizes else filler


def full_like(value: Value, fill: Scalar, dtype: DType | None = None) -> Value:
    return full(value.sizes(), fill, dtype or value.dtype)


def arange(count: Size) -> Value:
    """0, 1, ..., count - 1, as int64."""
    return op.Range(constant(0, INT64), count, 1).shaped([count])


def positions(value: Tensor, axis: int) -> Value:
    """The index along an axis, shaped to broadcast against the tensor."""
    return unsqueeze(arange(value.size(axis)), range(1, value.rank - axis_of(value, axis)))
