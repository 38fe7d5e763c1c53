"""`view(dtype)`. ONNX has no BitCast at our opsets, so the bits are worked out by exact arithmetic.

One thing is lost: arithmetic cannot see the sign or the payload of a NaN, so a NaN that was fed in or computed
reads as the usual one.
"""

import math
from typing import NamedTuple

import numpy as np

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    Complex,
    DType,
    Size,
    Tensor,
    Value,
    aten,
    constant,
    lowers,
    op,
    prims,
    reshape,
    static,
)
from onnx_ops.core.dtypes import PART_OF
from onnx_ops.core.recorder import active


class _Format(NamedTuple):
    fraction_bits: int
    exponent_bits: int

    @property
    def top_exponent(self) -> int:
        return 2**self.exponent_bits - 1

    def spacings(self) -> np.ndarray:
        """For each stored exponent, the distance between neighbouring numbers."""
        exponents = np.arange(self.top_exponent + 1).clip(1, self.top_exponent - 1)
        return np.ldexp(1.0, exponents - self.top_exponent // 2 - self.fraction_bits)


_FORMATS = {
    DType.FLOAT16: _Format(10, 5),
    DType.BFLOAT16: _Format(7, 8),
    FLOAT: _Format(23, 8),
    DOUBLE: _Format(52, 11),
}


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype, complex=AS_WELL)
def view_dtype(self: Tensor, dtype: DType) -> Tensor:
    if dtype == self.dtype:
        return self.map(op.Identity) if isinstance(self, Complex) else op.Identity(self)
    sizes = self.sizes()
    if dtype.itemsize != self.dtype.itemsize:
        sizes[-1] = sizes[-1] * int(self.dtype.itemsize) // int(dtype.itemsize)
    source, part = self.to_pairs() if isinstance(self, Complex) else self, PART_OF.get(dtype, dtype)
    result = _reinterpreted(source, part, [*sizes, 2] if dtype in PART_OF else sizes)
    return Complex.from_pairs(result) if dtype in PART_OF else result


def _reinterpreted(source: Value, dtype: DType, sizes: list[Size]) -> Value:
    if source.dtype == dtype:
        return reshape(source, sizes)
    if source.known is not None:
        elements = np.ascontiguousarray(source.known).view(dtype.numpy())
        return constant(elements.reshape(static(sizes, "the shape")), dtype)
    memo = active().memo  # the bits that a value was made from, which keeps a NaN's on the way back
    bits = memo.get((_bits, source))
    bits = _regroup(_bits(source) if bits is None else bits, int(source.dtype.itemsize), int(dtype.itemsize))
    bits = reshape(bits, sizes)
    result = _from_bits(bits, dtype).shaped(sizes)
    memo[_bits, result] = bits
    return result


def _bits(value: Value) -> Value:
    """Each element's bits, as the low ones of an int64."""
    if not value.dtype.is_floating_point():
        return value.to(INT64) if value.dtype.itemsize == 8 else value.to(INT64) % 256 ** int(value.dtype.itemsize)
    if value.dtype not in _FORMATS:
        return _float8_bits(value)
    layout, wide = _FORMATS[value.dtype], value.to(FLOAT).to(DOUBLE) if value.dtype != DOUBLE else value
    spacings, unit, magnitude = layout.spacings(), 2**layout.fraction_bits, abs(wide)
    finite = magnitude < math.inf
    exponent = _last_at_most(op.Where(finite, magnitude, 0.0), np.append(0, spacings[1:] * unit))
    exponent = op.Min(exponent, layout.top_exponent - 1)
    significand = (op.Where(finite, magnitude, 0.0) / op.Gather(constant(spacings, DOUBLE), exponent)).to(INT64)
    unsigned = (op.Max(exponent, 1) - 1) * unit + significand
    beyond = layout.top_exponent * unit + (~op.Equal(wide, wide)).to(INT64) * (unit // 2)
    sign = 2 ** (value.dtype.bitwidth - 1) if value.dtype != DOUBLE else -(2**63)
    return op.Where(finite, unsigned, beyond) + _is_negative(wide).to(INT64) * sign


def _float8_bits(value: Value) -> Value:
    table, wide = _float8_values(value.dtype), value.to(FLOAT).to(DOUBLE)
    magnitudes = _last_at_most(abs(wide), table[:128])
    nan = 127 if np.isnan(table[127]) else 128
    return op.Where(op.Equal(wide, wide), magnitudes + _is_negative(wide).to(INT64) * 128, nan)


def _float8_values(dtype: DType) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype.numpy()).astype(np.float64)


def _last_at_most(value: Value, ascending: np.ndarray) -> Value:
    """A binary search in a table whose length is a power of two."""
    table, found = constant(ascending, DOUBLE), constant(0, INT64)
    for power in reversed(range(len(ascending).bit_length() - 1)):
        found = found + (op.Gather(table, found + 2**power) <= value).to(INT64) * 2**power
    return found


def _is_negative(value: Value) -> Value:
    return (value < 0) | (1 / value < 0)


def _regroup(bits: Value, width: int, new_width: int) -> Value:
    """Little-endian pieces of one width in bytes as pieces of another. The shape is left to the caller."""
    if width == new_width:
        return bits
    count, base = max(width, new_width) // min(width, new_width), 256 ** min(width, new_width)
    if new_width < width:
        return op.Unsqueeze(bits, [-1]) // constant([base**at for at in range(count)], INT64) % base
    pieces = reshape(bits, [-1, count])
    whole = op.Gather(pieces, 0, axis=1)
    for at in range(1, count):
        whole = whole + op.Gather(pieces, at, axis=1) * base**at  # wraps around in the top piece, as it should
    return whole


def _from_bits(bits: Value, dtype: DType) -> Value:
    if dtype == BOOL or not dtype.is_floating_point():
        return bits.to(dtype)
    if dtype not in _FORMATS:
        return op.Gather(constant(_float8_values(dtype), dtype), bits)
    layout = _FORMATS[dtype]
    unit = 2**layout.fraction_bits
    fraction, exponent = bits % unit, bits // unit % (layout.top_exponent + 1)
    significand = (fraction + (exponent > 0).to(INT64) * unit).to(DOUBLE)
    beyond = op.Gather(constant([math.inf, math.nan], DOUBLE), (fraction > 0).to(INT64))
    magnitude = significand * op.Gather(constant(layout.spacings(), DOUBLE), exponent)
    negative = bits < 0 if dtype == DOUBLE else bits >= 2 ** (dtype.bitwidth - 1)
    wide = op.Where(exponent < layout.top_exponent, magnitude, beyond) * (1 - 2 * negative.to(DOUBLE))
    return wide if dtype == DOUBLE else wide.to(FLOAT).to(dtype)
