"""Logic on truth values and on the bits of integers."""

from collections.abc import Callable

from onnx_ops.core import AS_WELL, BOOL, COMMON, DType, Value, aten, cast, lowers, op, prims
from onnx_ops.ops.elementwise.blocks import is_unsigned, known_number


def _on_truth_values(operation: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: operation(*(cast(operand, BOOL) for operand in operands))


lowers(aten.bitwise_and, aten.__and__, prims.bitwise_and, promote=COMMON)(Value.__and__)
lowers(aten.bitwise_or, aten.__or__, prims.bitwise_or, promote=COMMON)(Value.__or__)
lowers(aten.bitwise_xor, aten.__xor__, prims.bitwise_xor, promote=COMMON)(Value.__xor__)
lowers(aten.bitwise_not, prims.bitwise_not)(Value.__invert__)
lowers(aten.logical_and, complex=AS_WELL)(_on_truth_values(Value.__and__))
lowers(aten.logical_or, complex=AS_WELL)(_on_truth_values(Value.__or__))
lowers(aten.logical_xor, complex=AS_WELL)(_on_truth_values(Value.__xor__))
lowers(aten.logical_not, complex=AS_WELL)(_on_truth_values(Value.__invert__))


def _shift_in_zeros(self: Value, count: Value, direction: str) -> Value:
    """BitShift takes only unsigned integers, and leaves a count outside their width undefined; eager gives 0."""
    width = self.dtype.bitwidth
    unsigned = getattr(DType, f"UINT{width}")
    shifted = op.BitShift(self.to(unsigned), count.to(unsigned), direction=direction).to(self.dtype)
    return shifted if known_number(count) in range(width) else op.Where((count >= 0) & (count < width), shifted, 0)


@lowers(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left, promote=COMMON)
def shift_left(self: Value, count: Value) -> Value:
    return _shift_in_zeros(self, count, "LEFT")


@lowers(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic, promote=COMMON)
def shift_right(self: Value, count: Value) -> Value:
    if is_unsigned(self.dtype):
        return _shift_in_zeros(self, count, "RIGHT")
    sign_bits = -(self < 0).to(self.dtype)
    return _shift_in_zeros(self ^ sign_bits, count, "RIGHT") ^ sign_bits
