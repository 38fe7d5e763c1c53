"""The matrix products that models are made of, in the forms that runtimes recognise and fuse."""

from typing import Any

from onnx_ops.core import AS_WELL, DOUBLE, Complex, DType, Scalar, Tensor, aten, cast, lowers, op, permute, static
from onnx_ops.core.complex import partwise


@lowers(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.linalg_matmul, complex=AS_WELL)
def matmul(self: Tensor, other: Tensor, out_dtype: DType | None = None) -> Any:
    if out_dtype is not None:
        self, other = cast(self, out_dtype), cast(other, out_dtype)
    return self @ other


@lowers(aten.linear, complex=AS_WELL)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if _fits_gemm(input, weight, bias):
        return op.Gemm(input, weight, bias, transB=1)
    product = matmul(input, partwise(permute, weight, range(weight.rank)[::-1]))
    return product if bias is None else product + cast(bias, product.dtype)


@lowers(aten.addmm, aten.baddbmm, aten.addmv, complex=AS_WELL)
def addmm(
    self: Tensor, left: Tensor, right: Tensor, out_dtype: DType | None = None, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    if out_dtype is not None:
        self, left, right = (cast(operand, out_dtype) for operand in (self, left, right))
    if _fits_gemm(left, right, self) and _fits_attribute(alpha, self.dtype) and _fits_attribute(beta, self.dtype):
        if beta == 0:
            return op.Gemm(left, right, alpha=float(static(alpha, "alpha")))
        return op.Gemm(left, right, self, alpha=float(static(alpha, "alpha")), beta=float(static(beta, "beta")))
    return scaled_sum(self, matmul(left, right), beta, alpha)


def scaled_sum(addend: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Any:
    """`beta * addend + alpha * product`. With a beta of 0, NaN in the addend does not spread."""

    def scaled(term: Tensor, factor: Scalar) -> Tensor:
        return term if factor == 1 else term * (factor if isinstance(term, Complex) else cast(factor, term.dtype))

    return scaled(product, alpha) if beta == 0 else scaled(product, alpha) + scaled(addend, beta)


def _fits_gemm(left: Tensor, right: Tensor, addend: Tensor | None) -> bool:
    if not left.dtype.is_floating_point() or left.rank != 2 or right.rank != 2:
        return False
    return addend is None or (addend.rank <= 2 and addend.dtype == left.dtype)


def _fits_attribute(factor: Scalar, dtype: DType) -> bool:
    """Gemm's factors are float32 attributes."""
    return isinstance(factor, (int, float)) and (dtype != DOUBLE or factor in (0, 1))
