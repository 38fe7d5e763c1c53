"""Copies and conversions. ONNX has no layout or device, so only a change of dtype or of shape does anything."""

from onnx_ops.core import (
    AS_WELL,
    PARTWISE,
    DType,
    Scalar,
    Tensor,
    Unsupported,
    Value,
    aten,
    cast,
    expand,
    lowers,
    op,
    partwise,
    prims,
    squeeze,
)


@lowers(aten.clone, aten.contiguous, prims.clone, prims.copy_strided, prims.device_put, complex=PARTWISE)
@lowers(aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, prims.view_of, complex=PARTWISE)
@lowers(aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj, aten.resolve_neg, complex=PARTWISE)
def clone(self: Value, *placement: object, **layout: object) -> Value:
    return op.Identity(self)


@lowers(aten._to_copy, aten.to.dtype_layout, complex=AS_WELL)
def to_copy(self: Tensor, *, dtype: DType | None = None, layout: object = None, **placement: object) -> Tensor:
    if layout is not None and not str(layout).endswith("strided"):
        raise Unsupported(f"ONNX has only dense tensors, not {layout}")
    if dtype is not None and dtype != self.dtype:
        return cast(self, dtype)
    return partwise(op.Identity, self)


@lowers(aten.to.dtype, prims.convert_element_type, complex=AS_WELL)
def to_dtype(self: Tensor, dtype: DType, *placement: object) -> Tensor:
    return to_copy(self, dtype=dtype)


@lowers(aten.to.device, complex=AS_WELL)
def to_device(self: Tensor, device: object, dtype: DType, *placement: object) -> Tensor:
    return to_copy(self, dtype=dtype)


@lowers(aten.to.other, aten.type_as, complex=AS_WELL)
def to_other(self: Tensor, other: Tensor, *placement: object) -> Tensor:
    return to_copy(self, dtype=other.dtype)


@lowers(aten.copy.default, aten.fill.Scalar, aten.fill.Tensor, prims.fill, complex=AS_WELL)
def copy(self: Tensor, src: Tensor | Scalar, non_blocking: bool = False) -> Tensor:
    def spread(part: Value) -> Value:
        extra = range(part.rank - self.rank)  # leading axes of size 1
        return expand(squeeze(part, extra), self.sizes())

    return partwise(spread, cast(src, self.dtype))


@lowers(aten.zero, complex=AS_WELL)
def zero(self: Tensor) -> Tensor:
    return copy(self, 0)
