"""Distances and similarities between vectors."""

import functools
import operator

from onnx_ops.core import COMMON, INT_TO_FLOAT, Value, arange, aten, branch, lowers, op, unsqueeze
from onnx_ops.ops.linalg.matrices import as_column, total, transpose
from onnx_ops.ops.reductions.norms import vector_norm

# The `compute_mode` of cdist says when a Euclidean distance comes from a matrix product, which is quicker but cancels.
_IF_LARGE, _ALWAYS = 0, 1
_MOST_ROWS_WITHOUT_PRODUCT = 25


@lowers(aten.cdist, aten._cdist_forward, widen=True)
def cdist(x1: Value, x2: Value, p: float, compute_mode: int | None) -> Value:
    def directly() -> Value:
        return _length(unsqueeze(x1, [-2]) - unsqueeze(x2, [-3]), p)

    if p != 2 or (compute_mode or _IF_LARGE) != _IF_LARGE:
        return euclidean_dist(x1, x2) if p == 2 and compute_mode == _ALWAYS else directly()
    large = [x.size(-2) > _MOST_ROWS_WITHOUT_PRODUCT for x in (x1, x2)]
    unknown = [flag for flag in large if isinstance(flag, Value)]
    if True in large or not unknown:
        return euclidean_dist(x1, x2) if True in large else directly()
    return branch(functools.reduce(operator.or_, unknown), lambda: [euclidean_dist(x1, x2)], lambda: [directly()])[0]


@lowers(aten._euclidean_dist, widen=True)
def euclidean_dist(x1: Value, x2: Value) -> Value:
    squares = (x1 * -2) @ transpose(x2) + total(x1 * x1, -1) + transpose(total(x2 * x2, -1))
    return op.Sqrt(op.Where(squares < 0, 0, squares))


@lowers(aten.pdist, aten._pdist_forward, widen=True)
def pdist(self: Value, p: float) -> Value:
    rows = arange(self.size(0))
    pairs = op.NonZero(as_column(rows) < rows)
    return _length(op.Gather(self, op.Gather(pairs, 0)) - op.Gather(self, op.Gather(pairs, 1)), p)


def _length(differences: Value, p: float) -> Value:
    """Unlike a norm, the greatest difference is 0 between vectors without elements."""
    lengths = vector_norm(differences, p, [-1])
    return lengths if p != float("inf") else op.Where(lengths < 0, 0, lengths)


@lowers(aten.pairwise_distance, promote=INT_TO_FLOAT, widen=True)
def pairwise_distance(x1: Value, x2: Value, p: float, eps: float, keepdim: bool) -> Value:
    return vector_norm(x1 - x2 + eps, p, [-1], keepdim)


@lowers(aten.cosine_similarity, promote=COMMON, widen=True)
def cosine_similarity(x1: Value, x2: Value, dim: int, eps: float) -> Value:
    def direction(x: Value, other: Value) -> Value:
        x = unsqueeze(x, range(other.rank - x.rank))
        axis = dim % max(x.rank, 1) - x.rank
        if x.rank and -axis <= other.rank and x.dims[axis] != other.dims[axis]:  # the norm counts broadcast elements
            x = op.Expand(x, [other.size(axis), *[1] * (-axis - 1)])
        return x / op.Max(vector_norm(x, 2, [dim], keepdim=True), eps)

    products = direction(x1, x2) * direction(x2, x1)
    return total(products, dim, keepdims=False) if products.rank else products
