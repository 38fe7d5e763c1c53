"""`torch.FloatTensor(...)`, its like, and `x.new(...)`. No mode sees their arguments, so converted code calls these."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from exporter.capture.overrides.data import needs_tracing, tensor_from
from exporter.capture.overrides.signatures import ToTensor


def legacy_constructor(function: Any) -> ToTensor | None:
    """A version that takes dynamic numbers, if the function is one of them."""
    if function is Tensor:
        return functools.partial(_construct, function, torch.get_default_dtype(), torch.device("cpu"))
    if type(function) is type(torch.FloatTensor) and not function.is_sparse:
        return functools.partial(_construct, function, function.dtype, "cuda" if function.is_cuda else "cpu")
    if isinstance(like := getattr(function, "__self__", None), Tensor) and function.__name__ == "new":
        return functools.partial(_construct, function, like.dtype, like.device)
    return None


def _construct(
    function: ToTensor, dtype: torch.dtype, device: torch.device | str, *args: Any, **kwargs: object
) -> Tensor:
    if kwargs or not args or isinstance(args[0], Tensor) or not needs_tracing(args):
        return function(*args, **kwargs)
    if isinstance(args[0], (int, torch.SymInt, torch.Size)):
        return torch.empty(*args, dtype=dtype, device=device)
    [data] = args
    return tensor_from(data, dtype, device)
