"""Views that read a tensor's numbers another way: as pairs, as parts, conjugated or negated."""

from onnx_ops.core import AS_WELL, ONLY, Complex, Tensor, Value, aten, lowers, op, prims

lowers(aten.view_as_complex, aten.view_as_complex_copy)(Complex.from_pairs)
lowers(aten.view_as_real, aten.view_as_real_copy, complex=ONLY)(Complex.to_pairs)


@lowers(aten.real, prims.real, complex=AS_WELL)
def real(self: Tensor) -> Value:
    return self.real if isinstance(self, Complex) else op.Identity(self)


@lowers(aten.imag, prims.imag, complex=ONLY)
def imag(self: Complex) -> Value:
    return self.imag


@lowers(aten.conj, aten._conj, aten._conj_copy, prims.conj, complex=AS_WELL)
@lowers(aten.conj_physical, aten._conj_physical, prims.conj_physical, complex=AS_WELL)
def conj(self: Tensor) -> Tensor:
    return self.conj() if isinstance(self, Complex) else op.Identity(self)


@lowers(aten._neg_view, aten._neg_view_copy, complex=AS_WELL)
def neg_view(self: Tensor) -> Tensor:
    return -self
