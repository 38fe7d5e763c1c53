"""The shapes of indexing and counting ops, for which PyTorch's fake implementations are missing or too strict."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_ops.core.arguments import bind
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten


def _embedding_bag(*args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
    """In PyTorch's version, those of the last three results depend on which kernel would run."""
    named = bind(aten._embedding_bag.default, args, kwargs)
    weight, indices = named["weight"], named["indices"]
    shape = (named["offsets"].shape[0] - int(named["include_last_offset"]), weight.shape[1])
    extras = (indices.shape, shape[:1], shape if named["mode"] == 2 else shape[:1])
    return weight.new_empty(shape), *(indices.new_empty(extra, dtype=torch.int64) for extra in extras)


def _histogramdd(
    self: torch.Tensor, bins: int | Sequence[int | torch.Tensor], *_: object, **__: object
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """PyTorch has no fake implementation."""
    each = [bins] * int(self.shape[-1]) if isinstance(bins, int) else bins
    counts = [count if isinstance(count, int) else count.shape[0] - 1 for count in each]
    return self.new_empty(counts), [self.new_empty(count + 1) for count in counts]


def _histogram(self: torch.Tensor, bins: int | torch.Tensor = 100, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    totals, (edges,) = _histogramdd(self, [bins])
    return totals, edges


def _take_along_dim(self: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """PyTorch's version fixes them all."""
    if dim is None:
        return self.new_empty(indices.numel())
    shape = list(self.shape)
    shape[dim] = 1
    return self.new_empty(torch.broadcast_shapes(shape, indices.shape))


def _one_hot(self: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch's version cannot leave the number of classes to the data."""
    count: Any = self.new_empty(()).item() if isinstance(num_classes, int) and num_classes == -1 else num_classes
    return self.new_empty((*self.shape, count))


def _unique_consecutive(*args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
    """The shapes are those of `unique`. PyTorch's version gets the rank wrong for a dim of -1."""
    self, inverse, counts, dim = bind(aten.unique_consecutive.default, args, kwargs).values()
    if dim is None or not self.ndim:
        return _unique(aten._unique2.default, self, True, inverse, counts)
    return _unique(aten.unique_dim.default, self, dim % self.ndim, True, True, True)


def _unique(target: OpOverload, *args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
    """torch 2.11 gives the places and the counts the dtype of the values."""
    values, *others = target(*args, **kwargs)
    return values, *(other.long() for other in others)


def _bincount(self: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    """torch 2.11 ignores the weights' dtype."""
    counts = aten.bincount.default(self, weights, minlength)
    return counts.long() if weights is None else counts.float() if weights.dtype == torch.float32 else counts.double()


def _quantile(
    self: torch.Tensor, q: torch.Tensor | float, dim: int | None = None, keepdim: bool = False, **_: object
) -> torch.Tensor:
    """torch 2.11 takes only static sizes."""
    fractions = q.shape if isinstance(q, torch.Tensor) else ()
    return self.new_empty((*fractions, *self.sum(dim, keepdim).shape))


INDEX_SHAPES: dict[OpOverload, Callable[..., object]] = {
    **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _embedding_bag),
    **dict.fromkeys((aten._embedding_bag.default, aten._embedding_bag_forward_only.default), _embedding_bag),
    **dict.fromkeys((aten.histogram.bin_ct, aten.histogram.bins_tensor), _histogram),
    **dict.fromkeys((aten.histogramdd.default, aten.histogramdd.int_bins), _histogramdd),
    aten.histogramdd.TensorList_bins: _histogramdd,
    aten.take_along_dim.default: _take_along_dim,
    **{op.default: functools.partial(_unique, op.default) for op in (aten._unique, aten._unique2, aten.unique_dim)},
    **dict.fromkeys((aten.quantile.default, aten.quantile.scalar), _quantile),
    **dict.fromkeys((aten.nanquantile.default, aten.nanquantile.scalar), _quantile),
    aten.bincount.default: _bincount,
    aten.one_hot.default: _one_hot,
    aten.unique_consecutive.default: _unique_consecutive,
}
