"""The gradients of pairwise distances."""

import math

from onnx_ops.core import Value, arange, aten, constant, full_like, lowers, op, unsqueeze
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.reductions.sums import sum_


@lowers(aten._cdist_backward, widen=True)
def cdist_backward(grad: Value, x1: Value, x2: Value, p: float, cdist: Value) -> Value:
    if 0 in (*cdist.dims, x1.dims[-1]):  # eager then does not broadcast the batch
        return full_like(x1, 0, grad.dtype)
    differences, distances = unsqueeze(x1, [-2]) - unsqueeze(x2, [-3]), unsqueeze(cdist, [-1])
    slopes = op.Sign(differences)
    if p == 0:
        slopes = slopes * 0
    elif p == math.inf:
        slopes = op.Where(op.Equal(abs(differences), distances), slopes, 0)
    elif p != 1:
        is_flat = op.Equal(distances, 0) | op.Equal(differences, 0)
        slopes = op.Where(is_flat, 0, slopes * op.Pow(abs(differences) / distances, constant(p - 1, grad.dtype)))
    return sum_(slopes * unsqueeze(grad, [-1]), -2)


@lowers(aten._pdist_backward, widen=True)
def pdist_backward(grad: Value, self: Value, p: float, pdist: Value) -> Value:
    count = self.size(0)
    rows, columns = unsqueeze(arange(count), [1]), arange(count)
    first, second = op.Min(rows, columns), op.Max(rows, columns)
    pairs = op.Where(first < second, first * (count * 2 - first - 1) // 2 + second - first, 0).shaped([count, count])

    def square(condensed: Value) -> Value:
        return take_slices(op.Pad(condensed, [1, 0]), 0, pairs)

    return cdist_backward(square(grad), self, self, p, square(pdist))
