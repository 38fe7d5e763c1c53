"""Splitting and joining along a dynamic axis, where the number of pieces is dynamic too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.control_flow.loops import as_tensor_list
from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex

aten = torch.ops.aten


def _has_dynamic(tensor: torch.Tensor, dim: Any) -> bool:
    return isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim and isinstance(tensor.shape[dim], torch.SymInt)


def _unbind(function: Callable[..., Any], input: torch.Tensor, dim: int = 0) -> Any:
    if not _has_dynamic(input, dim):
        return function(input, dim)
    return DynamicSequence(input.shape[dim], lambda index: input.select(dim, index))


def _split(function: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    size, *others = [*args, *(kwargs[name] for name in sorted(kwargs, key="dim".__eq__))]
    dim = others[0] if others else 0
    if not isinstance(size, torch.SymInt) and not (isinstance(size, int) and _has_dynamic(tensor, dim)):
        return function(tensor, *args, **kwargs)
    length = tensor.shape[dim]
    is_exact = unwrapped(length % size) == 0
    count = length // size if is_exact else torch.sym_max((length + size - 1) // size, 1)
    pieces = DynamicSequence(count, lambda index: aten.slice(tensor, dim, index * size, (index + 1) * size))
    return pieces if isinstance(count, torch.SymInt) else tuple(pieces)


def _chunk(function: Callable[..., Any], input: torch.Tensor, chunks: int, dim: int = 0) -> Any:
    if not _has_dynamic(input, dim) or not isinstance(chunks, int) or chunks < 1:
        return function(input, chunks, dim)
    length = unwrapped(input.shape[dim])
    size = (length + chunks - 1) // chunks
    gives_all = size * chunks == length or ex.either((chunks - 1) * size < length, ex.equal(length, 0))
    tracer = current_tracer()
    if not tracer.conditions.follow(gives_all, True):
        return function(input, chunks, dim)
    starts = [tracer.wrapped(index * size) for index in range(chunks)]
    sizes = [tracer.wrapped(size)] * (chunks - 1) + [input.shape[dim] - starts[-1]]
    return tuple(input.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=True))


def _tensor_split(function: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    sections, dim = [*args, *(kwargs[name] for name in sorted(kwargs, key="dim".__eq__)), 0][:2]
    if isinstance(sections, torch.Tensor):
        sections = sections.tolist() if sections.ndim else int(sections)
        args, kwargs = (sections, dim), {}
    if type(sections) is not int or sections < 1 or not _has_dynamic(input, dim):
        return function(input, *args, **kwargs)
    length = input.shape[dim]
    starts = [index * (length // sections) + torch.sym_min(index, length % sections) for index in range(sections)]
    return tuple(aten.slice(input, dim, *bounds) for bounds in itertools.pairwise([*starts, length]))


def _join(stack: bool, function: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not isinstance(tensors, DynamicSequence) or "out" in kwargs:
        return function(list(tensors), *args, **kwargs)
    (dim,) = [*args, *kwargs.values()] or [0]
    return as_tensor_list(tensors).joined(dim, stack=stack)


def _join_with_axes(least: Callable[..., Any], function: Callable[..., Any], tensors: Any, **kwargs: Any) -> Any:
    """`vstack` and its like give each tensor some axes, and then concatenate."""
    if not isinstance(tensors, DynamicSequence) or kwargs:
        return function(list(tensors), **kwargs)
    whole = tensors.frozen()
    items = as_tensor_list(DynamicSequence(whole.length, lambda index: least(whole.item(index))))
    if function is torch.hstack:
        return items.joined(min(items.variable.rank - 1, 1), stack=False)
    return items.joined(2 if function is torch.dstack else 0, stack=False)


SPLITTING: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.unbind, torch.Tensor.unbind), _unbind),
    **dict.fromkeys((torch.split, torch.Tensor.split), _split),
    **dict.fromkeys((torch.chunk, torch.Tensor.chunk, torch.unsafe_chunk, torch.Tensor.unsafe_chunk), _chunk),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), functools.partial(_join, False)),
    **dict.fromkeys((torch.tensor_split, torch.Tensor.tensor_split), _tensor_split),
    torch.stack: functools.partial(_join, True),
    torch.hstack: functools.partial(_join_with_axes, torch.atleast_1d),
    torch.vstack: functools.partial(_join_with_axes, torch.atleast_2d),
    torch.dstack: functools.partial(_join_with_axes, torch.atleast_3d),
}
