"""Splitting and joining along a dynamic axis, where the number of pieces is dynamic too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.control_flow.list_methods import vector_of
from exporter.capture.control_flow.loops import as_tensor_list, for_loop
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.overrides.signatures import Overrides, ToTensor, ToTensors
from exporter.capture.sources import EXPORTER, model_frames
from exporter.capture.symbolic import expect, unwrapped
from exporter.capture.tracer import current_tracer
from exporter.isolation.code_usage import is_models, usage_of
from exporter.program import expressions as ex
from exporter.program.symbols import decide, maximum, minimum

aten = torch.ops.aten


def _has_dynamic(tensor: Tensor, dim: object) -> bool:
    return isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim and isinstance(tensor.shape[dim], torch.SymInt)


def _unbind(function: ToTensors, input: Tensor, dim: int = 0) -> Sequence[Tensor]:
    if not _has_dynamic(input, dim):
        return function(input, dim)
    return DynamicSequence(input.shape[dim], lambda index: input.select(dim, index), tuple)


def _split(function: ToTensors, tensor: Tensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    size, *others = [*args, *(kwargs[name] for name in sorted(kwargs, key="dim".__eq__))]
    dim = others[0] if others else 0
    if isinstance(size, DynamicSequence):
        return _split_with_sizes(tensor, vector_of(size), dim)
    if not isinstance(size, torch.SymInt) and not (isinstance(size, int) and _has_dynamic(tensor, dim)):
        return function(tensor, *args, **kwargs)
    length = tensor.shape[dim]
    is_exact = unwrapped(length % size) == 0
    count = length // size if is_exact else torch.sym_max((length + size - 1) // size, 1)
    pieces = DynamicSequence(count, lambda index: aten.slice(tensor, dim, index * size, (index + 1) * size), tuple)
    return pieces if isinstance(count, torch.SymInt) else tuple(pieces)


def _split_with_sizes(tensor: Tensor, sizes: Tensor, dim: int) -> DynamicSequence:
    if not current_tracer().conditions.passes(
        unwrapped(((sizes >= 0).all() & (sizes.sum() == tensor.shape[dim])).item())
    ):
        raise RuntimeError("the sizes of the pieces must add up to that of the axis")
    ends = sizes.cumsum(0)
    return DynamicSequence(
        sizes.shape[0], lambda at: aten.slice(tensor, dim, (ends - sizes)[at].item(), ends[at].item()), tuple
    )


def _chunk(function: ToTensors, input: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    if not _has_dynamic(input, dim) or not isinstance(chunks, int) or chunks < 1:
        return function(input, chunks, dim)
    length = unwrapped(input.shape[dim])
    size = (length + chunks - 1) // chunks
    gives_all = size * chunks == length or ex.either((chunks - 1) * size < length, ex.equal(length, 0))
    tracer = current_tracer()
    if decide(gives_all) is not True and not _is_unpacked():
        count = ex.where(ex.equal(length, 0), chunks, (length + size - 1) // maximum(size, 1))
        count = minimum(maximum(count, 1), chunks)
        step = tracer.wrapped(size)
        return DynamicSequence(
            tracer.wrapped(count), lambda at: aten.slice(input, dim, at * step, (at + 1) * step), tuple
        )
    if not tracer.conditions.follow(gives_all, True):
        return function(input, chunks, dim)
    starts = [tracer.wrapped(index * size) for index in range(chunks)]
    sizes = [tracer.wrapped(size)] * (chunks - 1) + [input.shape[dim] - starts[-1]]
    return tuple(input.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=True))


def _is_unpacked() -> bool:
    """Whether the result of the running call goes straight into a fixed number of names, or to PyTorch's own code."""
    frame = next(frame for frame in model_frames() if not frame.f_code.co_filename.startswith(EXPORTER))
    following = (step for step in usage_of(frame.f_code).instructions if step.offset > frame.f_lasti)
    return (
        not is_models(frame.f_code)
        or next(step for step in following if step.opname != "CALL").opname == "UNPACK_SEQUENCE"
    )


def _tensor_split(function: ToTensors, input: Tensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    sections, dim = [*args, *(kwargs[name] for name in sorted(kwargs, key="dim".__eq__)), 0][:2]
    if isinstance(sections, Tensor):
        sections = sections.tolist() if sections.ndim else int(sections)
        args, kwargs = (sections, dim), {}
    if isinstance(sections, list) and any(isinstance(bound, torch.SymInt) for bound in sections):
        return tuple(aten.slice(input, dim, *ends) for ends in itertools.pairwise([0, *sections, input.shape[dim]]))
    if not isinstance(sections, torch.SymInt) and not (type(sections) is int and sections and _has_dynamic(input, dim)):
        return function(input, *args, **kwargs)
    expect(unwrapped(sections) > 0, "the number of sections must be positive")
    size, longer = input.shape[dim] // sections, input.shape[dim] % sections

    def piece(index: int) -> Tensor:
        return aten.slice(input, dim, *(at * size + torch.sym_min(at, longer) for at in (index, index + 1)))

    pieces = DynamicSequence(sections, piece, tuple)
    return pieces if isinstance(sections, torch.SymInt) else tuple(pieces)


def _join(stack: bool, function: ToTensor, tensors: Sequence[Tensor], *args: int, **kwargs: int) -> Tensor:
    if not isinstance(tensors, DynamicSequence) or "out" in kwargs:
        return function(list(tensors), *args, **kwargs)
    (dim,) = [*args, *kwargs.values()] or [0]
    return as_tensor_list(tensors).joined(dim, stack=stack)


def _pad_sequence(
    function: ToTensor,
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    if not isinstance(sequences, DynamicSequence):
        return function(sequences, batch_first, padding_value, padding_side)
    items = as_tensor_list(sequences).frozen()
    lengths = as_tensor_list(DynamicSequence(items.length, lambda index: items.item(index).shape[0]))
    longest = lengths.joined(0, stack=True).max().item()

    def padded(index: int) -> Tensor:
        item = items.item(index)
        filling = item.new_full((longest - item.shape[0], *item.shape[1:]), padding_value)
        return torch.cat([item, filling] if padding_side == "right" else [filling, item])

    return as_tensor_list(DynamicSequence(items.length, padded)).joined(0 if batch_first else 1, stack=True)


def _join_with_axes(least: ToTensor, function: ToTensor, tensors: Sequence[Tensor], **kwargs: object) -> Tensor:
    """`vstack` and its like give each tensor some axes, and then concatenate."""
    if not isinstance(tensors, DynamicSequence) or kwargs:
        return function(list(tensors), **kwargs)
    whole = tensors.frozen()
    items = as_tensor_list(DynamicSequence(whole.length, lambda index: least(whole.item(index))))
    if function is torch.hstack:
        return items.joined(min(items.variable.rank - 1, 1), stack=False)
    return items.joined(2 if function is torch.dstack else 0, stack=False)


SPLITTING: Overrides = {
    **dict.fromkeys((torch.unbind, Tensor.unbind), _unbind),
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **dict.fromkeys((torch.chunk, Tensor.chunk, torch.unsafe_chunk, Tensor.unsafe_chunk), _chunk),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), functools.partial(_join, False)),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
    TensorList.extend: lambda _, items, others: for_loop(None, others, lambda item: items.append(item)),
    torch.nn.utils.rnn.pad_sequence: _pad_sequence,
    torch.stack: functools.partial(_join, True),
    torch.hstack: functools.partial(_join_with_axes, torch.atleast_1d),
    torch.vstack: functools.partial(_join_with_axes, torch.atleast_2d),
    torch.dstack: functools.partial(_join_with_axes, torch.atleast_3d),
}
