"""Discrete Fourier transforms."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_ops.core import (
    AS_WELL,
    DOUBLE,
    INT_TO_FLOAT,
    Complex,
    DType,
    Scalar,
    Size,
    Tensor,
    Value,
    arange,
    aten,
    emit,
    full_like,
    largest,
    lowers,
    narrow,
    op,
    opset_version,
    positions,
    prims,
    same_size,
    volume,
)
from onnx_ops.core.complex import partwise
from onnx_ops.core.dtypes import default_float
from onnx_ops.ops.linalg.matrices import real


class TransformKind(enum.Enum):
    """What the last transformed axis holds."""

    WHOLE = enum.auto()
    TO_HALF = enum.auto()  # a real signal, of whose spectrum half is kept
    FROM_HALF = enum.auto()  # half of a spectrum, whose signal is real


def transform(
    signal: Tensor, dims: Sequence[int], sizes: Sequence[Size], form: TransformKind, *, inverse: bool, power: float
) -> Any:
    """Transform along `dims`, cut or padded to `sizes`, and divide by the number of points to this power."""
    axes, dtype = [dim % signal.rank for dim in dims], real(signal).dtype
    # For other lengths than powers of two, ONNX Runtime's float32 DFT loses digits: 1% at 16,000 points.
    if not all(isinstance(size, int) and size.bit_count() == 1 for size in sizes):
        signal = partwise(Value.to, signal, DOUBLE)
    steps = list(zip(axes, sizes, strict=True))
    for axis, size in steps if form is TransformKind.FROM_HALF else reversed(steps):
        if axis == axes[-1] and form is TransformKind.FROM_HALF:
            signal = _dft(_mirrored(signal, axis, size), axis, inverse).real
        else:
            halve = axis == axes[-1] and form is TransformKind.TO_HALF
            signal = _dft(partwise(resized, signal, axis, size), axis, inverse, halve)
    if power != inverse:  # the inverse DFT has divided already
        points, exponent = volume(sizes), inverse - power
        signal = signal * (points**exponent if isinstance(points, int) else op.Pow(points.to(DOUBLE), exponent))
    return partwise(Value.to, signal, dtype)


def _dft(signal: Tensor, axis: int, inverse: bool, halve: bool = False) -> Complex:
    if signal.rank == 1:  # DFT wants a batch
        return partwise(op.Squeeze, _dft(partwise(op.Unsqueeze, signal, [0]), 1, inverse, halve), [0])
    pairs = signal.to_pairs() if isinstance(signal, Complex) else op.Unsqueeze(signal, [-1])
    options = {"inverse": 1} if inverse else {"onesided": 1} if halve else {}
    if opset_version() >= 20:
        (spectrum,) = emit("DFT", pairs, None, axis, **options)
    else:
        (spectrum,) = emit("DFT", pairs, axis=axis, **options)
    sizes: list[Size | ir.SymbolicDim] = [*signal.dims, 2]
    if halve:
        sizes[axis] = signal.size(axis) // 2 + 1
        spectrum = op.Slice(spectrum, [0], [sizes[axis]], [axis]) if inverse else spectrum
    return Complex.from_pairs(spectrum.shaped(sizes))


def resized(value: Value, axis: int, size: Size) -> Value:
    """An axis cut to a size, or padded to it with zeros."""
    if same_size(value, axis, size) or value.size(axis) is size:
        return value
    sizes: list[Size | ir.SymbolicDim] = list(value.dims)
    sizes[axis], missing = size, largest(size - value.size(axis), 0)
    padded = value if missing == 0 else op.Pad(value, [0, missing], None, [axis])
    return narrow(padded, axis, 0, size).shaped(sizes)


def _mirrored(half: Tensor, axis: int, size: Size) -> Tensor:
    """A spectrum of this size, from its first half."""
    bins = arange(size)
    sources = op.Min(bins, size - bins)
    whole = partwise(lambda part: op.Gather(resized(part, axis, size // 2 + 1), sources, axis=axis), half)
    if not isinstance(whole, Complex):
        return whole
    return Complex(whole.real, op.Where(positions(whole, axis) > size // 2, -whole.imag, whole.imag))


def fft(self: Tensor, size: Any, dim: Any, norm: str | None, *, form: TransformKind, inverse: bool) -> Tensor:
    """Any function of `torch.fft`. Those for one axis give `size` and `dim` as numbers, not lists."""
    if isinstance(dim, int):
        size, dim = None if size is None else [size], [dim]
    dims = range(-(self.rank if size is None else len(size)), 0) if dim is None else dim
    sizes = [self.size(axis) if n == -1 else n for axis, n in zip(dims, size or [-1] * len(dims), strict=True)]
    if not dims:
        return self if isinstance(self, Complex) else Complex(self, full_like(self, 0))
    if form is TransformKind.FROM_HALF and (size is None or size[-1] == -1):
        sizes[-1] = (sizes[-1] - 1) * 2
    power = 0.5 if norm == "ortho" else inverse != (norm == "forward")
    return transform(self, dims, sizes, form, inverse=inverse, power=power)


for _name, (_form, _inverse) in {
    "fft": (TransformKind.WHOLE, False),
    "ifft": (TransformKind.WHOLE, True),
    "rfft": (TransformKind.TO_HALF, False),
    "ihfft": (TransformKind.TO_HALF, True),
    "hfft": (TransformKind.FROM_HALF, False),
    "irfft": (TransformKind.FROM_HALF, True),
}.items():
    lowers(*(f"aten.fft_{_name}{axes}" for axes in ("", "2", "n")), promote=INT_TO_FLOAT, widen=True, complex=AS_WELL)(
        functools.partial(fft, form=_form, inverse=_inverse)
    )


# These three take `normalization` as twice the power of the number of points.
@lowers(aten._fft_c2c, prims.fft_c2c, complex=AS_WELL)
def fft_c2c(self: Tensor, dim: Sequence[int], normalization: int = 0, forward: bool = True) -> Tensor:
    return transform(
        self, dim, [self.size(d) for d in dim], TransformKind.WHOLE, inverse=not forward, power=normalization / 2
    )


@lowers(aten._fft_r2c, prims.fft_r2c)
def fft_r2c(self: Value, dim: Sequence[int], normalization: int = 0, onesided: bool = True) -> Tensor:
    form = TransformKind.TO_HALF if onesided else TransformKind.WHOLE
    return transform(self, dim, [self.size(d) for d in dim], form, inverse=False, power=normalization / 2)


@lowers(aten._fft_c2r, prims.fft_c2r, complex=AS_WELL)
def fft_c2r(self: Tensor, dim: Sequence[int], normalization: int = 0, last_dim_size: Size = 0) -> Tensor:
    sizes = [*(self.size(d) for d in dim[:-1]), last_dim_size]
    return transform(self, dim, sizes, TransformKind.FROM_HALF, inverse=True, power=normalization / 2)


@lowers(aten.fft_fftfreq)
def fftfreq(n: Size, d: float, *, dtype: DType | None, **placement: object) -> Value:
    return _frequencies((arange(n) + n // 2) % n - n // 2, n * d, dtype)


@lowers(aten.fft_rfftfreq)
def rfftfreq(n: Size, d: float, *, dtype: DType | None, **placement: object) -> Value:
    return _frequencies(arange(n // 2 + 1), n * d, dtype)


def _frequencies(bins: Value, duration: Scalar, dtype: DType | None) -> Value:
    return (bins.to(DOUBLE) / duration).to(dtype or default_float())
