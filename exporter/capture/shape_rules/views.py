"""The sizes, strides and offsets of views, right at every size. Each rule takes its op's arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exporter.capture.symbolic import Question, ask, expect
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.symbols import choose, decide, implies, maximum, minimum, same, sample
from exporter.program.tensors import Variable, dense_strides
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten
_PAST_ANY_AXIS = 2**62


def axis_of(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise IndexError(f"dimension {dim} is out of range for a tensor with {rank} axes")
    return dim % max(rank, 1)


def may_stretch(size: Size, other: Size) -> bool:
    """Whether a size can be 1 while the other is not."""
    return not implies(ex.equal(size, 1), ex.equal(other, 1))


def expect_equal(first: Size, second: Size, message: str) -> None:
    for size, clipped in ((first, second), (second, first)):  # as with `table[:n]`, where a bound says it better
        if isinstance(clipped, Expr) and clipped.op == "min" and clipped.args[0] is size:
            expect(size <= clipped.args[1], message)
    expect(ex.equal(first, second), message)


def _with_axes(self: Variable, axes: Sequence[int], shift: Size = 0) -> Variable:
    return self.viewed([self.shape[axis] for axis in axes], [self.type.strides[axis] for axis in axes], shift)


def _permute(self: Variable, dims: Sequence[int]) -> Variable:
    axes = [axis_of(dim, self.rank) for dim in dims]
    expect(sorted(axes) == list(range(self.rank)), f"{list(dims)} is not a permutation of {self.rank} axes")
    return _with_axes(self, axes)


def _transpose(self: Variable, dim0: int, dim1: int) -> Variable:
    first, second = axis_of(dim0, self.rank), axis_of(dim1, self.rank)
    return _with_axes(self, [{first: second, second: first}.get(axis, axis) for axis in range(self.rank)])


def _t(self: Variable) -> Variable:
    expect(self.rank <= 2, "t() expects a tensor with at most 2 axes")
    return _transpose(self, 0, -1)


def _unsqueeze(self: Variable, dim: int) -> Variable:
    axis, shape, strides = axis_of(dim, self.rank + 1), self.shape, self.type.strides
    stride = shape[axis] * strides[axis] if axis < self.rank else 1
    return self.viewed((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))


def _squeeze(self: Variable, dim: int | Sequence[int] | None = None) -> Variable:
    """A graph's ranks are fixed, so whether a dynamic axis is dropped becomes a condition."""
    dims = range(self.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    named = {axis_of(index, self.rank) for index in dims}
    dropped = [axis in named and ask(ex.equal(size, 1), Question.NATIVE) for axis, size in enumerate(self.shape)]
    return _with_axes(self, [axis for axis in range(self.rank) if not dropped[axis]])


def _select(self: Variable, dim: int, index: Size) -> Variable:
    if not self.rank:
        raise IndexError("a 0-d tensor cannot be indexed")
    size = self.shape[axis := axis_of(dim, self.rank)]
    if not (ask(index < size, Question.CHECK) and ask(index >= -size, Question.CHECK)):
        raise IndexError(f"index {sample(index)} is out of bounds for dimension {dim} with size {sample(size)}")
    shift = choose(index < 0, index + size, index) * self.type.strides[axis]
    return _with_axes(self, [other for other in range(self.rank) if other != axis], shift)


def _stretch(self: Variable, axis: int, first: Size, length: Size, step: Size = 1) -> Variable:
    shape, strides = list(self.shape), list(self.type.strides)
    shape[axis], strides[axis] = length, strides[axis] * step
    return self.viewed(shape, strides, first * self.type.strides[axis])


def _slice(self: Variable, dim: int, start: Size | None, end: Size | None, step: Size) -> Variable:
    """`x[:4]` has the size `min(4, n)`, where PyTorch would settle on one of the two."""
    if not self.rank:
        raise IndexError("a 0-d tensor cannot be sliced")
    expect(step > 0, "the step of a slice must be positive")
    size = self.shape[axis := axis_of(dim, self.rank)]
    start, end = 0 if start is None else start, _PAST_ANY_AXIS if end is None else end
    first, is_to_the_end = _place(start, size), isinstance(end, int) and end >= _PAST_ANY_AXIS
    if is_to_the_end and decide(start < 0):
        span = minimum(-start, size)
    elif decide(start >= 0):  # in one form, so that `x[1:-1]` and `x[2:]` have the same size
        span = maximum((size + end if decide(end < 0) else _place(end, size)) - start, 0)
    else:
        span = maximum(_place(end, size) - first, 0)
    return _stretch(self, axis, first, (span + step - 1) // step, step)


def _place(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and abs(bound) >= _PAST_ANY_AXIS:
        return size if bound > 0 else 0
    is_negative = decide(bound < 0)
    if is_negative is None:
        return ex.where(bound < 0, maximum(size + bound, 0), minimum(bound, size))
    return maximum(size + bound, 0) if is_negative else minimum(bound, size)


def _narrow(self: Variable, dim: int, start: Size, length: Size) -> Variable:
    expect(self.rank > 0, "narrow() cannot be applied to a 0-d tensor")
    size = self.shape[axis := axis_of(dim, self.rank)]
    first = choose(start < 0, start + size, start)
    for condition in (length >= 0, first >= 0, first + length <= size):
        expect(condition, "the range of narrow() lies outside the axis")
    return _stretch(self, axis, first, length)


def _split_with_sizes(self: Variable, split_sizes: Sequence[Size], dim: int) -> list[Variable]:
    expect(self.rank > 0, "split expects a tensor with at least one axis")
    axis = axis_of(dim, self.rank)
    for condition in (*(size >= 0 for size in split_sizes), ex.equal(sum(split_sizes), self.shape[axis])):
        expect(condition, "the sizes of a split must add up to the length of the axis")
    starts = itertools.accumulate(split_sizes, initial=0)
    return [_stretch(self, axis, start, size) for start, size in zip(starts, split_sizes, strict=False)]


def _split(self: Variable, split_size: Size, dim: int) -> list[Variable]:
    size = self.shape[axis_of(dim, self.rank)] if self.rank else None
    if not (isinstance(size, int) and isinstance(split_size, int) and size > 0 < split_size):
        return NotImplemented
    return _split_with_sizes(self, [min(split_size, size - start) for start in range(0, size, split_size)], dim)


def _chunk(self: Variable, chunks: int, dim: int) -> list[Variable]:
    return _split(self, -(-self.shape[dim] // chunks), dim) if self.rank and chunks > 0 else NotImplemented


def _expand(self: Variable, size: Sequence[Size], implicit: bool = False) -> Variable:
    added = len(size) - self.rank
    expect(added >= 0, "expand() needs a size for each axis")
    shape, strides = list(size), [0] * added + list(self.type.strides)
    for axis, (old, new) in enumerate(zip(self.shape, size[added:], strict=True), added):
        if new == -1 or same(old, new):
            shape[axis] = old if new == -1 or isinstance(old, int) else new
        elif decide(ex.equal(old, 1)):
            strides[axis] = 0
        elif not may_stretch(old, new):
            expect_equal(old, new, f"axis {axis} cannot be expanded to that size")
        else:
            expect(ex.either(ex.equal(old, 1), ex.equal(old, new)), f"axis {axis} cannot be expanded to that size")
            strides[axis] = ex.where(ex.equal(old, new), strides[axis], 0)
    for length in shape:
        expect(length >= 0, "expand() got a negative size")
    return self.viewed(shape, strides)


def _resolved(self: Variable, size: Sequence[Size]) -> list[Size]:
    message = f"the shape {list(map(sample, size))} is invalid for a tensor of size {sample(self.type.numel)}"
    given = [length for length in size if length != -1]
    for condition in (len(size) - len(given) <= 1, *(length >= 0 for length in given)):
        expect(condition, message)
    numel, product = self.type.numel, ex.product(given)
    expect(len(given) == len(size) or product != 0, message)
    shape = [numel // product if length == -1 else length for length in size]
    expect(ex.equal(ex.product(shape), numel), message)
    return shape


def _view_strides(self: Variable, shape: Sequence[Size], is_equal: Callable[[Size, Size], bool]) -> list[Size] | None:
    """Each run of axes that is evenly spaced in memory has to become a run of the new axes."""
    if self.type.is_contiguous():
        return list(dense_strides(shape))
    runs: list[tuple[Size, Size]] = []  # length and stride, from the innermost
    for size, stride in reversed(list(zip(self.shape, self.type.strides, strict=True))):
        if runs and is_equal(stride, runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not same(size, 1):
            runs.append((size, stride))
    strides: list[Size] = []
    taken: Size = 1
    for size in reversed(shape):
        if len(runs) > 1 and not same(size, 1) and is_equal(taken, runs[0][0]):
            runs, taken = runs[1:], 1
        strides.append(taken * runs[0][1])
        taken *= size
    return strides[::-1] if len(runs) == 1 else None


def _view(self: Variable, size: Sequence[Size]) -> Variable:
    shape = _resolved(self, size)
    strides = _view_strides(self, shape, lambda first, second: sample(first) == sample(second))
    # A view of dynamic sizes that fails in general is one that eager allows only where some of them are 1.
    expect(strides is not None or not self.type.is_static, "these strides cannot be viewed so; use reshape")
    return self.viewed(shape, strides or dense_strides(shape))


def _reshape(self: Variable, size: Sequence[Size]) -> Variable:
    shape = _resolved(self, size)
    strides = _view_strides(self, shape, same)
    return self.new(shape) if strides is None else self.viewed(shape, strides)


def _flatten(self: Variable, start_dim: int, end_dim: int) -> Variable:
    first, last, shape = axis_of(start_dim, self.rank), axis_of(end_dim, self.rank), self.shape
    expect(first <= last, "flatten() needs start_dim before end_dim")
    if self.rank and first == last:
        return self
    return _reshape(self, [*shape[:first], ex.product(shape[first : last + 1]), *shape[last + 1 :]])


def _unflatten(self: Variable, dim: int, sizes: Sequence[Size]) -> Variable:
    expect(self.rank > 0 and len(sizes) > 0, "unflatten() needs an axis and sizes")
    axis, shape, strides = axis_of(dim, self.rank), self.shape, self.type.strides
    parts = _resolved(_with_axes(self, [axis]), sizes)
    steps = [stride * strides[axis] for stride in dense_strides(parts)]
    return self.viewed((*shape[:axis], *parts, *shape[axis + 1 :]), (*strides[:axis], *steps, *strides[axis + 1 :]))


def _diagonal(self: Variable, offset: int, dim1: int, dim2: int) -> Variable:
    rows, columns = axis_of(dim1, self.rank), axis_of(dim2, self.rank)
    expect(rows != columns, "the two axes of a diagonal must differ")
    shape, strides = self.shape, self.type.strides
    length = maximum(minimum(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0)), 0)
    shift = 0 if length == 0 else offset * strides[columns] if offset >= 0 else -offset * strides[rows]
    rest = _with_axes(self, [axis for axis in range(self.rank) if axis not in (rows, columns)])
    return self.viewed((*rest.shape, length), (*rest.type.strides, strides[rows] + strides[columns]), shift)


def _as_strided(self: Variable, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None) -> Variable:
    expect(len(size) == len(stride), "as_strided() needs a stride for each size")
    return self.viewed(size, stride, 0 if storage_offset is None else storage_offset - self.type.offset)


def _as_strided_scatter(self: Variable, *_: object) -> Variable:
    """Eager copies the whole storage, unless the tensor is expanded."""
    is_expanded = any(same(stride, 0) and size != 1 for size, stride in zip(self.shape, self.type.strides, strict=True))
    return self.new(self.shape) if is_expanded else Variable(self.type)


def _alias(self: Variable) -> Variable:
    return Variable(self.type, self.storage)


def _dropout(input: Variable, p: float, train: bool) -> Variable:
    return NotImplemented if train and (isinstance(p, Expr) or p) else input


RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.chunk.default: _chunk,
    aten.diagonal.default: _diagonal,
    aten.dropout.default: _dropout,
    aten.expand.default: _expand,
    aten.broadcast_to.default: _expand,
    aten.expand_as.default: lambda self, other: _expand(self, other.shape),
    aten.flatten.using_ints: _flatten,
    aten.lift_fresh_copy.default: lambda self: self.new(self.shape) if self.type.is_contiguous() else NotImplemented,
    aten.narrow.default: _narrow,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    aten.reshape_as.default: lambda self, other: _reshape(self, other.shape),
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split.sizes: _split_with_sizes,
    aten.split_with_sizes.default: _split_with_sizes,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    aten.t.default: _t,
    aten.transpose.int: _transpose,
    aten.unflatten.int: _unflatten,
    aten.unsqueeze.default: _unsqueeze,
    aten.view.default: _view,
    aten.view_as.default: lambda self, other: _view(self, other.shape),
    aten.view_copy.default: lambda self, size: self.new(_resolved(self, size)),  # with the meaning of `reshape`
    aten._unsafe_view.default: _view,
}
