"""What a model gets in place of a sparse tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.sparse.entries import Entries
from exporter.capture.symbolic import BY_SAMPLE, answered_by
from exporter.capture.weights import NotDense
from exporter.torch_internals import entries_of_coo, new_wrapper, untraced, without_torch_function

_ANSWERED_BY_THE_WRAPPER = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta")
_PLAIN_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in (*_ANSWERED_BY_THE_WRAPPER, "is_nested", "is_quantized", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}


class Sparse(Tensor):
    """The function mode's overrides compute with it, and it refuses whatever they leave."""

    entries: Entries
    is_tidy: bool  # as `is_coalesced` says. Its entries are merged only once that would show.
    _layout: torch.layout

    @classmethod
    def of(cls, entries: Entries, layout: torch.layout = torch.sparse_coo, *, is_tidy: bool = False) -> Sparse:
        like, strides = entries.values, [0] * len(entries.shape)
        with answered_by(BY_SAMPLE):
            sparse = new_wrapper(cls, list(entries.shape), strides, 0, dtype=like.dtype, device=like.device)
        sparse.entries, sparse._layout = entries, layout
        sparse.is_tidy = is_tidy or entries.is_merged or layout != torch.sparse_coo
        return sparse

    @classmethod
    def standing_for(cls, tensor: Tensor) -> Sparse:
        if isinstance(tensor, Sparse):
            return tensor
        with untraced():
            layout, shape = tensor.layout, tuple(tensor.shape)
            if layout == torch.sparse_coo:
                entries = Entries(*entries_of_coo(tensor), shape, tensor.is_coalesced())
            elif layout == torch.sparse_csr and tensor.crow_indices().ndim == 1:
                entries = Entries.from_compressed(tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape)
            else:
                raise NotDense(f"a sparse tensor must be COO, or CSR without a batch, and this one is {layout}")
        return cls.of(entries, layout)

    def like(self, entries: Entries) -> Sparse:
        return Sparse.of(entries, self._layout, is_tidy=self.is_tidy)

    def stored(self) -> Entries:
        """As the model may see them."""
        return self.entries.merged() if self.is_tidy else self.entries

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return self._layout

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self._layout == torch.sparse_coo

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self._layout == torch.sparse_csr

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"tensor(..., layout={self._layout})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Collection[type], args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if func not in _PLAIN_QUESTIONS:
            raise unsupported(func)
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        raise unsupported(func)


def unsupported(function: object) -> NotDense:
    name = getattr(getattr(function, "__self__", None), "__name__", None) or getattr(function, "__name__", function)
    return NotDense(f"`{name}` is not supported on a sparse tensor with these arguments; call to_dense() first")
