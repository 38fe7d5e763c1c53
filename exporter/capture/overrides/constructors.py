"""`torch.FloatTensor(...)`, its like, and `x.new(...)`. No mode sees their arguments, so converted code calls these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.overrides.data import needs_tracing, tensor_from

_TENSOR_TYPE: Any = type(torch.FloatTensor)


def legacy_constructor(function: Any) -> Callable[..., torch.Tensor] | None:
    """A version that takes dynamic numbers, if the function is one of them."""
    if function is torch.Tensor:
        return functools.partial(_construct, function, torch.get_default_dtype(), torch.device("cpu"))
    if type(function) is _TENSOR_TYPE and not function.is_sparse:
        return functools.partial(_construct, function, function.dtype, "cuda" if function.is_cuda else "cpu")
    if isinstance(like := getattr(function, "__self__", None), torch.Tensor) and function.__name__ == "new":
        return functools.partial(_construct, function, like.dtype, like.device)
    return None


def _construct(
    function: Any, dtype: torch.dtype, device: torch.device | str, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if kwargs or not args or isinstance(args[0], torch.Tensor) or not needs_tracing(args):
        return function(*args, **kwargs)
    if isinstance(args[0], (int, torch.SymInt, torch.Size)):
        return torch.empty(*args, dtype=dtype, device=device)
    [data] = args
    return tensor_from(data, dtype, device)
