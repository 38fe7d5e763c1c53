"""Stand-ins for ops whose usual fake implementations would fix a dynamic size, hide an alias or change a layout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from exporter.capture.functions import FUNCTIONS
from exporter.capture.index_shapes import INDEX_SHAPES
from exporter.capture.layer_shapes import LAYER_SHAPES
from exporter.capture.layers import traceable_layers
from exporter.capture.numerics import NUMERICS
from exporter.capture.slices import exact_slice
from exporter.capture.torch_hooks import (
    distributions_unchecked,
    functions_replaced,
    kernel_replaced,
    with_usual_kernel,
)
from exporter.torch_internals import FakeTensor, example_size, statically_known_true
from onnx_ops.core.arguments import bind

aten = torch.ops.aten
_FAKE_QUANTIZE = (
    aten.fake_quantize_per_channel_affine.default,
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
)


@contextlib.contextmanager
def faithful_kernels() -> Iterator[None]:
    kernels: dict[Any, Callable[..., Any]] = {
        **INDEX_SHAPES,
        **LAYER_SHAPES,
        aten.dropout.default: _dropout,
        aten.slice.Tensor: exact_slice,
        aten.diagonal.default: _diagonal,
        aten.view_copy.default: _view_copy,
        aten.istft.default: _istft,
        aten.linalg_vector_norm.default: _vector_norm,
        aten.mean.default: aten.sum.default,  # that of a complex tensor would fix its size
        aten.mean.dim: aten.sum.dim_IntList,
        **dict.fromkeys((*_FAKE_QUANTIZE, aten._standard_gamma.default), lambda self, *_, **__: torch.empty_like(self)),
        aten.as_strided_scatter.default: _as_strided_scatter,
    }
    if per_token := getattr(torch.ops.quantized_decomposed, "choose_qparams_per_token", None):
        kernels[per_token.default] = _parameters_per_token
    with contextlib.ExitStack() as stack:
        stack.enter_context(traceable_layers())
        stack.enter_context(functions_replaced(FUNCTIONS | NUMERICS))
        stack.enter_context(distributions_unchecked())
        stack.enter_context(
            mock.patch.object(FakeTensor, "data", property(torch.Tensor.detach, _set_data), create=True)
        )
        for target, kernel in kernels.items():
            stack.enter_context(kernel_replaced(target, kernel))
        yield


def _set_data(*_: Any) -> None:
    raise RuntimeError("an assignment to `.data` cannot be traced; use `copy_`, or bind a new name")


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.empty_like(input) if train and p else input


def _parameters_per_token(input: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Eager returns floats of the input's kind, where PyTorch's version declares float64 and int64."""
    scales = input.new_empty((*input.shape[:-1], 1), dtype=torch.float32 if input.dtype == torch.float16 else None)
    return scales, torch.empty_like(scales)


def _vector_norm(self: torch.Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Any:
    """torch 2.11 asks whether there is just one element, which may depend on data."""
    if example_size(self.numel()) is None:
        return self.sum(dim, keepdim, **dtype).abs()
    return with_usual_kernel(aten.linalg_vector_norm.default, self, ord, dim, keepdim, **dtype)


def _view_copy(self: torch.Tensor, size: Any) -> torch.Tensor:
    """It has the meaning of `reshape`. With dynamic sizes, torch 2.11 gives it the limits of `view`."""
    return self.new_empty(self.shape).view(size)


def _diagonal(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Eager leaves the storage offset alone if the diagonal is empty."""
    diagonal = with_usual_kernel(aten.diagonal.default, self, *args, **kwargs)
    if not statically_known_true(diagonal.shape[-1] == 0):
        return diagonal
    return with_usual_kernel(aten.as_strided.default, self, diagonal.shape, diagonal.stride(), self.storage_offset())


def _as_strided_scatter(self: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Eager copies the whole storage, unless the tensor is expanded."""
    if any(
        example_size(stride) == 0 and example_size(size) != 1
        for size, stride in zip(self.shape, self.stride(), strict=True)
    ):
        return torch.empty_like(self)
    storage = self.new_empty([self.untyped_storage().nbytes() // self.element_size()])
    return storage.as_strided(self.shape, self.stride(), self.storage_offset())


def _istft(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Shapes alone. PyTorch's version loops over a frame's samples, for half a minute, and fails on an odd `n_fft`."""
    spectra, n_fft, hop, _, _, center, _, _, length, return_complex = bind(aten.istft.default, args, kwargs).values()
    if not spectra.is_complex() or spectra.ndim not in (2, 3) or spectra.shape[-2] not in (n_fft, n_fft // 2 + 1):
        raise RuntimeError(f"istft expects complex spectra of {n_fft} or {n_fft // 2 + 1} bins, in one batch at most")
    if length is None:
        length = (spectra.shape[-1] - 1) * (hop or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return spectra.new_empty((*spectra.shape[:-2], length), dtype=None if return_complex else spectra.dtype.to_real())
