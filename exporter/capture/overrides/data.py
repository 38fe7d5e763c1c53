"""Functions that go between tensors and Python's values."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.list_methods import LIST_METHODS, vector_of
from exporter.capture.control_flow.loops import as_tensor_list
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.control_flow.text import text_of
from exporter.capture.overrides.arrays import TracedArray, needs_elements
from exporter.capture.overrides.signatures import Function, Overrides, ToTensor
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.isolation.holders import UNDEFINED
from exporter.torch_internals import IS_ALL_TRUE, untraced
from onnx_ops.core.arguments import leaves

_DATA_ATTRIBUTE = inspect.getattr_static(Tensor, "data")


def is_dynamic(arguments: object) -> bool:
    return any(isinstance(leaf, SYMBOLIC) for leaf in leaves(arguments))


def known_value(tensor: Tensor) -> Tensor | None:
    tracer = current_tracer()
    return tracer.known.of(tracer.variable(tensor), tracer.open_blocks)


def tensor_from(data: object, dtype: torch.dtype | None, device: Device) -> Tensor:
    """`torch.tensor`, for data that holds dynamic numbers or tensors."""
    if isinstance(data, DynamicSequence) and (source := data.ordered().tensor) is not None:
        own = torch.get_default_dtype() if source.is_floating_point() else torch.int64
        return source.to(device, dtype or (source.dtype if source.dtype == torch.bool else own), copy=True)
    if isinstance(data, DynamicSequence):
        return _tensor_from_list(as_tensor_list(data).copy(), dtype).to(device)
    if isinstance(data, (list, tuple)):
        return torch.stack([_element(item, dtype, device) for item in data])
    return _element(data, dtype, device)


def _tensor_from_list(items: TensorList, dtype: torch.dtype | None) -> Tensor:
    if items.columns is not UNDEFINED:
        return torch.stack([_tensor_from_list(column.copy(), dtype) for column in items.columns], 1)
    if items.variable is UNDEFINED:
        return torch.empty(0, dtype=dtype)
    own = items.variable.dtype
    if items.holds is int and own.is_floating_point:
        dtype = dtype or torch.get_default_dtype()
    if items.variable.rank:
        return items.joined(0, stack=True).to(dtype=dtype)
    return vector_of(items).to(dtype=dtype)


def _element(data: Any, dtype: torch.dtype | None, device: Device) -> Tensor:
    if isinstance(data, (list, tuple)):
        return tensor_from(data, dtype, device)
    if type(data) is TracedArray:
        return data.tensor.to(device, dtype)
    if isinstance(data, Tensor):
        if dtype is None:
            lookalikes.of(current_tracer()).check_dtype(data)
        return data.detach().reshape(()).to(device, dtype) if data.numel() == 1 else data.detach().to(device, dtype)
    if dtype is None:
        lookalikes.of(current_tracer()).check_type(data)
    is_float = isinstance(data, (float, torch.SymFloat))  # NumPy's mirror changes the default for this call
    return torch.full((), data, dtype=dtype or (torch.get_default_dtype() if is_float else None), device=device)


def needs_tracing(data: object) -> bool:
    if isinstance(data, (list, tuple)):
        return isinstance(data, DynamicSequence) or any(torch.is_tensor(item) or needs_tracing(item) for item in data)
    return isinstance(data, SYMBOLIC) or type(data) is TracedArray


def _tensor(function: ToTensor, data: object, *args: object, **options: Any) -> Tensor:
    named: dict[str, Any] = dict(zip(("dtype", "device"), args, strict=False)) | options
    if not needs_tracing(data):
        if isinstance(data, Traced) and named.get("dtype") is None:
            lookalikes.of(current_tracer()).check_dtype(data)
        return function(data, *args, **options)
    result = tensor_from(data, named.get("dtype"), named.get("device"))
    is_open = isinstance(data, DynamicSequence) and not (named.get("dtype") or result.is_floating_point())
    if is_open and not current_tracer().conditions.either_way(unwrapped(result.shape[0] > 0), True):
        return torch.empty(0, device=result.device)  # with no number to tell the dtype by
    return result.clone() if type(data) is TracedArray and function is torch.tensor else result


def _full(function: ToTensor, *args: object, **options: object) -> Tensor:
    if isinstance(value := options.get("fill_value", args[-1] if args else None), Traced) and not options.get("dtype"):
        lookalikes.of(current_tracer()).check_dtype(value)
    return function(*args, **options)


def _new_tensor(function: ToTensor, self: Tensor, data: object, **options: Any) -> Tensor:
    if not needs_tracing(data):
        return function(self, data, **options)
    return tensor_from(data, options.get("dtype") or self.dtype, options.get("device") or self.device)


def _to_list(function: Function, self: Tensor) -> object:
    if (value := known_value(self)) is not None:
        with untraced():
            return value.tolist()
    return _items(self.detach().clone() if any(isinstance(size, torch.SymInt) for size in self.shape) else self)


def _items(self: Tensor) -> object:
    if not self.ndim:
        return self.item()
    if isinstance(self.shape[0], torch.SymInt):
        items = DynamicSequence(self.shape[0], lambda index: _items(self[index]))
        items.tensor = None if self.is_complex() else self
        return items
    return [_items(row) for row in self]


def _to_numpy(function: Callable[..., np.ndarray], self: Tensor, *args: object, **kwargs: object) -> object:
    if (value := known_value(self)) is None:
        return TracedArray(self) if function is Tensor.numpy else needs_elements()
    with untraced():
        array = function(value.clone(), *args, **kwargs)
    array.flags.writeable = False  # a write would not reach the tensor
    return array


def _set_data(function: Function, self: Tensor, other: Tensor) -> None:
    tracer = current_tracer()
    tracer.rebind(self, tracer.variable(other), "an assignment to `.data`")


def _contiguous(function: ToTensor, self: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Where paths with other layouts have met, eager may copy. The program gets a call to judge that by."""
    result = function(self, *args, **kwargs)
    return self.reshape(self.shape) if result is self and current_tracer().has_merged_layouts else result


def _describe(function: Callable[..., str], self: Tensor, *args: object, **kwargs: object) -> str:
    if isinstance(self, Traced):
        return text_of(self)
    with untraced():
        return function(self, *args, **kwargs)


DATA: Overrides = {
    **LIST_METHODS,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _tensor),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _to_numpy),
    **dict.fromkeys((torch.allclose, Tensor.allclose), lambda _, *a, **k: torch.isclose(*a, **k).all().item()),
    **dict.fromkeys((torch.is_nonzero, Tensor.is_nonzero), lambda _, self: self.to(torch.bool).item()),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _describe),
    **dict.fromkeys(IS_ALL_TRUE, lambda _, self: self.all()),
    Tensor.__bool__: lambda _, self: bool(self.item()),
    Tensor.__float__: lambda _, self: float(self.item()),
    Tensor.__index__: lambda _, self: int(self.item()),
    Tensor.__int__: lambda _, self: int(self.item()),
    _DATA_ATTRIBUTE.__get__: lambda _, self: self.detach(),
    _DATA_ATTRIBUTE.__set__: _set_data,
    torch.full: _full,
    Tensor.contiguous: _contiguous,
    Tensor.new_tensor: _new_tensor,
    Tensor.tolist: _to_list,
}
