"""Stand-ins for ops whose usual fake implementations would fix a dynamic size, hide an alias or change a layout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from exporter.capture.layer_shapes import LAYER_SHAPES
from exporter.capture.layers import traceable_layers
from exporter.torch_internals import example_size, kernel_replaced
from onnx_ops.core.arguments import bind

aten = torch.ops.aten


@contextlib.contextmanager
def faithful_kernels() -> Iterator[None]:
    kernels: dict[Any, Callable[..., Any]] = {
        **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _embedding_bag),
        **dict.fromkeys((aten._embedding_bag.default, aten._embedding_bag_forward_only.default), _embedding_bag),
        **dict.fromkeys((aten.histogram.bin_ct, aten.histogram.bins_tensor), _histogram),
        **dict.fromkeys((aten.histogramdd.default, aten.histogramdd.int_bins), _histogramdd),
        aten.histogramdd.TensorList_bins: _histogramdd,
        **LAYER_SHAPES,
        aten.take_along_dim.default: _take_along_dim,
        aten.one_hot.default: _one_hot,
        aten.dropout.default: _dropout,
        aten.istft.default: _istft,
        aten.as_strided_scatter.default: _as_strided_scatter,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(traceable_layers())
        for target, kernel in kernels.items():
            stack.enter_context(kernel_replaced(target, kernel))
        yield


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.empty_like(input) if train and p else input


def _as_strided_scatter(self: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Eager copies the whole storage, unless the tensor is expanded."""
    if any(example_size(stride) == 0 and example_size(size) != 1 for size, stride in zip(self.shape, self.stride(), strict=True)):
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


def _embedding_bag(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    """Shapes alone. In PyTorch's version, those of the last three results depend on which kernel would run."""
    named = bind(aten._embedding_bag.default, args, kwargs)
    weight, indices = named["weight"], named["indices"]
    shape = (named["offsets"].shape[0] - int(named["include_last_offset"]), weight.shape[1])
    extras = (indices.shape, shape[:1], shape if named["mode"] == 2 else shape[:1])
    return weight.new_empty(shape), *(indices.new_empty(extra, dtype=torch.int64) for extra in extras)


def _histogramdd(self: torch.Tensor, bins: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Shapes alone. PyTorch has no fake implementation."""
    each = [bins] * int(self.shape[-1]) if isinstance(bins, int) else bins
    counts = [count if isinstance(count, int) else count.shape[0] - 1 for count in each]
    return self.new_empty(counts), [self.new_empty(count + 1) for count in counts]


def _histogram(self: torch.Tensor, bins: Any = 100, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    totals, (edges,) = _histogramdd(self, [bins])
    return totals, edges


def _take_along_dim(self: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """Shapes alone. PyTorch's version fixes them all."""
    if dim is None:
        return self.new_empty(indices.numel())
    shape = list(self.shape)
    shape[dim] = 1
    return self.new_empty(torch.broadcast_shapes(shape, indices.shape))


def _one_hot(self: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Shapes alone. PyTorch's version cannot leave the number of classes to the data."""
    count = self.max().item() if num_classes == -1 else num_classes
    return self.new_empty((*self.shape, count))
