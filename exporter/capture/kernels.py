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
from exporter.capture.torch_hooks import (
    distributions_unchecked,
    fake_over,
    functions_replaced,
    kernel_replaced,
    with_usual_kernel,
)
from exporter.torch_internals import FakeTensor, example_size, statically_known_true
from onnx_ops.core.arguments import bind

aten = torch.ops.aten
_PAST_ANY_AXIS = 2**62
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
        aten.slice.Tensor: _slice,
        aten.view_copy.default: _view_copy,
        aten.istft.default: _istft,
        aten.mean.default: aten.sum.default,  # that of a complex tensor would fix its size
        aten.mean.dim: aten.sum.dim_IntList,
        **dict.fromkeys(_FAKE_QUANTIZE, lambda self, *_, **__: torch.empty_like(self)),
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


def _view_copy(self: torch.Tensor, size: Any) -> torch.Tensor:
    """It has the meaning of `reshape`. With dynamic sizes, torch 2.11 gives it the limits of `view`."""
    return self.new_empty(self.shape).view(size)


def _slice(self: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> torch.Tensor:
    """`x[:4]` on a dynamic axis has the size `min(4, n)`. PyTorch would assume `n >= 4`, or else `n < 4`."""
    is_plain = type(self) is FakeTensor and self.ndim and not (self.is_conj() or self.is_neg() or self.requires_grad)
    is_fixed = all(isinstance(bound, int | None) for bound in (start, end, step)) and step > 0
    if not is_plain or not is_fixed or isinstance(length := self.shape[dim], int) or example_size(length) is None:
        return with_usual_kernel(aten.slice.Tensor, self, dim, start, end, step)

    def clamped(bound: int) -> Any:
        if bound >= _PAST_ANY_AXIS or statically_known_true(length >= abs(bound)):
            return length if bound >= _PAST_ANY_AXIS else bound if bound >= 0 else length + bound
        return torch.sym_min(length, bound) if bound >= 0 else torch.sym_max(length + bound, 0)

    first, last = clamped(start or 0), length if end is None else clamped(end)
    span = torch.sym_min(length, -start) if end is None and (start or 0) < -2 else last - first
    span = span if end is None or statically_known_true(span >= 0) else torch.sym_max(span, 0)
    sizes, strides = list(self.shape), list(self.stride())
    offset = self.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (span + (step - 1)) // step if step > 1 else span, strides[dim] * step
    with self.fake_mode.shape_env.suppress_guards():
        return fake_over(self.fake_mode, self, sizes, strides, offset, self.device)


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
