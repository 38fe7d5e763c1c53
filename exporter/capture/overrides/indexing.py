"""`x[index]` as the ops that eager runs for it. PyTorch's version needs the values of tensors and sizes in an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.overrides.data import needs_tracing, tensor_from
from exporter.capture.overrides.signatures import Function, Overrides, ToTensor
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.torch_internals import is_traceable_wrapper_subclass

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)
_END = 2**63 - 1


def _get_item(function: ToTensor, self: torch.Tensor, index: object) -> torch.Tensor:
    if is_traceable_wrapper_subclass(self):
        return function(self, index)
    view, indices = _basic_view(self, index)
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias.default(self) if view is self else view


def _set_item(function: Function, self: torch.Tensor, index: object, value: object) -> None:
    view, indices = _basic_view(self, index)
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, (bool, int, float, complex, np.generic, *SYMBOLIC)):
            raise TypeError(f"can't assign a {type(value).__name__} to a tensor")
        value = value.item() if isinstance(value, np.generic) else value
        if not indices:
            view.fill_(value)
            return
        value = torch.full((), value, dtype=self.dtype, device=self.device)
    while value.ndim > (0 if indices else view.ndim) and unwrapped(value.shape[0]) == 1:
        value = value.squeeze(0)
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        view.copy_(value)


def _basic_view(self: torch.Tensor, index: Any) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """The view that the ints, slices and Nones of an index make, and the tensors to index that with."""
    items = [_normalized(item, self.device) for item in (index if _is_tuple(index) else [index])]
    spare = self.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {self.ndim}")
    view, axis, indices, pending = self, 0, list[torch.Tensor | None](), 0
    for item in items:
        if isinstance(item, torch.Tensor):
            if not item.ndim:
                view, item = view.unsqueeze(axis), item.unsqueeze(0)
            indices += [None] * (axis - pending) + [item]
            pending = axis = axis + _axes_taken(item)
        elif isinstance(item, slice):
            start, stop, step = (_number(bound) for bound in (item.start, item.stop, item.step))
            if any(bound is not None for bound in (start, stop, step)):
                bounds = 0 if start is None else start, _END if stop is None else stop, 1 if step is None else step
                view = aten.slice.Tensor(view, axis, *bounds)
            axis += 1
        elif item is ...:
            axis, spare = axis + spare, 0
        elif item is None:
            view, axis = view.unsqueeze(axis), axis + 1
        else:
            view = view.select(axis, item)
    return view, indices


def _is_tuple(index: object) -> bool:
    """A short list of slices, tensors or lists counts as one."""
    if not isinstance(index, list) or isinstance(index, DynamicSequence):
        return isinstance(index, tuple)
    parts = (slice, torch.Tensor, np.ndarray, Sequence, type(None), type(...))
    return len(index) < 32 and any(isinstance(item, parts) for item in index)


def _normalized(item: object, device: torch.device) -> Any:
    if isinstance(item, (bool, np.bool_, torch.SymBool)):
        return torch.full((), bool(item) if isinstance(item, np.bool_) else item, device=device)
    if isinstance(item, (list, tuple, range, np.ndarray)):
        item = tensor_from(item, None, device) if needs_tracing(item) else torch.tensor(item, device=device)
        return item if item.dtype in _MASKS else item.long()
    if isinstance(item, torch.Tensor) and (item.ndim or item.dtype in _MASKS):
        return item
    return item if item is None or item is ... or isinstance(item, slice) else _number(item)


def _number(bound: object) -> int | torch.SymInt | None:
    if isinstance(bound, torch.Tensor):
        bound = bound.item()
    if bound is None or isinstance(bound, torch.SymInt):
        return bound
    if not hasattr(bound, "__index__"):
        raise IndexError(f"a {type(bound).__name__} is not a valid index")
    return max(-_END, min(bound.__index__(), _END))


def _axes_taken(item: object) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in _MASKS:
        return item.ndim
    return int(item is not None and item is not ...)


INDEXING: Overrides = {
    torch.Tensor.__getitem__: _get_item,
    torch.Tensor.__setitem__: _set_item,
}
