"""Functions that go between tensors and Python's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.control_flow.loops import as_tensor_list
from exporter.capture.control_flow.sequences import UNDEFINED, DynamicSequence, TensorList
from exporter.capture.overrides.arrays import TracedArray, needs_elements
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.torch_internals import IS_ALL_TRUE, untraced
from onnx_ops.core.arguments import leaves


def is_dynamic(arguments: Any) -> bool:
    return any(isinstance(leaf, SYMBOLIC) for leaf in leaves(arguments))


def known_value(tensor: torch.Tensor) -> torch.Tensor | None:
    tracer = current_tracer()
    return tracer.known.of(tracer.variable(tensor), tracer.open_blocks)


def tensor_from(data: Any, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    """`torch.tensor`, for data that holds dynamic numbers or tensors."""
    if isinstance(data, DynamicSequence):
        return _tensor_from_list(as_tensor_list(data).copy(), dtype).to(device)
    if isinstance(data, (list, tuple)):
        return torch.stack([_element(item, dtype, device) for item in data])
    return _element(data, dtype, device)


def _tensor_from_list(items: TensorList, dtype: torch.dtype | None) -> torch.Tensor:
    if items.columns is not UNDEFINED:
        return torch.stack([_tensor_from_list(column.copy(), dtype) for column in items.columns], 1)
    if items.variable is UNDEFINED:
        return torch.empty(0, dtype=dtype)
    own = items.variable.dtype
    if items.holds is int and own.is_floating_point:
        dtype = dtype or torch.get_default_dtype()
    if items.variable.rank:
        return items.joined(0, stack=True).to(dtype=dtype)
    items.holds = torch.Tensor
    items.append(torch.zeros((), dtype=own, device=items.variable.type.device))  # an empty list cannot be stacked
    return items.joined(0, stack=True)[:-1].to(dtype=dtype)


def _element(data: Any, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return tensor_from(data, dtype, device)
    if type(data) is TracedArray:
        return data.tensor.to(device, dtype)
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(device, dtype) if data.numel() == 1 else data.detach().to(device, dtype)
    return torch.full((), data, dtype=dtype, device=device)


def needs_tracing(data: Any) -> bool:
    if isinstance(data, (list, tuple)):
        return isinstance(data, DynamicSequence) or any(
            isinstance(item, torch.Tensor) or needs_tracing(item) for item in data
        )
    return isinstance(data, SYMBOLIC) or type(data) is TracedArray


def _tensor(function: Callable[..., Any], data: Any, *args: Any, **options: Any) -> torch.Tensor:
    if not needs_tracing(data):
        return function(data, *args, **options)
    options = dict(zip(("dtype", "device"), args, strict=False)) | options
    result = tensor_from(data, options.get("dtype"), options.get("device"))
    return result.clone() if type(data) is TracedArray and function is torch.tensor else result


def _new_tensor(function: Callable[..., Any], self: torch.Tensor, data: Any, **options: Any) -> torch.Tensor:
    if not needs_tracing(data):
        return function(self, data, **options)
    return tensor_from(data, options.get("dtype") or self.dtype, options.get("device") or self.device)


def _to_list(function: Callable[..., Any], self: torch.Tensor) -> Any:
    if (value := known_value(self)) is not None:
        with untraced():
            return value.tolist()
    return _items(self)


def _items(self: torch.Tensor) -> Any:
    if not self.ndim:
        return self.item()
    if isinstance(self.shape[0], torch.SymInt):
        return DynamicSequence(self.shape[0], lambda index: _items(self[index]))
    return [_items(row) for row in self]


def _to_numpy(function: Callable[..., Any], self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (value := known_value(self)) is None:
        return TracedArray(self) if function is torch.Tensor.numpy else needs_elements()
    with untraced():
        array = function(value.clone(), *args, **kwargs)
    array.flags.writeable = False  # a write would not reach the tensor
    return array


def _equal(_: Any, input: torch.Tensor, other: torch.Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _set_data(function: Callable[..., Any], self: torch.Tensor, other: torch.Tensor) -> None:
    tracer = current_tracer()
    tracer.rebind(self, tracer.variable(other), "an assignment to `.data`")


def _contiguous(function: Callable[..., Any], self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Where paths with other layouts have met, eager may copy. The program gets a call to judge that by."""
    result = function(self, *args, **kwargs)
    return self.reshape(self.shape) if result is self and current_tracer().has_merged_layouts else result


def _describe(function: Callable[..., Any], self: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    with untraced():
        return repr(self) if isinstance(self, Traced) else function(self, *args, **kwargs)


DATA: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _tensor),
    **dict.fromkeys((torch.Tensor.numpy, torch.Tensor.__array__), _to_numpy),
    **dict.fromkeys((torch.equal, torch.Tensor.equal), _equal),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), lambda _, *a, **k: torch.isclose(*a, **k).all().item()),
    **dict.fromkeys((torch.is_nonzero, torch.Tensor.is_nonzero), lambda _, self: self.to(torch.bool).item()),
    **dict.fromkeys((torch.Tensor.__repr__, torch.Tensor.__format__), _describe),
    **dict.fromkeys(IS_ALL_TRUE, lambda _, self: self.all()),
    torch.Tensor.__bool__: lambda _, self: bool(self.item()),
    torch.Tensor.__float__: lambda _, self: float(self.item()),
    torch.Tensor.__index__: lambda _, self: int(self.item()),
    torch.Tensor.__int__: lambda _, self: int(self.item()),
    torch.Tensor.data.__get__: lambda _, self: self.detach(),  # type: ignore[attr-defined]
    torch.Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    torch.Tensor.contiguous: _contiguous,
    torch.Tensor.new_tensor: _new_tensor,
    torch.Tensor.tolist: _to_list,
}
