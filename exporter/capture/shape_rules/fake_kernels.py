"""Kernels for ops whose usual fake implementations would fix a dynamic size, hide an alias or change a layout."""

from __future__ import annotations

from collections.abc import Callable

import torch

from exporter.capture.shape_rules.fake_indexing import INDEX_SHAPES
from exporter.capture.shape_rules.fake_layers import LAYER_SHAPES
from onnx_ops.core.arguments import bind

aten = torch.ops.aten
_LIKE_THEIR_INPUT = (
    aten.fake_quantize_per_channel_affine.default,
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
    aten._standard_gamma.default,
)


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.empty_like(input) if train and p else input


def _parameters_per_token(input: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Eager returns floats of the input's kind, where PyTorch's version declares float64 and int64."""
    scales = input.new_empty((*input.shape[:-1], 1), dtype=torch.float32 if input.dtype == torch.float16 else None)
    return scales, torch.empty_like(scales)


def _svd(
    A: torch.Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: object
) -> tuple[torch.Tensor, ...]:
    """torch 2.11 settles on the shorter of the two sides."""
    *batch, rows, columns = A.shape
    rank = torch.sym_min(rows, columns)
    values = A.new_empty((*batch, rank), dtype=A.dtype.to_real())
    if not compute_uv:
        return A.new_empty(0), values, A.new_empty(0)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    return A.new_empty((*batch, left, rows)).mT, values, A.new_empty((*batch, columns, right)).mT


def _istft(*args: object, **kwargs: object) -> torch.Tensor:
    """Shapes alone. PyTorch's version loops over a frame's samples, for half a minute, and fails on an odd `n_fft`."""
    spectra, n_fft, hop, _, _, center, _, _, length, return_complex = bind(aten.istft.default, args, kwargs).values()
    if not spectra.is_complex() or spectra.ndim not in (2, 3) or spectra.shape[-2] not in (n_fft, n_fft // 2 + 1):
        raise RuntimeError(f"istft expects complex spectra of {n_fft} or {n_fft // 2 + 1} bins, in one batch at most")
    if length is None:
        length = (spectra.shape[-1] - 1) * (hop or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return spectra.new_empty((*spectra.shape[:-2], length), dtype=None if return_complex else spectra.dtype.to_real())


# By the op's name, as some exist only once their library is imported.
FAKE_KERNELS: dict[str, Callable[..., object]] = {
    **{str(target): kernel for target, kernel in (INDEX_SHAPES | LAYER_SHAPES).items()},
    **dict.fromkeys(map(str, _LIKE_THEIR_INPUT), lambda self, *_, **__: torch.empty_like(self)),
    "aten.dropout.default": _dropout,
    "aten._linalg_svd.default": _svd,
    "aten.istft.default": _istft,
    "aten.mean.default": aten.sum.default,  # that of a complex tensor would fix its size
    "aten.mean.dim": aten.sum.dim_IntList,
    "quantized_decomposed.choose_qparams_per_token.default": _parameters_per_token,
}
