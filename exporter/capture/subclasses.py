"""Subclasses of Tensor that only add behaviour, such as torchvision's `Image`, as classes of traced tensors."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import torch

from exporter.capture.traced import Traced
from exporter.capture.tracer import active
from exporter.isolation.patches import Replacement
from exporter.torch_internals import has_dispatch_mode, without_torch_function

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def like_example(traced: Any, example: object) -> object:
    """An input has the class and the attributes of its example."""
    if isinstance(example, torch.Tensor):
        traced.__class__ = _traced_class(type(example))
        for name, member in vars(example).items() if type(example) not in _PLAIN else ():
            vars(traced).setdefault(name, copy.copy(member) if type(member) in (list, dict) else member)
    return traced


def casts_to_subclasses() -> list[Replacement]:
    """No mode sees `as_subclass`."""
    plain = torch.Tensor.as_subclass

    def as_subclass(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
        if active.get() is None or not has_dispatch_mode():
            return plain(tensor, cls)
        with without_torch_function():
            alias = torch.ops.aten.alias.default(tensor)
        alias.__class__ = _traced_class(cls)
        return alias

    return [(torch.Tensor, "as_subclass", as_subclass)]


@functools.lru_cache(maxsize=256)
def _traced_class(kind: type[torch.Tensor]) -> type[torch.Tensor]:
    if kind in _PLAIN or issubclass(kind, Traced):
        return Traced if kind in _PLAIN else kind
    traced: Any = type(kind.__name__, (kind, Traced), {"__module__": Traced.__module__})
    traced.__torch_function__ = inspect.getattr_static(kind, "__torch_function__")  # the metaclass turns it off
    return traced
