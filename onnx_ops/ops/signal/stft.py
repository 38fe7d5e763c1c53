"""The short-time Fourier transform and its inverse, for signals of any length."""

from typing import Any

import numpy as np

from onnx_ops.core import AS_WELL, Complex, Size, Tensor, Value, aten, cast, constant, full, lowers, narrow, op, reshape
from onnx_ops.core.complex import partwise
from onnx_ops.core.dtypes import PART_OF
from onnx_ops.core.promotion import common_dtype
from onnx_ops.ops.linalg.matrices import real, total, transpose
from onnx_ops.ops.permuting import transpose as swap_axes
from onnx_ops.ops.signal.fft import TransformKind, resized, transform
from onnx_ops.ops.slicing import unfold

# CUDA has no DFT. Up to this size, real frames are multiplied by its matrix instead, which takes 4 MB at most.
_LARGEST_BASIS = 1024
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@lowers(aten.stft.default, widen=True, complex=AS_WELL)
def stft(
    self: Tensor, n_fft: int, hop: int | None, win_length: int | None, window: Tensor | None, *options: Any
) -> Tensor:
    return centered_stft(self, n_fft, hop, win_length, window, False, "constant", *options)


@lowers(aten.stft.center, widen=True, complex=AS_WELL)
def centered_stft(
    self: Tensor,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Tensor | None,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Tensor:
    hop, win_length = hop or n_fft // 4, win_length or n_fft
    if margin := n_fft // 2 if center else (n_fft - win_length) // 2 if align_to_window else 0:
        self = partwise(op.Pad, self, [margin, margin], None, [self.rank - 1], mode=_PAD_MODES[pad_mode])
    dtype = common_dtype([self] if window is None else [self, window])
    part_dtype = PART_OF.get(dtype, dtype)
    frames = partwise(lambda part: unfold(part.to(part_dtype), -1, n_fft, hop), self)
    frames = frames * _padded_window(window, win_length, n_fft, real(frames))
    is_complex, power = isinstance(frames, Complex), 0.5 if normalized else 0
    form = TransformKind.WHOLE if is_complex or onesided is False else TransformKind.TO_HALF
    if form is TransformKind.TO_HALF and _has_basis(n_fft):
        spectrum = _basis(n_fft, n_fft**-power, frames).map(lambda waves: waves @ transpose(frames))
    else:
        spectrum = transpose(transform(frames, [-1], [n_fft], form, inverse=False, power=power))
    return spectrum if return_complex or (return_complex is None and is_complex) else spectrum.to_pairs()


@lowers(aten.istft, complex=AS_WELL)
def istft(
    self: Complex,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Size | None,
    return_complex: bool,
) -> Tensor:
    hop, spectra, power = hop or n_fft // 4, transpose(self), 0.5 if normalized else 1
    if not return_complex and _has_basis(n_fft):
        bins = np.arange(n_fft // 2 + 1)[:, None]
        twins = np.where(bins * 2 % n_fft == 0, 1, 2)  # a bin also stands for its mirror image
        waves, half = _basis(n_fft, twins * n_fft**-power, self.real), partwise(narrow, spectra, -1, 0, len(bins))
        frames = half.real @ waves.real + half.imag @ waves.imag
    else:
        form = TransformKind.WHOLE if return_complex else TransformKind.FROM_HALF
        frames = transform(spectra, [-1], [n_fft], form, inverse=True, power=power)
    window = _padded_window(window, win_length or n_fft, n_fft, self.real)
    squares = partwise(lambda part: op.Expand(part, [self.size(-1), n_fft]), window * window)
    signal = partwise(_overlap_add, frames * window, hop) / partwise(_overlap_add, squares, hop)
    start, whole = n_fft // 2 if center else 0, (self.size(-1) - 1) * hop + n_fft
    if length is None:
        return partwise(narrow, signal, -1, start, whole - start)
    return partwise(lambda part: resized(narrow(part, -1, start, whole), part.rank - 1, length), signal)


def _has_basis(n_fft: Size) -> bool:
    return isinstance(n_fft, int) and n_fft <= _LARGEST_BASIS


def _basis(n_fft: int, scale: float | np.ndarray, like: Value) -> Complex:
    """The rows of the DFT's matrix for the frequencies that are not negative."""
    turns = np.outer(np.arange(n_fft // 2 + 1), np.arange(n_fft)) % n_fft / n_fft
    # Real bins must have no imaginary part at all, or their phase would flip between pi and -pi.
    sines = np.where(turns * 2 % 1 == 0, 0, -np.sin(2 * np.pi * turns))
    return Complex(constant(np.cos(2 * np.pi * turns) * scale, like.dtype), constant(sines * scale, like.dtype))


def _padded_window(window: Tensor | None, length: Size, n_fft: Size, like: Value) -> Tensor:
    window = full([length], 1, like.dtype) if window is None else partwise(cast, window, like.dtype)
    before = (n_fft - length) // 2
    return window if length == n_fft else partwise(op.Pad, window, [before, n_fft - length - before])


def _overlap_add(frames: Value, hop: int) -> Value:
    """The sum of frames that start a hop apart, followed by fewer than `hop` zeros."""
    *batch, count, width = frames.sizes()
    layers, last = (width + hop - 1) // hop, frames.rank - 1
    pieces = swap_axes(reshape(resized(frames, last, layers * hop), [*batch, count, layers, hop]), -2, -3)
    # Read back in rows that are one piece shorter, each layer lands one piece later than the one before.
    padded = reshape(resized(pieces, last, count + layers), [*batch, layers * (count + layers) * hop])
    span = (count + layers - 1) * hop
    return total(reshape(narrow(padded, -1, 0, layers * span), [*batch, layers, span]), -2, keepdims=False)
