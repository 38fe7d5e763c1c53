"""Weights that are wrapper tensor subclasses, such as quantized ones.

`torch.export` keeps such a weight opaque. Given its inner tensors as buffers, and the wrapper rebuilt around them
during the trace, it records what the subclass does with them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.torch_internals import is_traceable_wrapper_subclass


def unwrap_weights(root: torch.nn.Module) -> Callable[[], None]:
    """Replace each wrapper by its inner tensors, and return the function that puts wrappers back around those."""
    rebuilders: list[tuple[torch.nn.Module, str, Callable[[], Any]]] = []
    for module in list(root.modules()):
        for table in (module._parameters, module._buffers, vars(module)):
            for name in [name for name, member in table.items() if is_traceable_wrapper_subclass(member)]:
                rebuilders.append((module, name, _unwrap(module, name, table.pop(name))))

    def rewrap() -> None:
        for module, name, rebuild in rebuilders:
            vars(module)[name] = rebuild()

    return rewrap


def _unwrap(module: torch.nn.Module, name: str, tensor: Any) -> Callable[[], Any]:
    if not is_traceable_wrapper_subclass(tensor):
        module._buffers[name] = tensor.detach()
        return lambda: module._buffers[name]
    fields, context = tensor.__tensor_flatten__()
    inner = {field: _unwrap(module, f"{name}_{field}", getattr(tensor, field)) for field in fields}
    size, stride = tensor.size(), tensor.stride()
    return lambda: type(tensor).__tensor_unflatten__({key: get() for key, get in inner.items()}, context, size, stride)
