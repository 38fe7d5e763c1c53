"""Layer functions that PyTorch can trace only at fixed sizes, or not at all."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.data import is_dynamic
from exporter.capture.overrides.functions import unfold
from exporter.capture.overrides.signatures import Function, Overrides, ToTensor
from exporter.capture.symbolic import unwrapped
from exporter.program.symbols import same
from exporter.torch_internals import check, native_functions


def _pool(
    kind: str, rank: int, pool: Function, input: Tensor, kernel_size: int | Sequence[int], *args: Any, **kwargs: Any
) -> object:
    """The op's window must be static. A dynamic one, as in `F.max_pool1d(x, x.size(2))`, becomes a reduction."""
    options = dict(zip(("stride", "padding", *_POOL_OPTIONS[kind]), args, strict=False)) | kwargs
    given = kernel_size, options.pop("stride", None) or kernel_size, options.pop("padding", 0)
    is_plain = all(option == _POOL_OPTIONS[kind][name] for name, option in options.items())
    if not (is_plain and is_dynamic(given)):
        return pool(input, kernel_size, *args, **kwargs)
    reduce, filler = (torch.mean, 0) if kind == "avg" else (torch.amax, -math.inf)
    by_axis = (list(part) * (rank // len(part)) if isinstance(part, (list, tuple)) else [part] * rank for part in given)
    for axis, size, step, padding in zip(range(input.ndim - rank, input.ndim), *by_axis, strict=True):
        if not same(unwrapped(padding), 0):
            input = F.pad(input, [0, 0] * (input.ndim - 1 - axis) + [padding, padding], value=filler)
        if same(unwrapped(size), unwrapped(input.shape[axis])):
            input = reduce(input, axis, keepdim=True)
        elif not (same(unwrapped(size), 1) and same(unwrapped(step), 1)):
            input = reduce(unfold(Tensor.unfold, input, axis, size, step), -1)
    return input


_POOL_OPTIONS: dict[str, dict[str, object]] = {  # after the padding, with their defaults
    "avg": {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "max": {"dilation": 1, "ceil_mode": False, "return_indices": False},
}


def _adaptive_avg_pool1d(pool: ToTensor, input: Tensor, output_size: Any) -> Tensor:
    """Only the pools of more axes take a dynamic output size."""
    size = output_size[0] if isinstance(output_size, (list, tuple)) else output_size
    if isinstance(size, torch.SymInt):
        return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, size)).squeeze(-2)  # type: ignore[arg-type]
    return pool(input, output_size)


def batch_norm(
    function: ToTensor, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: object
) -> Tensor:
    """With `momentum=None` a layer averages over its count of batches, and the op takes only a plain float."""
    momentum = options["momentum"]
    if not isinstance(momentum, torch.SymFloat) or running_mean is None or running_var is None:
        return function(input, running_mean, running_var, **options)
    mean, variance = running_mean.clone(), running_var.clone()
    result = function(input, mean, variance, **options | {"momentum": 1.0})
    for running, latest in (running_mean, mean), (running_var, variance):
        running.add_((latest - running) * momentum)
    return result


def _pack(_: object, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    longest = lengths.max().item()
    check(longest >= 1)
    check(longest <= steps.shape[0])
    running = torch.arange(longest, device="cpu")[:, None] < lengths
    return steps[:longest][running], running.sum(1)


def _pad(
    _: object, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    batch = batch_sizes[0].item()
    check(batch >= 1)
    counts = F.pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))[:, None]
    sequences = torch.arange(batch, device="cpu")
    running = sequences < counts
    padding_first = torch.cat([data.new_full((1, *data.shape[1:]), padding_value), data])
    padded = padding_first[(counts.cumsum(0) - counts + sequences + 1) * running]
    return padded.transpose(0, 1) if batch_first else padded, running.sum(0)


LAYERS: Overrides = {
    **{
        getattr(F, f"{kind}_pool{rank}d"): functools.partial(_pool, kind, rank)
        for kind in ("avg", "max")
        for rank in (1, 2, 3)
    },
    F.batch_norm: batch_norm,
    F.adaptive_avg_pool1d: _adaptive_avg_pool1d,
    native_functions._pack_padded_sequence: _pack,
    native_functions._pad_packed_sequence: _pad,
}
