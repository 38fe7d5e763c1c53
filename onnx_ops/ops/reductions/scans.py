"""Running sums, products and extremes."""

from onnx_ops.core import AS_WELL, INT64, Complex, DType, Tensor, aten, axis_of, cast, constant, lowers, op
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.reductions.sums import accumulator


@lowers(aten.cumsum, complex=AS_WELL)
def cumsum(self: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    terms = cast(self, accumulator(self, dtype))
    if isinstance(terms, Complex):
        return terms.map(lambda part: cumsum(part, dim))
    if not terms.rank:
        return terms
    wide = terms.to(widened(terms.dtype) if terms.dtype.bitwidth >= 16 else INT64)
    return op.CumSum(wide, constant(axis_of(terms, dim), INT64)).shaped_like(terms).to(terms.dtype)
