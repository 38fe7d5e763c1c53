"""What all reductions share: which axes go, and how many elements meet."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx_ops.core import DOUBLE, FLOAT, Size, Tensor, Value, axis_of, permute, reshape, unsqueeze, volume

Dims: TypeAlias = int | Sequence[int] | None

_MOST_FLOAT32_TERMS = 1 << 14  # no layer is wider, so the sums in norms keep the form that runtimes fuse
_FLOAT32_ROWS = range(16, 4097)


def axes_of(tensor: Tensor, dim: Dims) -> list[int]:
    """The axes to reduce, in order. No dim at all stands for every axis; a 0-d tensor has none."""
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.rank)
    return sorted(axis_of(tensor, axis) for axis in dims) if tensor.rank else []


def reduce(operation: Callable[..., Value], value: Value, dim: Dims, keepdim: bool = False) -> Value:
    """Apply one of ONNX's Reduce ops. A 0-d tensor is returned as it is."""
    axes = axes_of(value, dim)
    if not axes:
        return value
    dims = [1 if axis in axes else size for axis, size in enumerate(value.dims) if keepdim or axis not in axes]
    return operation(value, axes, keepdims=int(keepdim)).shaped(dims)


def add_up(operation: Callable[..., Value], value: Value, dim: Dims, keepdim: bool = False) -> Value:
    """A Reduce op that adds. ONNX Runtime adds one term after another, which in float32 drifts over a long axis."""
    sizes = [value.dims[axis] for axis in axes_of(value, dim)]
    fixed = [size for size in sizes if isinstance(size, int)]
    is_short = len(fixed) == len(sizes) and math.prod(fixed) <= _MOST_FLOAT32_TERMS
    if value.dtype != FLOAT or is_short:
        return reduce(operation, value, dim, keepdim)
    if (
        len(sizes) > 1
        and axes_of(value, dim)[-1] == value.rank - 1
        and isinstance(sizes[-1], int)
        and sizes[-1] in _FLOAT32_ROWS
    ):
        value = reduce(operation, value, -1, keepdim=True)  # so that only the rows' sums are widened
    return reduce(operation, value.to(DOUBLE), dim, keepdim).to(FLOAT)


def count_of(tensor: Tensor, dim: Dims) -> Size:
    """How many elements go into each result."""
    return volume(tensor.size(axis) for axis in axes_of(tensor, dim))


def as_rows(value: Value, dim: Dims) -> Value:
    """The tensor with the axes to reduce merged into one, at the end."""
    axes = axes_of(value, dim)
    kept = [axis for axis in range(value.rank) if axis not in axes]
    rows = permute(value, kept + axes)
    return rows if len(axes) == 1 else reshape(rows, [*map(value.size, kept), count_of(value, dim)])


def restore_axes(result: Value, source: Tensor, dim: Dims, keepdim: bool) -> Value:
    """Honour `keepdim` for a result that lacks the reduced axes."""
    return unsqueeze(result, axes_of(source, dim)) if keepdim else result
